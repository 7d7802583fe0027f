"""Every patch of transformers. Each acts only on a load that was given a `DynQuantConfig`, or on packed layers.

Two wrap steps of `from_pretrained` that come before any hook of a quantizer.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import modeling_utils
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from dynquant_hf.checkpoint import folders
from dynquant_hf.format.manifest import Manifest
from dynquant_hf.hf.config import DEFAULT_BITS, QUANT_METHOD, DynQuantConfig
from dynquant_hf.hf.options import check_options
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.nn.surgery import packed_modules, uncounted_weights
from dynquant_hf.patches.peft import wrap


def _get_hf_quantizer(original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Unpatched, a checkpoint's own config silently replaces ours, or has ours rejected."""
    config, passed = arguments["config"], arguments["quantization_config"]
    holders = (config, config.get_text_config(decoder=True))
    stored = next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)
    if stored is None:
        return original(**arguments)
    if isinstance(passed, dict):
        passed = DynQuantConfig.from_dict(passed)
        passed._default_size = passed.target_bits == DEFAULT_BITS  # a dictionary cannot tell
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    is_foreign = stored.get("quant_method") != QUANT_METHOD
    merged = copy.copy(passed) if is_foreign else DynQuantConfig.from_dict(stored, backend=passed.backend)
    if not is_foreign and merged._manifest is not None:
        check_options(passed, merged._manifest.modules, merged.to_dict())
    for holder in holders:  # `from_pretrained` works on its own copy
        vars(holder).pop("quantization_config", None)
    quantizer, *rest = original(**arguments | {"quantization_config": merged})
    quantizer.pre_quantized, quantizer.foreign = True, stored if is_foreign else None
    return quantizer, *rest


def _is_our_config(arguments: dict[str, Any]) -> bool:
    passed = arguments.get("quantization_config")
    method = passed.get("quant_method") if isinstance(passed, dict) else getattr(passed, "quant_method", None)
    return method == QUANT_METHOD


def _get_resolved_checkpoint_files(original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Unpatched, only the standard names of weight files are tried, and no other file is downloaded."""
    name, download = str(arguments["pretrained_model_name_or_path"]), arguments.get("download_kwargs") or {}
    try:
        files, shards = original(**arguments)
    except OSError:
        chosen = arguments.get("variant") or arguments.get("transformers_explicit_filename")
        file = None if chosen else folders.find_weights(name, download)
        if file is None or arguments.get("use_safetensors") not in (None, ".safetensors" in file):
            raise
        if ".safetensors" in file:
            return original(**arguments | {"transformers_explicit_filename": file})
        return [folders.fetch(name, file, download)], None
    if files and folders.holds_foreign_codes(files):
        folders.fetch_settings(name, download)
    return files, shards


def _is_our_load(arguments: dict[str, Any]) -> bool:
    return (arguments.get("user_agent") or {}).get("quant") == QUANT_METHOD


def _num_parameters(
    original: Callable[..., int], model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """Unpatched, it counts packed words, and Trainer's FLOP count follows it."""
    count = original(model, only_trainable, exclude_embeddings)
    return count if only_trainable else count + uncounted_weights(model, exclude_embeddings)


def _save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """A part of a quantized model, or a float one with layers packed by hand, has no quantizer.

    Unpatched, it is saved with no description of its packed layers, and reloads with random weights in their place.
    """
    described = getattr(model, "hf_quantizer", None) or getattr(model, "_hf_peft_config_loaded", False)
    if described or not packed_modules(model):
        return original(model, *args, **kwargs)
    quantizer = AUTO_QUANTIZER_MAPPING[QUANT_METHOD](DynQuantConfig(calibration=None))
    quantizer.quantization_config._manifest = Manifest({})
    with (
        overriding(model, hf_quantizer=quantizer, _weight_conversions=[]),
        overriding(model.config, quantization_config=quantizer.quantization_config),
    ):
        return original(model, *args, **kwargs)


def allow_no_float_parameters() -> None:
    """`model.dtype` is that of the first float parameter. Few models have none, so this is patched only for those."""
    found: Any = vars(modeling_utils.ModuleUtilsMixin)["dtype"]
    original = getattr(found.fget, "_before_dynquant_hf", found.fget)

    def dtype(model: Any) -> Any:
        if not any(parameter.is_floating_point() for parameter in model.parameters()):
            for module in packed_modules(model).values():
                return module.float_dtype
        return original(model)

    vars(dtype)["_before_dynquant_hf"] = original
    modeling_utils.ModuleUtilsMixin.dtype = property(dtype)


def _wrap(name: str, replacement: Callable[..., Any], applies: Callable[[dict[str, Any]], bool]) -> None:
    current: Any = getattr(modeling_utils, name)
    # A second import replaces the wrapper of the first, unless another library has wrapped that meanwhile.
    original = current.__wrapped__ if vars(current).get("_dynquant_wrapper", False) is current else current
    signature = inspect.signature(original)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        return replacement(original, arguments) if applies(arguments) else original(*args, **kwargs)

    wrapper._dynquant_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(modeling_utils, name, wrapper)


def apply_patches() -> None:
    _wrap("get_hf_quantizer", _get_hf_quantizer, _is_our_config)
    _wrap("_get_resolved_checkpoint_files", _get_resolved_checkpoint_files, _is_our_load)
    wrap(modeling_utils.ModuleUtilsMixin, "num_parameters", _num_parameters)
    wrap(modeling_utils.PreTrainedModel, "save_pretrained", _save_pretrained)
