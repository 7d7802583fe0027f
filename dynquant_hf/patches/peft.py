"""The places where PEFT needs help with a packed model and has no extension point.

Each wrapper passes any other model straight through. tests/patches notices when PEFT changes.
"""

import copy
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from peft import PeftMixedModel, PeftModel, import_utils
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.lora import torchao as lora_torchao
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import quantization_utils
from peft.utils.other import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from dynquant_hf.checkpoint.staging import updating
from dynquant_hf.lora.adapted import transformers_model, tuner_layers
from dynquant_hf.lora.record import write_record
from dynquant_hf.lora.samples import notes_of
from dynquant_hf.nn import PackedModule
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.nn.surgery import forget_ties, packed_modules, settle, settle_banks, uncounted_weights, unpack_model
from dynquant_hf.patches import experts, trainer, training
from dynquant_hf.patches.adapters import loading_from
from dynquant_hf.patches.opening import ACCESS, pick
from dynquant_hf.patches.targeting import targeting_experts
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    wrap(BaseTuner, "inject_adapter", _inject_adapter)
    wrap(BaseTuner, "_unload_and_optionally_merge", _unload)
    wrap(PeftModel, "from_pretrained", _from_pretrained)
    wrap(PeftMixedModel, "from_pretrained", _from_pretrained)
    wrap(PeftModel, "save_pretrained", _save_pretrained)
    wrap(ModulesToSaveWrapper, "update", _update_modules_to_save)
    wrap(LoraLinear, "_cast_input_dtype", _cast_input)
    wrap(PeftModel, "get_nb_trainable_parameters", _count_parameters)
    experts.install()


def mark_quantized(model: Any, quantized: bool) -> None:
    """`prepare_model_for_kbit_training` turns checkpointing on only for a fixed list of methods.

    Of the flags that it accepts, HQQ's is the one that nothing else in PEFT, transformers or accelerate reads.
    Wrapping the function would miss every script that imports it before this package.
    """
    if quantized:
        model.hqq_quantized = True
        if torch.cuda.device_count() > 1:
            trainer.install()
    elif hasattr(model, "hqq_quantized"):
        del model.hqq_quantized


def _inject_adapter(
    original: Callable[..., Any], tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    if not packed_modules(model):
        return original(tuner, model, adapter_name, *args, **kwargs)
    config = tuner.peft_config[adapter_name]
    if not config.inference_mode:
        trainer.install()
    _refuse_offload(model)
    training.install(model)
    notes_of(model).residual.discard(adapter_name)
    _upcast_for_float16_training(model, config)
    # PEFT finds tied layers by the names of their parameters, and the class's table knows only `weight`.
    ties = getattr(model, "_tied_weights_keys", None)
    shown = {"_tied_weights_keys": ties | model.all_tied_weights_keys} if isinstance(ties, dict) else {}
    with overriding(model, **shown), targeting_experts(tuner, model, adapter_name), _despite_old_torchao():
        return original(tuner, model, adapter_name, *args, **kwargs)


@contextmanager
def _despite_old_torchao() -> Iterator[None]:
    """PEFT 0.21 raises for every layer if an old torchao is installed, as on Colab. PEFT 0.22 only warns."""
    with ExitStack() as undo:
        try:
            import_utils.is_torchao_available()
        except ImportError:
            for module in (lora_torchao, quantization_utils):
                undo.enter_context(overriding(module, is_torchao_available=lambda: False))
        yield


def _upcast_for_float16_training(model: nn.Module, config: Any) -> None:
    """Gradient scaling refuses float16 parameters, and scripts rely on `prepare_model_for_kbit_training` to upcast.

    For our models that only freezes, since the cast costs memory and is needed only if whole modules are trained.
    """
    parameters = list(model.parameters())
    prepared = not any(parameter.requires_grad for parameter in parameters)
    trains_modules = getattr(config, "modules_to_save", None) and not config.inference_mode
    if prepared and trains_modules and any(parameter.dtype == torch.float16 for parameter in parameters):
        nn.Module.float(model)


def _untie_adapted_floats(model: PreTrainedModel) -> None:
    """A merge would add an adapter's update to both of two tied layers, or add it twice."""
    weights = [(module, module._parameters.get("weight")) for module in model.modules()]
    uses = Counter(id(weight) for _, weight in weights if weight is not None)
    adapted = [module.get_base_layer() for module in tuner_layers(model).values()]
    if any(uses[id(layer._parameters.get("weight"))] > 1 for layer in adapted):
        for module, weight in weights:
            if weight is not None and uses[id(weight)] > 1:
                uses[id(weight)] -= 1
                module.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        forget_ties(model)


def _unload(original: Callable[..., Any], tuner: Any, merge: bool = True, *args: Any, **kwargs: Any) -> Any:
    """Leaves ordinary float layers where a merge changed packed ones, and no tie that would undo the change."""
    layers = packed_modules(tuner).values()
    if merge and layers and isinstance(tuner.model, PreTrainedModel):
        _untie_adapted_floats(tuner.model)
    with ExitStack() as undo:
        for layer in layers:
            undo.enter_context(overriding(layer, changes_for_good=True))
        model = original(tuner, merge, *args, **kwargs)
    settle_banks(model)
    if layers and isinstance(model, PreTrainedModel):
        getattr(getattr(model, "hf_quantizer", None), "follow_changes", settle)(model)
    return model


def _from_pretrained(original: Callable[..., Any], cls: type, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """It takes the offload hooks off the model first thing, and later rewrites the files that they read."""
    if packed_modules(model):
        _refuse_offload(model)
    with loading_from(
        model, args[0] if args else kwargs.get("model_id"), pick(kwargs, *ACCESS, "revision", "subfolder")
    ):
        return original(cls, model, *args, **kwargs)


def _save_pretrained(original: Callable[..., Any], model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """Unpatched, a failed save destroys the folder's earlier adapter, and a finished one may leave its weights.

    It would also record only the name of the base.
    """
    rank = (
        torch.distributed.get_rank() if torch.distributed.is_available() and torch.distributed.is_initialized() else 0
    )
    if rank or not kwargs.get("is_main_process", True) or not packed_modules(model) or os.path.isfile(save_directory):
        return original(model, save_directory, *args, **kwargs)
    with updating(Path(save_directory)) as draft:
        if (card := Path(save_directory, "README.md")).is_file():  # PEFT adds to the card that is there
            shutil.copyfile(card, draft / card.name)
        original(model, str(draft), *args, **kwargs)
        for name in model.peft_config if (base := transformers_model(model)) else ():
            if ((folder := draft if name == "default" else draft / name) / "adapter_config.json").is_file():
                write_record(base, name, folder)
    return None


def _refuse_offload(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if has_offloaded_params(module):
            raise ValueError(
                f"{name} is offloaded, so this model cannot take an adapter: PEFT would compute wrong outputs, and can "
                "overwrite the checkpoint's files. Load it with a device_map that offloads nothing to the disk or the "
                "CPU; a lower target_bits or max_size makes room."
            )


def _update_modules_to_save(
    original: Callable[..., Any], wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """The trainable copy of a packed module is float. The original stays packed."""
    tied = kwargs.get("tied_module", args[0] if args else None)
    if adapter_name not in wrapper.modules_to_save and tied is None and packed_modules(wrapper.original_module):
        trainable = copy.deepcopy(wrapper.original_module)
        unpack_model(trainable)
        wrapper.modules_to_save[adapter_name] = trainable
    return original(wrapper, adapter_name, *args, **kwargs)


def _cast_input(original: Callable[..., Any], layer: Any, x: Any, dtype: torch.dtype) -> Any:
    """Under autocast the cast to a float32 adapter is undone at once, and each adapter then saves its own copy.

    PEFT's layers for bitsandbytes skip it too. On an 8B model at 2048 tokens the copies take 1.5 GB.
    """
    base = layer._modules["base_layer"]
    if x is not None and isinstance(base, PackedModule) and torch.is_autocast_enabled(x.device.type):
        return x
    return original(layer, x, dtype)


def _count_parameters(original: Callable[..., Any], model: nn.Module) -> tuple[int, int]:
    """`print_trainable_parameters` would count packed words, of which each holds many weights."""
    trainable, total = original(model)
    return trainable, total + uncounted_weights(model)
