"""Adapters on a mixture of experts go around the packed banks, which PEFT cannot adapt."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn

from dynquant_hf.nn import QuantExperts
from dynquant_hf.nn.surgery import packed_modules

_REMEDY = "keep them float with DynQuantConfig(modules_to_not_convert=['experts'])"


@contextmanager
def leaving_out_experts(model: nn.Module, config: Any) -> Iterator[None]:
    """Around the injection of an adapter. Raises if `config` asks for a bank by name; warns if it would cover one."""
    banks = {name: module for name, module in packed_modules(model).items() if isinstance(module, QuantExperts)}
    if not banks:
        yield
        return
    for option in ("target_parameters", "modules_to_save"):
        if named := _covering(config, option, banks):
            raise ValueError(
                f"{option} has {sorted(named)}, but packed experts cannot be trained. Leave them out, or {_REMEDY}."
            )
    targets = getattr(config, "target_modules", None)
    wanted = targets == "all-linear" or (targets and any(check_target_module_exists(config, name) for name in banks))
    # PEFT restates names such as gate_proj as parameters of the experts, then complains that it finds none.
    with _hidden(model, banks), warnings.catch_warnings():
        if not getattr(config, "target_parameters", None):
            warnings.filterwarnings("ignore", r"target_parameters=.* no parameter was matched")
        warnings.filterwarnings("ignore", r"The following \w+_pattern keys .*gate_up_proj")
        yield
    if added := _covering(config, "target_parameters", banks):
        config.target_parameters = set(config.target_parameters) - added  # or they would be saved with the adapter
    if wanted or added:
        warnings.warn(
            f"The adapter leaves out the {len(banks)} packed expert banks, such as {next(iter(banks))}, and trains "
            f"the layers around them. To adapt experts too, {_REMEDY}.",
            stacklevel=1,
        )


def _covering(config: Any, option: str, banks: Collection[str]) -> set[str]:
    targets = getattr(config, option, None) or ()
    return {target for target in targets if any(f".{target}." in f".{name}." for name in banks)}


@contextmanager
def _hidden(model: nn.Module, banks: dict[str, QuantExperts]) -> Iterator[None]:
    """PEFT would take a bank called down_proj for a layer, and then fail or skip the real layers of that name."""
    places = [(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in banks]
    for parent, attribute in places:
        parent._modules[attribute] = None
    try:
        yield
    finally:
        for (parent, attribute), bank in zip(places, banks.values(), strict=True):
            parent._modules[attribute] = bank
