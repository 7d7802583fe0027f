"""The packed layers that carry an adapter, and sample text to measure them on."""

import warnings
from typing import Any

import torch
from peft import PEFT_TYPE_TO_TUNER_MAPPING, PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.data import token_sequences
from dynquant_hf.calibrate.running import NotFinite, ProbeError
from dynquant_hf.calibrate.source import Recorded, Source, UserData
from dynquant_hf.calibrate.text import check_writes_text, sample_text
from dynquant_hf.lora.experts import bank_wrappers
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.surgery import packed_modules

_SAMPLE_LENGTH = 64


def tuner_layers(model: nn.Module) -> dict[str, Any]:
    """Adapter layers by name, without those inside `modules_to_save` and `trainable_token_indices` wrappers."""
    modules = dict(model.named_modules())
    apart = tuple(f"{name}." for name, module in modules.items() if isinstance(module, AuxiliaryTrainingWrapper))
    return {
        name: each for name, each in modules.items() if isinstance(each, BaseTunerLayer) and not name.startswith(apart)
    }


def transformers_model(peft_model: nn.Module) -> Any:
    """The model under any kind of PEFT model, or None if it is not one of transformers."""
    base: Any = peft_model.base_model
    base = base.model if isinstance(base, BaseTuner) else base
    return base if isinstance(base, PreTrainedModel) else None


def adapted_layers(peft_model: Any, caller: str) -> tuple[PreTrainedModel, dict[str, Any], dict[str, Any]]:
    """The transformers model inside, its adapter layers on packed matrices, and those on packed banks, by name."""
    if isinstance(peft_model, PeftModel):
        model = peft_model.get_base_model()
    elif getattr(peft_model, "_hf_peft_config_loaded", False) and isinstance(peft_model, PreTrainedModel):
        model = peft_model
    else:
        raise TypeError(
            f"{caller} takes a model with an adapter, from get_peft_model, PeftModel.from_pretrained, add_adapter or "
            f"load_adapter, not a {type(peft_model).__name__}. After training that is trainer.model."
        )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"{caller} needs a transformers model under the adapter, not a {type(model).__name__}.")
    for name, module in packed_modules(model).items():
        if type(module.codes) is not nn.Parameter or not module.codes.numel():  # FSDP2, or ZeRO-3
            raise ValueError(
                f"{name} is sharded. Save the adapter, load it onto the base in one process, and call {caller} there."
            )
    matrices = {name: each for name, each in tuner_layers(model).items() if isinstance(each.base_layer, PackedMatrix)}
    layers, banks = _in_use(matrices), _in_use(bank_wrappers(model))
    if not layers and not banks:
        raise ValueError(f"{caller} found no active adapter on a packed layer. Float layers need only PEFT itself.")
    if any(layer.disable_adapters for layer in (layers | banks).values()):
        remedy = "after enable_adapters()" if model is peft_model else "outside disable_adapter()"
        raise ValueError(f"The adapter is disabled; call {caller} {remedy}.")
    return model, layers, banks


def _in_use(layers: dict[str, Any]) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in layers.items()
        if not set(layer.active_adapters).isdisjoint(layer._all_available_adapter_names())
    }


def tuner_of(peft_model: Any) -> Any:
    """The object of PEFT that switches and merges the adapters.

    transformers' `add_adapter` drops it, and its constructor would add the adapter again, so it is put together here.
    """
    if isinstance(peft_model, PeftModel):
        return peft_model.base_model
    active = peft_model.active_adapters()
    kind = PEFT_TYPE_TO_TUNER_MAPPING[peft_model.peft_config[active[0]].peft_type]
    tuner = kind.__new__(kind)
    nn.Module.__init__(tuner)
    tuner.model, tuner.peft_config, tuner.active_adapter = peft_model, peft_model.peft_config, active
    tuner.targeted_module_names = list(tuner_layers(peft_model))
    return tuner


def sample_sequences(model: PreTrainedModel, source: Source, tokens: int, tokenizer: Any) -> list[Tensor]:
    """About `tokens` tokens of the user's data or of the model's own text; none if neither can be had."""
    if source is None:
        return []
    reads_text = model.main_input_name == "input_ids" and not model.config.is_encoder_decoder
    if isinstance(source, Recorded):
        raise ValueError(f"{source.folder} is not a file. This step needs text; use 'auto', None, or your data.")
    if isinstance(source, UserData):
        sequences = token_sequences(source.data, model, tokens, tokenizer=tokenizer) if reads_text else []
        if not sequences or not hasattr(model(input_ids=sequences[0][None].to(model.device)), "logits"):
            raise ValueError(f"{type(model).__name__} does not turn token ids into logits; pass calibration=None.")
        return sequences
    try:
        check_writes_text(model)
        return list(sample_text(model, torch.Generator().manual_seed(0), tokens // _SAMPLE_LENGTH, _SAMPLE_LENGTH))
    except ProbeError as error:
        helps = reads_text and not isinstance(error, NotFinite)  # the user's text would overflow too
        remedy = "some training texts as calibration, or " if helps else ""
        warnings.warn(
            f"The model cannot be sampled: {error}. Only its weights are used, which is less accurate. "
            f"Pass {remedy}calibration=None to ask for this.",
            stacklevel=1,
        )
        return []
