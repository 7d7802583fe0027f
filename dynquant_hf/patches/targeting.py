"""Whether a new adapter gets a model's packed experts. PEFT looks for them among parameters, and they are modules."""

import copy
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from peft import LoraModel
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from dynquant_hf.lora.experts import bank_wrappers, plain_name, remove_wrappers
from dynquant_hf.nn import QuantExperts
from dynquant_hf.nn.bank_view import bank_view
from dynquant_hf.nn.experts import bank_names
from dynquant_hf.nn.surgery import packed_modules, set_float_banks

# `ParamWrapper` refuses these options, or ignores them.
_NOT_FOR_PARAMETERS = """lora_dropout use_dora lora_bias fan_in_fan_out alora_invocation_tokens arrow_config use_bdlora
    velora_config kasa_config monteclora_config"""
# The other starts read the `weight` of a layer.
_STARTS = (True, False, "gaussian")
# An experts module keeps its banks under this name while PEFT is at work, so that a replicated block has them too.
_SET_ASIDE = "dynquant_banks"
# A model keeps under this name the adapters that got experts without naming them in `target_parameters`.
_IMPLIED = "dynquant_implied_experts"
# Whether the adapter that is being loaded holds weights for experts. None for a new adapter.
_HOLDS_EXPERTS: ContextVar[bool | None] = ContextVar("holds_experts", default=None)


def bank_paths(model: nn.Module) -> list[str]:
    """The names of the packed banks, as in the model without adapters."""
    return [plain_name(name) for name, module in packed_modules(model).items() if isinstance(module, QuantExperts)]


def expert_keys(model: nn.Module, keys: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Those of an adapter's `keys` that lie in packed experts, each with its block's numbers and the rest of its name.

    An adapter may use older names for the blocks, so experts are known by their numbers and their own name.
    """
    places = {(*filter(str.isdigit, path), own) for *path, own, _ in (each.split(".") for each in bank_paths(model))}
    found = {}
    for key in keys if places else ():
        parts = key.split(".")
        for index, part in enumerate(parts[:-1]):
            if (*(numbers := list(filter(str.isdigit, parts[:index]))), part) in places:
                found[key] = (*numbers, *parts[index:])
    return found


@contextmanager
def loading(model: nn.Module, keys: Iterable[str] | None) -> Iterator[None]:
    """The adapter that is added inside is a saved one with these tensors, if they are known.

    Releases that left experts out saved `target_modules` which PEFT would now take to cover them.
    """
    holds = None if keys is None else any("lora_" in key for key in expert_keys(model, keys))
    previous = _HOLDS_EXPERTS.set(holds)
    try:
        yield
    finally:
        _HOLDS_EXPERTS.reset(previous)


def resume_without_experts(model: nn.Module, adapter: str, config: Any) -> None:
    """Inside `loading`, where saved weights are about to replace those of `adapter`, as when a Trainer resumes.

    A run that a release without adapters on experts began must go on with the parameters that its optimizer knows.
    """
    wrappers = bank_wrappers(model)
    is_alone = bool(wrappers) and all(list(each.lora_A) == [adapter] for each in wrappers.values())
    if _HOLDS_EXPERTS.get() is False and is_alone and adapter in vars(model).get(_IMPLIED, ()):
        remove_wrappers(model, wrappers.values())
        config.target_parameters = set(config.target_parameters) - _naming(config, wrappers)
        warnings.warn(
            f"The weights that are loaded into the adapter {adapter!r} have none for experts, so it now leaves out "
            f"banks such as {min(wrappers)}. To train those too, name them in target_parameters, and start with a new "
            "optimizer.",
            stacklevel=1,
        )


@contextmanager
def targeting_experts(tuner: Any, model: nn.Module, adapter: str) -> Iterator[None]:
    """Inside, PEFT sees the banks as on the float model, or not at all if this adapter cannot or need not have them."""
    if not (banks := bank_paths(model)):
        yield
        return
    config, implied = tuner.peft_config[adapter], vars(model).setdefault(_IMPLIED, set())
    _refuse_whole_copies(config, banks)
    named, holds, obstacle = _naming(config, banks), _HOLDS_EXPERTS.get(), _obstacle(tuner, config)
    targets = getattr(config, "target_modules", None)
    wanted = targets == "all-linear" or (targets and any(check_target_module_exists(config, name) for name in banks))
    if obstacle and (named or holds):
        asked = f"target_parameters has {sorted(named)}" if named else "The adapter holds weights for experts"
        remedy = "Use a LoraConfig without that, or leave the experts out."
        if holds:  # its weights cannot be left out, and most options give them another meaning
            remedy = (
                "Only plain LoRA loads there. An option that affects only training, such as lora_dropout, can be "
                "removed from its adapter_config.json."
            )
        raise ValueError(f"{asked}, but PEFT cannot adapt experts such as {banks[0]} with {obstacle}. {remedy}")
    covered, also = bool(named), ""
    if not named and holds is not False:
        try:
            covered = _covers(model, config, banks)
        except ValueError as error:  # it names only a part of a fused bank
            if holds:
                raise
            covered, obstacle = True, obstacle or f"these target_modules ({error})"
            also = ", and let target_modules name all the parts of a fused bank or none"
    (implied.add if covered and not named else implied.discard)(adapter)
    if covered and not obstacle:
        with _replacing_banks(model, shown=True):
            yield
        return
    with _leaving_out(model, config, banks):
        yield
    if holds is None and (wanted or covered):
        own = sorted({".".join(name.split(".")[-2:]) for name in banks})
        cause = f"PEFT cannot adapt experts with {obstacle}. " if obstacle else ""
        warnings.warn(
            f"The adapter leaves out the {len(banks)} packed expert banks, such as {banks[0]}, and trains the layers "
            f"around them. {cause}To adapt experts too, use {'plain LoRA with ' * bool(obstacle)}"
            f"target_parameters={own}{also}.",
            stacklevel=1,
        )


def _refuse_whole_copies(config: Any, banks: Collection[str]) -> None:
    """PEFT takes a module for `modules_to_save` by any ending of its name."""
    for target in getattr(config, "modules_to_save", None) or ():
        if bank := next((name for name in banks if f"{target}." in name or f".{name}".endswith(f".{target}")), None):
            raise ValueError(
                f"modules_to_save has {target!r}, but packed experts such as {bank} cannot be trained whole. Adapt "
                "them with target_parameters, or keep them float with "
                "DynQuantConfig(modules_to_not_convert=['experts'])."
            )


def _naming(config: Any, banks: Collection[str]) -> set[str]:
    targets = getattr(config, "target_parameters", None) or ()
    return {target for target in targets if any(f".{name}".endswith(f".{target}") for name in banks)}


def _obstacle(tuner: Any, config: Any) -> str | None:
    if not isinstance(tuner, LoraModel) or config.peft_type != "LORA":
        return f"a {type(tuner).__name__}"
    options = [option for option in _NOT_FOR_PARAMETERS.split() if getattr(config, option, None)]
    options += ["init_lora_weights"] * (config.init_lora_weights not in _STARTS)
    return next((f"{option}={getattr(config, option)!r}" for option in options), None)


def _covers(model: nn.Module, config: Any, banks: Collection[str]) -> bool:
    """For some families PEFT restates names such as gate_proj, and "all-linear", as parameters of the experts."""
    restated = copy.copy(config)
    restated.rank_pattern, restated.alpha_pattern = {}, {}
    with _replacing_banks(model, shown=True):
        convert_peft_config_for_transformers(restated, model, None)
    return bool(_naming(restated, banks))


@contextmanager
def _leaving_out(model: nn.Module, config: Any, banks: Collection[str]) -> Iterator[None]:
    with _replacing_banks(model, shown=False), warnings.catch_warnings():
        # PEFT restates names as parameters of the experts all the same, then complains that it finds none.
        if not getattr(config, "target_parameters", None):
            warnings.filterwarnings("ignore", r"target_parameters=.* no parameter was matched")
        warnings.filterwarnings("ignore", r"The following \w+_pattern keys .*gate_up_proj")
        yield
    if added := _naming(config, banks):
        config.target_parameters = set(config.target_parameters) - added  # or they would be saved with the adapter


@contextmanager
def _replacing_banks(model: nn.Module, shown: bool) -> Iterator[None]:
    """As modules, PEFT would take banks called down_proj for layers, and fail or skip the real layers of that name."""
    experts: Any
    try:
        for experts in list(model.modules()):
            if banks := {name: experts._modules[name] for name in bank_names(experts) if name in experts._modules}:
                vars(experts)[_SET_ASIDE] = banks
                experts._modules.update(dict.fromkeys(banks))
                if shown:
                    views = {name: bank_view(bank, experts.is_transposed) for name, bank in banks.items()}
                    set_float_banks(experts, views)
        yield
    finally:
        for experts in list(model.modules()):
            for name, bank in vars(experts).pop(_SET_ASIDE, {}).items():
                experts._parameters.pop(name, None)
                experts._modules[name] = bank
