"""The float model that a checkpoint in FP8, MXFP4 or a format of bitsandbytes stands for."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.checkpoint.rounded import Rounded
from dynquant_hf.checkpoint.rounded.tensor import BYTES, FP8, describe, dtype_of

# What other tools store to round activations and the KV cache. Our layers need none of it.
FOR_ACTIVATIONS = re.compile(r"[._]((input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)|qscale_act)$")
# Fields beside `quantization_config` that describe the rounding.
_SETTINGS = ("quantization_config", "compression_config", "expert_dtype", "_pre_quantization_dtype")


def load_decoded(
    config: PreTrainedConfig,
    floats: dict[str, Any],
    key_mapping: Mapping[str, str] | None,
    dtype: torch.dtype,
    **options: Any,
) -> PreTrainedModel:
    """An ordinary causal language model. `floats` is what `as_floats` returns."""
    forget_settings(config := copy.deepcopy(config))
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    conversions = [*get_model_conversion_mapping(skeleton, key_mapping), *joining_experts(skeleton)]
    check_understood(decoded := Checkpoint(skeleton, floats, conversions))
    state: dict[str, torch.Tensor] = {}
    for first in decoded.first_outputs():
        is_rounded = any(isinstance(floats[source], Rounded) for source in decoded.sources(first))
        state |= {key: each.to(dtype) if is_rounded else each for key, each in decoded.read_all(first).items()}
    model = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, dtype=dtype, **options)
    model.name_or_path = config.name_or_path
    return model


def joining_experts(model: PreTrainedModel) -> list[WeightConverter]:
    """Llama 4's float checkpoints hold banks, so transformers has no conversion for the modules of rounded ones."""
    if not any(type(module).__name__ == "Llama4TextExperts" for module in model.modules()):
        return []
    gate, up, down = (f"feed_forward.experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
    join, flip = MergeModulelist(dim=0), Transpose(1, 2)
    return [
        WeightConverter([gate, up], "feed_forward.experts.gate_up_proj", [join, Concatenate(dim=1), flip]),
        WeightConverter(down, "feed_forward.experts.down_proj", [join, flip]),
    ]


def check_understood(decoded: Checkpoint) -> None:
    """transformers would cast codes that lack their scales to floats, and pass over an unknown tensor."""
    stored = decoded.stored
    unloaded = stored.keys() - decoded.loaded()
    for key, tensor in decoded.model.state_dict().items():
        for source in decoded.sources(key) if key in decoded and tensor.is_floating_point() else ():
            if dtype_of(stored[source]) in (*FP8, *BYTES):
                raise ValueError(
                    f"{describe(source, stored)}, but the checkpoint has no scales for it that "
                    "quantization_config describes. Download it again, or quantize the float model instead."
                )
    owners = {key.rpartition(".")[0] for key in stored.keys() - unloaded if isinstance(stored[key], Rounded)}
    for key in sorted(unloaded):
        if key.rpartition(".")[0] in owners and not (key.endswith(("bias", "_shape")) or FOR_ACTIVATIONS.search(key)):
            raise ValueError(
                f"The checkpoint holds {key} beside a rounded weight, which cannot be decoded without knowing what "
                "that means. Quantize the float model instead."
            )


def forget_settings(config: PreTrainedConfig) -> None:
    """A model that is saved later must not claim to be in the source's format. Our own config is set after loading."""
    for name in _SETTINGS:
        if name in vars(config) and not hasattr(vars(config)[name], "_manifest"):
            delattr(config, name)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            forget_settings(part)
