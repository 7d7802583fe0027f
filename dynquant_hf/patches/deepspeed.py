"""What a packed model needs under DeepSpeed: as it loads, and where accelerate hands it to the engine."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.torch_version import TorchVersion
from transformers.integrations import deepspeed as integration

from dynquant_hf.lora.adapted import tuner_layers
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.nn.surgery import packed_modules

# Earlier versions gather a list of parameters into buffers of the first one's dtype.
_GATHERS_ANY_DTYPE = "0.19.3"
_QUANTIZING = ("zero_quantized_weights", "zero_quantized_nontrainable_weights")
_OTHER_ENGINES = "or use ZeRO stage 2 or FSDP2"


def refuse_zero_init() -> None:
    """transformers itself leaves `zero.Init` out for a quantized model, so only the caller can have entered it."""
    if getattr(sys.modules.get("deepspeed.runtime.zero.partition_parameters"), "zero_init_context", 0):
        raise ValueError(
            "A packed model cannot be loaded inside deepspeed.zero.Init(), which would partition its weights before "
            "they are packed. Call from_pretrained outside it: ZeRO-3 partitions the packed model when training starts."
        )


def hiding_zero_3() -> AbstractContextManager[None]:
    """For calibration, whose model is whole on each rank. Under ZeRO-3 `generate` would keep in step with the others.

    It would then write another text, and wait for ever for a rank that has found its plan in the cache.
    """
    return overriding(integration, _hf_deepspeed_config_weak_ref=None)


def prepare(original: Callable[..., Any], accelerator: Any, *objects: Any) -> Any:
    model = next((each for each in objects if isinstance(each, nn.Module)), None)
    if model is None or not packed_modules(model):
        return original(accelerator, *objects)
    zero = accelerator.deepspeed_plugin.deepspeed_config.get("zero_optimization", {})
    if zero.get("stage") == 3:
        import deepspeed

        _check_stage_3(model, zero)
        if accelerator.num_processes > 1 and TorchVersion(deepspeed.__version__) < _GATHERS_ANY_DTYPE:
            raise ValueError(
                f"ZeRO-3 in DeepSpeed {deepspeed.__version__} cannot gather a packed model's integer parameters along "
                f"with its float ones. Upgrade to deepspeed>={_GATHERS_ANY_DTYPE}, {_OTHER_ENGINES}."
            )
        _gather_for_adapters(model, deepspeed.zero.register_external_parameter)
    prepared = original(accelerator, *objects)
    # DeepSpeed casts each float parameter by itself, so a packed embedding would go on giving its old dtype.
    if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision):
        for module in packed_modules(model).values():
            module.float_dtype = dtype
    return prepared


def _check_stage_3(model: nn.Module, zero: dict[str, Any]) -> None:
    for option in _QUANTIZING:
        if zero.get(option):
            raise ValueError(
                f"DeepSpeed's {option} would round the integers that a packed model is stored in. Remove that option: "
                "the packed weights are already smaller than it would make them."
            )
    if (zero.get("offload_param") or {}).get("device") == "nvme":
        raise ValueError(
            "DeepSpeed offloads parameters to NVMe through float buffers, which cannot hold a packed model's "
            f"integers. Set the device of offload_param to 'cpu', {_OTHER_ENGINES}."
        )
    name, first = next(model.named_parameters())
    if not first.is_floating_point() and not any(hasattr(each, "ds_id") for each in model.parameters()):
        layer = name.rpartition(".")[0]
        is_table = isinstance(model.get_submodule(layer), nn.Embedding)
        option = "quantize_embeddings=False" if is_table else "that layer in modules_to_not_convert"
        raise ValueError(
            f"ZeRO-3 takes a model's dtype from its first layer, and {layer} is packed as integers. Quantize again "
            f"with {option}, {_OTHER_ENGINES}."
        )


def _gather_for_adapters(model: nn.Module, register: Callable[[nn.Module, torch.Tensor], None]) -> None:
    """ZeRO-3 gathers a weight only for its own layer's call, but methods such as DoRA read it outside that."""
    for adapted in tuner_layers(model).values():
        if not isinstance(adapted, LoraLayer) or adapted.lora_variant:
            for layer in packed_modules(adapted).values():
                for tensor in layer.packed.tensors().values():
                    register(adapted, tensor)
