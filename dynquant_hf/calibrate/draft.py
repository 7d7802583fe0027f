"""A quickly packed copy of the model, which exists only to be probed. The float model is never resident."""

import copy
from itertools import product

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.isolation import PrivateRandomness
from dynquant_hf.calibrate.progress import track
from dynquant_hf.calibrate.running import ProbeError, running_foreign_code
from dynquant_hf.checkpoint.reader import Checkpoint, FloatWeights
from dynquant_hf.checkpoint.transfer import moved
from dynquant_hf.format import Layout
from dynquant_hf.nn.surgery import packed_modules, route_experts, tie_packed
from dynquant_hf.nn.target import Target, float_bytes
from dynquant_hf.solve.balance import balance_columns
from dynquant_hf.solve.fit import QUICK_SEARCH, fit_weight


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


def make_draft(
    skeleton: PreTrainedModel, targets: list[Target], weights: FloatWeights, widths: tuple[int, ...], backend: str
) -> PreTrainedModel:
    """On the device of `weights` if it fits there with room for the probe, and otherwise on the CPU.

    It has the first of `widths` that fits.
    """
    for device, bits in product((weights.device, torch.device("cpu")), widths):
        size = sum(_layout(target, bits).nbytes for target in targets) + float_bytes(skeleton, targets)
        if free_bytes(device) > 1.25 * size:
            break
    else:
        raise ProbeError(f"a packed copy of it takes {size / 1e9:.1f} GB, more than one device has free")
    model = copy.deepcopy(skeleton)
    # Half precision is slow on most CPUs, and the gradients of fused attention do not repeat exactly on a GPU.
    model = nn.Module.float(model) if device.type == "cpu" else model
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            is_long = device.type == "cpu" and module.main_input_name != "input_ids"  # thousands of patches or frames
            if not (is_long and module.config._attn_implementation == "sdpa"):
                module.config._attn_implementation = "eager"
            if getattr(module.config, "output_router_logits", False):  # their loss needs every block to run
                module.config.output_router_logits = False
    # transformers takes `dtype` from a float parameter, and packing may leave none, as in OLMo.
    anchor = nn.Parameter(torch.zeros(1, dtype=model.dtype, device=device), False)
    for target in track(targets, "copying the layers"):
        weight = moved(weights.read(target), weights.device)
        balance = balance_columns(weights.profile(target, weight).col_rms, None, scaled=True)
        target.install(
            model, fit_weight(weight, _layout(target, bits), balance, QUICK_SEARCH, backend).weight.to(device)
        )
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        model.register_parameter("dtype_anchor", anchor)
    # A backend that was chosen for the GPU cannot run a draft that had to go to the CPU.
    use_backend(model, backend if device == weights.device else "auto")
    return _finish(model, weights.checkpoint, device)


def use_backend(model: nn.Module, backend: str) -> None:
    for layer in packed_modules(model).values():
        layer.backend_choice = backend


def _finish(model: PreTrainedModel, checkpoint: Checkpoint, device: torch.device) -> PreTrainedModel:
    """Load what is not packed, and initialise what the checkpoint lacks as transformers would."""
    tie_packed(model)
    absent = set()
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            stored = checkpoint.read(key) if key in checkpoint else None
            if stored is None or stored.shape != tensor.shape:
                absent.add(key)
                value = torch.zeros_like(tensor, device=device)
            else:
                value = stored.to(device, tensor.dtype, copy=True)
            value = nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
            value._is_hf_initialized = key not in absent  # type: ignore[attr-defined]
            owner, _, name = key.rpartition(".")
            setattr(model.get_submodule(owner), name, value)
    for layer in packed_modules(model).values():
        layer.loading = True
    with PrivateRandomness(), running_foreign_code():
        model.initialize_weights()
    model.tie_weights(missing_keys=absent | _aliases(model), recompute_mapping=False)
    route_experts(model)
    return model.to(device).eval().requires_grad_(False)


def _aliases(model: PreTrainedModel) -> set[str]:
    ties = model.all_tied_weights_keys.items()
    return {target for target, source in ties if model.get_parameter(target) is model.get_parameter(source)}


def _layout(target: Target, bits: int) -> Layout:
    experts, n, k = target.shape
    return Layout(n, k, 6 if target.is_vocabulary else bits, 64, has_col_scale=True, experts=experts)
