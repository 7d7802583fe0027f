"""What keeps a model on its own Python forward pass, whatever its structure."""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from transformers.modeling_layers import GradientCheckpointingLayer

from dynquant_hf.kernels import registry
from dynquant_hf.kernels.backend import Backend
from dynquant_hf.kernels.cpu import CpuBackend
from dynquant_hf.kernels.cuda import CudaBackend
from dynquant_hf.kernels.step import Unsupported
from dynquant_hf.nn import PackedModule

# transformers and PEFT leave these hooks in place, and they do nothing in an ordinary step without gradients.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")
# Trainers leave wrappers from these modules round a model's forward pass, for its loss or its precision.
_TRAINING_WRAPPERS = ("trl.trainer.", "accelerate.utils.operations", "torch.amp.")
_RANDOM_SETTINGS = ("attention_dropout", "jitter_noise", "dropout")


def native_device(model: Any) -> torch.device:
    """The one device on which our own kernels run all of `model`. Raises if anything needs its modules to be called."""
    check_global_hooks()
    places = set()
    for name, module in model.named_modules():
        state = vars(module)
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            check_calls(model, name or "the model", module)
        if state["training"]:
            _check_training(name or "the model", module)
        if isinstance(module, PackedModule):
            if module.local_layout is not None:
                raise Unsupported("it is split by tensor parallelism")
            places.add((module.backend_choice, module._parameters["codes"].device))  # type: ignore[union-attr]
    backends: set[Backend] = {registry.resolve(*place) for place in places}
    devices = {device for _, device in places} | {model.device}
    if len(devices) > 1:
        raise Unsupported("it is spread over several devices")
    if others := [each.name for each in backends if type(each) not in (CpuBackend, CudaBackend)]:
        raise Unsupported(f"it runs on the {others[0]} backend")
    return devices.pop()


def check_global_hooks(backward: bool = False) -> None:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise Unsupported("a global forward hook is registered")
    if backward and (torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks):
        raise Unsupported("a global backward hook is registered")


def check_calls(model: Any, name: str, module: nn.Module) -> None:
    for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
        if getattr(hook, "__name__", None) not in _IDLE_HOOKS:
            raise Unsupported(f"{name} has a forward hook")
    if hasattr(module, "_hf_hook"):
        raise Unsupported("it is offloaded or spread over several devices")
    function = getattr(module.forward, "__func__", module.forward)
    # A function that wraps another takes on its `__module__`, but not its globals.
    origin = getattr(function, "__globals__", {}).get("__name__", "")
    from_trainer = module is model and origin.startswith(_TRAINING_WRAPPERS)
    from_hub = hasattr(module, "kernel_layer_name") and getattr(model, "use_kernels", False)
    if not (function is type(module).forward or from_trainer or from_hub):
        raise Unsupported(f"the forward method of {name} was replaced")


def _check_training(name: str, module: nn.Module) -> None:
    state = vars(module)
    rates = [module.p] if isinstance(module, nn.Dropout) else [state.get(setting) for setting in _RANDOM_SETTINGS]
    if any(isinstance(rate, float) and rate > 0 for rate in rates):
        raise Unsupported(f"{name} applies dropout in train mode; call model.eval()")
    if state.get("gradient_checkpointing") and _checkpoints_without_gradients():
        raise Unsupported("gradient checkpointing turns the cache off in train mode; call model.eval()")


@cache
def _checkpoints_without_gradients() -> bool:
    """transformers 5.17 does, and so drops the cache in `generate`. Later versions leave such a call alone."""

    class Probe(GradientCheckpointingLayer):
        gradient_checkpointing = True

        def forward(self) -> bool:
            return False

        def _gradient_checkpointing_func(self, *args: Any) -> bool:
            return True

    with torch.no_grad():
        return bool(Probe()())
