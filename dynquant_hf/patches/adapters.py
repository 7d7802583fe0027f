"""Loading a saved adapter, through PEFT or transformers. Both skip tensors for which the model has no place.

Neither asks whether the model is the base that the adapter was trained on.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from peft import PeftModel
from peft.utils import transformers_weight_conversion
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from dynquant_hf.checkpoint.reader import open_tensors
from dynquant_hf.lora.adapted import transformers_model
from dynquant_hf.lora.record import check_base
from dynquant_hf.lora.vocabulary import stored_shapes
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.patches.opening import ACCESS, pick
from dynquant_hf.patches.targeting import bank_paths, expert_keys, loading, resume_without_experts
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    # `set_peft_model_state_dict` is imported by name all over PEFT, but looks this up at every call.
    wrap(transformers_weight_conversion, "convert_peft_adapter_state_dict_for_transformers", _convert_state_dict)
    wrap(PeftModel, "load_adapter", _load_with_peft)
    wrap(PreTrainedModel, "load_adapter", _load_adapter)
    wrap(PreTrainedModel, "_load_pretrained_model", _load_tensors)


def _convert_state_dict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    converted, model = original(*args, **kwargs), arguments["model"]
    if stored := expert_keys(model, converted):
        adapter = arguments.get("adapter_name", "default")
        own = [name.replace(f".{adapter}.weight", ".weight") for name, _ in model.named_parameters()]
        places = set(expert_keys(model, own).values())
        _refuse_expert_weights(model, (key for key, place in stored.items() if place not in places))
    return converted


def loading_from(model: nn.Module, adapter: Any, download: Mapping[str, Any]) -> AbstractContextManager[None]:
    keys = None
    if adapter and bank_paths(model):
        with suppress(OSError, ValueError):  # the load itself reports what is wrong with the adapter
            keys = stored_shapes(str(adapter), download)
    return loading(model, keys)


def _load_adapter(original: Callable[..., Any], model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """`from_pretrained` passes on the conversions of the base's load, and a saved model's load merges no experts."""
    mapping = getattr(kwargs.get("load_config"), "weight_mapping", None)
    if mapping and packed_modules(model) and not any(isinstance(each, WeightConverter) for each in mapping):
        converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
        kwargs["load_config"] = replace(kwargs["load_config"], weight_mapping=[*mapping, *converters])
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    adapter, tensors = given.get("peft_model_id"), given.get("adapter_state_dict")
    download = kwargs.get("download_kwargs") or getattr(given.get("load_config"), "download_kwargs", None) or {}
    download = {**download, **pick(given, "local_files_only"), **(given.get("adapter_kwargs") or {})}
    with loading_from(model, adapter, download) if tensors is None else loading(model, tensors):
        info = original(model, *args, **kwargs)
    if adapter:
        check_base(model, given.get("adapter_name") or "default", str(adapter), download)
    return info


def _load_with_peft(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(model, *args, **kwargs).arguments
    download = pick(kwargs, *ACCESS, "revision", "subfolder")
    base, name = transformers_model(model), given["adapter_name"]
    with loading_from(model, given["model_id"], download):
        if base and name in model.peft_config:
            resume_without_experts(base, name, model.peft_config[name])
        result = original(model, *args, **kwargs)
    if base:
        check_base(base, name, str(given["model_id"]), download)
    return result


def _load_tensors(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """transformers loads only what `state_dict()` names, which the float weight of a packed layer is not."""
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    model = arguments["model"]
    if not getattr(model, "_hf_peft_config_loaded", False) or not (layers := packed_modules(model)):
        return original(*args, **kwargs)
    tensors = arguments["state_dict"] or open_tensors(arguments["checkpoint_files"])
    written = set()
    for key, tensor in tensors.items():
        name, _, attribute = key.removeprefix("base_model.model.").rpartition(".")
        if attribute == "weight" and isinstance(layer := layers.get(name), PackedMatrix):
            layer.load_float(key, tensor[...])
            written.add(f"{name}.weight")
    config, renamings = arguments["load_config"], _missed_renamings(model, arguments.get("expected_keys") or ())
    arguments["load_config"] = replace(config, weight_mapping=[*(config.weight_mapping or ()), *renamings])
    # A later save of the merged model would undo the adapter's renamings on the model's own tensors.
    with overriding(model, _weight_conversions=[]):
        info, *rest = original(**arguments)
    info.unexpected_keys -= written
    _refuse_expert_weights(model, info.unexpected_keys)
    return info, *rest


def _missed_renamings(model: PreTrainedModel, expected: Collection[str]) -> list[WeightRenaming]:
    """transformers would leave DoRA's magnitudes untrained, and in version 5.17 also `modules_to_save`."""
    wrappers = {name: each for name, each in model.named_modules() if isinstance(each, AuxiliaryTrainingWrapper)}
    return [WeightRenaming(r"(lora_magnitude_vector\.[^.]+)$", r"\1.weight")] + [
        WeightRenaming(f"^{name}.{saved}$", f"{name}.{own}")
        for name, wrapper in wrappers.items()
        for adapter in model.peft_config
        for saved, own in wrapper.adapter_state_dict_load_map(adapter).items()
        if f"{name}.{own}" in expected
    ]


def _refuse_expert_weights(model: nn.Module, unplaced: Iterable[str]) -> None:
    if keys := expert_keys(model, unplaced):
        raise ValueError(
            f"The adapter holds weights for experts, such as {min(keys)}, for which this model has no place. Packed "
            "experts take only LoRA on the banks that the adapter's config targets, and from the older layout of one "
            "module for each expert only what PEFT can convert. If the float model loads the adapter with no "
            "unexpected keys, keep the experts float with DynQuantConfig(modules_to_not_convert=['experts']). "
            "Otherwise, check that its adapter_config.json has the targets that it was trained with."
        )
