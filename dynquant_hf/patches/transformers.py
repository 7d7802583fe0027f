"""Every patch of transformers. Each acts only on a load that was given a `DynQuantConfig`, or on packed layers.

Two wrap steps of `from_pretrained` that come before any hook of a quantizer.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel, modeling_utils
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from dynquant_hf.checkpoint import folders
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.surgery import packed_modules, uncounted_weights
from dynquant_hf.patches.wrap import wrap

QUANT_METHOD = "dynquant_hf"


def install() -> None:
    wrap(modeling_utils, "get_hf_quantizer", _get_hf_quantizer)
    wrap(modeling_utils, "_get_resolved_checkpoint_files", _resolve_files)
    wrap(modeling_utils.ModuleUtilsMixin, "num_parameters", _num_parameters)
    wrap(PreTrainedModel, "save_pretrained", _save_pretrained)


def allow_no_float_parameters() -> None:
    """`model.dtype` is that of the first float parameter. Few models have none, so this is patched only for those."""
    wrap(modeling_utils.ModuleUtilsMixin, "dtype", _dtype)


def _dtype(original: Callable[..., Any], model: Any) -> Any:
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        for module in packed_modules(model).values():
            return module.float_dtype
    return original(model)


def _get_hf_quantizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Unpatched, a checkpoint's own config silently replaces ours, or has ours rejected."""
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    passed = arguments.get("quantization_config")
    method = passed.get("quant_method") if isinstance(passed, dict) else getattr(passed, "quant_method", None)
    holders = (arguments["config"], arguments["config"].get_text_config(decoder=True)) if method == QUANT_METHOD else ()
    stored = next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)
    if stored is None:
        return original(*args, **kwargs)
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    merged = AUTO_QUANTIZER_MAPPING[QUANT_METHOD].config_for_checkpoint(passed, stored)
    for holder in holders:  # `from_pretrained` works on its own copy
        if hasattr(holder, "quantization_config"):
            del holder.quantization_config
    quantizer, *rest = original(**arguments | {"quantization_config": merged})
    quantizer.pre_quantized, quantizer.foreign = True, None if stored.get("quant_method") == QUANT_METHOD else stored
    return quantizer, *rest


def _resolve_files(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Unpatched, only the standard names of weight files are tried, and no other file is downloaded."""
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    if (arguments.get("user_agent") or {}).get("quant") != QUANT_METHOD:
        return original(*args, **kwargs)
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
    ours, quantizer = AUTO_QUANTIZER_MAPPING[QUANT_METHOD], getattr(model, "hf_quantizer", None)
    if getattr(model, "_hf_peft_config_loaded", False) or not (isinstance(quantizer, ours) or packed_modules(model)):
        return original(model, *args, **kwargs)
    with _restoring(model):
        if not quantizer:
            ours.attach(model)
        return original(model, *args, **kwargs)


@contextmanager
def _restoring(model: Any) -> Iterator[None]:
    """The quantizer's hook puts the model into the form that is saved, and no hook comes after to undo that."""
    layers = [each for each in model.modules() if isinstance(each, PackedMatrix) and each.dense is not None]
    parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    configs = [model.config.get_text_config(), *(part.config for part in parts)]
    tables: list[Any] = [table for layer in layers for table in (layer._parameters, layer._buffers)]
    before = [(table, dict(table)) for table in (*tables, *map(vars, (*layers, *parts, *configs)))]
    classes = [(layer, type(layer)) for layer in layers]
    try:
        yield
    finally:
        recorded = model.config.dtype, model.config.architectures  # transformers sets these on any model that it saves
        for layer, packed_class in classes:
            layer.__class__ = packed_class
        for table, entries in before:
            table.clear()
            table.update(entries)
        model.config.dtype, model.config.architectures = recorded
