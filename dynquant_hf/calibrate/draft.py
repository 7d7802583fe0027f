"""A quickly packed copy of the model, which exists only to be probed. The float model is never resident."""

import copy
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.probe import ProbeError
from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.format import Layout, PackedWeight
from dynquant_hf.nn.surgery import install, packed_modules, route_experts, tie_packed
from dynquant_hf.plan.budget import float_bytes
from dynquant_hf.plan.select import Target
from dynquant_hf.solve.balance import Profile, balance_columns
from dynquant_hf.solve.fit import QUICK_SEARCH, fit_weight


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return psutil.virtual_memory().available


@dataclass
class Draft:
    """Add every target's weight, then `finish`."""

    model: PreTrainedModel
    device: torch.device
    bits: int

    @classmethod
    def start(cls, skeleton: PreTrainedModel, targets: list[Target], bits: int, device: torch.device) -> "Draft":
        """On `device` if it fits there with room for the probe, and otherwise on the CPU."""
        size = sum(_layout(target, bits).nbytes for target in targets) + float_bytes(skeleton, targets)
        roomy = [each for each in (device, torch.device("cpu")) if free_bytes(each) > 1.25 * size]
        if not roomy:
            raise ProbeError(f"a packed copy of it takes {size / 1e9:.1f} GB, more than one device has free")
        model = copy.deepcopy(skeleton)
        # Half precision is slow on most CPUs, and the gradients of fused attention kernels do not repeat exactly.
        model = nn.Module.float(model) if roomy[0].type == "cpu" else model
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                module.config._attn_implementation = "eager"
                if getattr(module.config, "output_router_logits", False):  # their loss needs every block to run
                    module.config.output_router_logits = False
        return cls(model, roomy[0], bits)

    def add(self, target: Target, weight: Tensor, profile: Profile) -> None:
        balance = balance_columns(profile.col_rms, None, scaled=True)
        packed = fit_weight(weight, _layout(target, self.bits), balance, QUICK_SEARCH).weight
        place(self.model, target, packed.to(self.device))

    def finish(self, checkpoint: Checkpoint) -> PreTrainedModel:
        """Load what is not packed, and initialise what the checkpoint lacks as transformers would."""
        model, layers = self.model, packed_modules(self.model).values()
        tie_packed(model)
        absent = set()
        for key, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_meta:
                stored = checkpoint.read(key) if key in checkpoint else None
                if stored is None or stored.shape != tensor.shape:
                    absent.add(key)
                    value = torch.zeros_like(tensor, device=self.device)
                else:
                    value = stored.to(self.device, tensor.dtype, copy=True)
                value = nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value
                vars(value)["_is_hf_initialized"] = key not in absent
                owner, _, name = key.rpartition(".")
                setattr(model.get_submodule(owner), name, value)
        for layer in layers:
            vars(layer).update(loading=True)
        model.initialize_weights()
        model.tie_weights(missing_keys=absent | _aliases(model), recompute_mapping=False)
        route_experts(model)
        return model.to(self.device).eval().requires_grad_(False)


def place(model: nn.Module, target: Target, packed: PackedWeight) -> None:
    shared = install(model, target.name, packed).packed
    for name in target.tied:
        install(model, name, shared)


def _aliases(model: PreTrainedModel) -> set[str]:
    ties = model.all_tied_weights_keys.items()
    return {target for target, source in ties if model.get_parameter(target) is model.get_parameter(source)}


def _layout(target: Target, bits: int) -> Layout:
    experts, n, k = target.shape
    return Layout(n, k, 6 if target.is_vocabulary else bits, 64, has_col_scale=True, experts=experts)
