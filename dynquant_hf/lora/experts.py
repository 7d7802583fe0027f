"""PEFT's adapters on packed banks of experts.

PEFT puts one `ParamWrapper` round an experts module for each adapted parameter, so the wrappers nest.
"""

from collections.abc import Iterable
from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import nn

from dynquant_hf.nn import QuantExperts
from dynquant_hf.nn.routed import Update


def bank_of(wrapper: Any) -> QuantExperts | None:
    """The packed bank that `wrapper` adapts. None for any other module."""
    if not isinstance(wrapper, ParamWrapper):
        return None
    bank = wrapper.get_base_layer()._modules.get(wrapper.parameter_name)
    return bank if isinstance(bank, QuantExperts) else None


def plain_name(name: str) -> str:
    """A module's or tensor's name in the model without adapters."""
    return ".".join(part for part in name.split(".") if part != "base_layer")


def bank_wrappers(model: nn.Module) -> dict[str, Any]:
    """By the plain names of their banks."""
    found = ((name, each) for name, each in model.named_modules() if bank_of(each) is not None)
    return {f"{plain_name(name)}.{wrapper.parameter_name}": wrapper for name, wrapper in found}


def updates_of(wrapper: Any, adapters: Iterable[str]) -> tuple[Update, ...]:
    """Views of the weights of those `adapters` that `wrapper` has."""
    count = wrapper.num_experts
    return tuple(
        Update(
            wrapper.lora_A[name].weight.unflatten(0, (count, -1)),
            wrapper.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1),
            wrapper.scaling[name],
        )
        for name in adapters
        if name in wrapper.lora_A
    )


def active_updates(wrapper: Any) -> tuple[Update, ...]:
    """What `wrapper` adds to its bank in a call. The bank itself holds those that were merged."""
    return () if wrapper.disable_adapters or wrapper.merged else updates_of(wrapper, wrapper.active_adapters)


def remove_wrappers(model: nn.Module, wrappers: Iterable[Any]) -> None:
    """Take `wrappers` out of their nests, without merging them."""
    unwanted = set(wrappers)
    for name, module in reversed(list(model.named_modules())):
        if module in unwanted:
            model.set_submodule(name, module.get_submodule("base_layer"))
