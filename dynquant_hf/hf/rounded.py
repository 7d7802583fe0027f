"""Quantizing a checkpoint in FP8, MXFP4 or a format of bitsandbytes, whose weights are decoded as they are needed."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from dynquant_hf.checkpoint.origin import origin_of
from dynquant_hf.checkpoint.reader import Checkpoint, open_tensors
from dynquant_hf.checkpoint.rounded import Rounded, as_floats, formats_in
from dynquant_hf.checkpoint.rounded.tensor import BYTES, FP8, describe, dtype_of
from dynquant_hf.hf.fresh import FreshLoad
from dynquant_hf.hf.triggers import IGNORED, Call, Convert, Relabel, trigger

# What other tools store to round activations and the KV cache. Our layers need none of it.
_FOR_ACTIVATIONS = re.compile(r"[._]((input|output|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)|qscale_act)$")
# Fields beside `quantization_config` that describe the rounding.
_SETTINGS = ("quantization_config", "compression_config", "expert_dtype", "_pre_quantization_dtype")


@dataclass
class RoundedLoad(FreshLoad):
    """The load of the float checkpoint that the files stand for. Only the way in which weights arrive differs."""

    stored_config: Mapping[str, Any]

    def prepare(self, conversions: list[Any]) -> list[Any]:
        if not self.files:
            raise ValueError("Another tool's checkpoint is converted only from its files, not from a state_dict.")
        origin = replace(origin_of(self.model), rounding=self.stored_config)
        origin.attach(self.model)
        _forget_settings(self.model.config)
        conversions = [*conversions, *self._joining_experts()]
        stored = open_tensors(self.files, origin.disable_mmap)
        self.decoded = decoded = Checkpoint(self.model, as_floats(stored, self.stored_config), conversions)
        unloaded = decoded.stored.keys() - decoded.loaded()
        self._check_understood(unloaded)
        conversions = super().prepare(conversions)
        warnings.warn(
            f"The checkpoint's weights were already rounded, to {formats_in(decoded.stored)}. They are decoded and "
            "quantized again, so the two errors add up. If the model is also published in 16 bits, load that instead.",
            stacklevel=1,
        )
        return [*self._transforms(unloaded, stored.keys() - decoded.stored.keys()), *conversions]

    def _joining_experts(self) -> list[WeightConverter]:
        """Llama 4's float checkpoints hold banks, so transformers has no conversion for the modules of rounded ones."""
        if not any(type(module).__name__ == "Llama4TextExperts" for module in self.model.modules()):
            return []
        gate, up, down = (f"feed_forward.experts.*.{name}_proj.weight" for name in ("gate", "up", "down"))
        join, flip = MergeModulelist(dim=0), Transpose(1, 2)
        return [
            WeightConverter([gate, up], "feed_forward.experts.gate_up_proj", [join, Concatenate(dim=1), flip]),
            WeightConverter(down, "feed_forward.experts.down_proj", [join, flip]),
        ]

    def _check_understood(self, unloaded: set[str]) -> None:
        """transformers would cast codes that lack their scales to floats, and pass over an unknown tensor."""
        stored = self.decoded.stored
        for key, (_, dtype) in self.skeleton.items():
            for source in self.decoded.sources(key) if key in self.decoded and dtype.is_floating_point else ():
                if dtype_of(stored[source]) in (*FP8, *BYTES):
                    raise ValueError(
                        f"{describe(source, stored)}, but the checkpoint has no scales for it that "
                        "quantization_config describes. Download it again, or quantize the float model instead."
                    )
        owners = {key.rpartition(".")[0] for key in stored.keys() - unloaded if isinstance(stored[key], Rounded)}
        for key in sorted(unloaded):
            if key.rpartition(".")[0] in owners and not (
                key.endswith(("bias", "_shape")) or _FOR_ACTIVATIONS.search(key)
            ):
                raise ValueError(
                    f"The checkpoint holds {key} beside a rounded weight, which cannot be decoded without knowing what "
                    "that means. Quantize the float model instead."
                )

    def _transforms(self, unloaded: set[str], scales: set[str]) -> list[Any]:
        """All the stored tensors of a parameter that has a rounded source go to one trigger."""
        stored, names = self.decoded.stored, {key: IGNORED for key in unloaded if _FOR_ACTIVATIONS.search(key)}
        names |= dict.fromkeys(scales, IGNORED)
        #: For the first parameter of each trigger, a stored tensor that is small.
        self.scales: dict[str, str] = {}
        for key in self.decoded.first_outputs():
            sources = self.decoded.sources(key)
            if rounded := [stored[source] for source in sources if isinstance(stored[source], Rounded)]:
                parts = [*sources, *(part for weight in rounded for part in weight.parts)]
                names |= dict.fromkeys(parts, trigger(len(self.scales)))
                self.scales[key] = rounded[0].parts[1]
        self.ignore([IGNORED])
        return [Relabel(names), Convert(list(self.scales), self._convert, force_cpu=False)]

    def _convert(self, call: Call) -> dict[str, Tensor]:
        # transformers shows which device it has chosen only by putting what it reads there.
        device = call.readers[self.scales[call.first_tensor]]().device
        decoded = self.decoded.read_all(call.first_tensor)
        floats = {
            key: decoded.pop(key).to(device, self.skeleton[key][1]) for key in list(decoded) if key in self.skeleton
        }
        return self.operation().convert(floats, missing_keys=call.missing_keys)


def _forget_settings(config: PreTrainedConfig) -> None:
    """A model that is saved later must not claim to be in the source's format. Our own config is set after loading."""
    for name in _SETTINGS:
        if name in vars(config) and not hasattr(vars(config)[name], "_manifest"):
            delattr(config, name)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            _forget_settings(part)
