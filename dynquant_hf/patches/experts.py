"""LoRA on packed experts. PEFT's `ParamWrapper` would build each bank's whole update, and add it to a float parameter.

It still holds the adapters, so their names and shapes are those on the float model.
"""

from collections.abc import Callable
from typing import Any

from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from dynquant_hf.lora.experts import active_updates, bank_of, updates_of
from dynquant_hf.nn.bank_view import bank_view
from dynquant_hf.nn.routed import Update
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    wrap(ParamWrapper, "get_param", _get_param)
    wrap(ParamWrapper, "forward", _forward)
    wrap(ParamWrapper, "merge", _merge)
    wrap(ParamWrapper, "unmerge", _unmerge)


def _get_param(original: Callable[..., Any], wrapper: Any) -> Tensor:
    bank = bank_of(wrapper)
    return original(wrapper) if bank is None else bank_view(bank, wrapper.get_base_layer().is_transposed)


def _forward(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Each wrapper of a nest adds its updates to a keyword, which the forward pass of packed experts reads."""
    if bank_of(wrapper) is None or kwargs.get("adapter_names"):  # PEFT refuses a batch of mixed adapters
        return original(wrapper, *args, **kwargs)
    kwargs.pop("adapter_names", None)
    kwargs.pop("alora_offsets", None)
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()
    kwargs["updates"] = {**kwargs.get("updates", {}), wrapper.parameter_name: active_updates(wrapper)}
    return wrapper.base_layer(*args, **kwargs)


def _merge(
    original: Callable[..., Any], wrapper: Any, safe_merge: bool = False, adapter_names: list[str] | None = None
) -> None:
    """The bank takes a copy of the factors, and stays packed until the wrapper is unloaded."""
    if (bank := bank_of(wrapper)) is None:
        return original(wrapper, safe_merge, adapter_names)
    for name in check_adapters_to_merge(wrapper, adapter_names):
        for down, up, scale in updates_of(wrapper, [name]):
            if safe_merge and not (down.isfinite().all() and up.isfinite().all()):
                raise ValueError(
                    f"The adapter {name!r} on {wrapper.parameter_name} holds NaN or infinity. Load an earlier "
                    "checkpoint of it."
                )
            bank.merged = (*bank.merged, Update(down.detach().clone(), up.detach().clone(), scale))
            wrapper.merged_adapters.append(name)
    return None


def _unmerge(original: Callable[..., Any], wrapper: Any) -> None:
    if (bank := bank_of(wrapper)) is None or not wrapper.merged:
        return original(wrapper)
    bank.merged = ()
    wrapper.merged_adapters.clear()
    return None
