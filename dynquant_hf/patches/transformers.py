"""Every patch of transformers. Each acts only on a load that was given a `DynQuantConfig`, or on packed layers.

Three wrap `from_pretrained`, or steps of it that come before any hook of a quantizer.
"""

import copy
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, core_model_loading, modeling_utils
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from dynquant_hf.checkpoint import folders
from dynquant_hf.checkpoint.origin import LOAD_ARGUMENTS, warn_of_lost_draft_head
from dynquant_hf.checkpoint.source import CHANGED, remember_folder
from dynquant_hf.checkpoint.staging import updating
from dynquant_hf.checkpoint.transfer import moved
from dynquant_hf.format.manifest import abridged, manifest_of
from dynquant_hf.lora.record import write_record
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.nn.surgery import packed_modules, uncounted_weights, unscaled
from dynquant_hf.patches.opening import QUANT_METHOD, open_model
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    wrap(modeling_utils, "get_hf_quantizer", _get_hf_quantizer)
    wrap(modeling_utils, "_get_resolved_checkpoint_files", _resolve_files)
    wrap(core_model_loading, "_materialize_copy", _read_tensor)
    wrap(modeling_utils.ModuleUtilsMixin, "num_parameters", _num_parameters)
    wrap(PreTrainedModel, "save_pretrained", _save_pretrained)
    wrap(PreTrainedModel, "from_pretrained", _from_pretrained)
    wrap(PreTrainedConfig, "to_json_file", _write_config)
    wrap(PreTrainedConfig, "__repr__", _show_config)


def allow_no_float_parameters() -> None:
    """`model.dtype` is that of the first float parameter. Few models have none, so this is patched only for those."""
    wrap(modeling_utils.ModuleUtilsMixin, "dtype", _dtype)


def rescale_outside_graphs(model: PreTrainedModel) -> None:
    """RWKV rescales weights in its forward pass. In compiled code the write would reach only a decoded copy."""
    for part in model.modules():
        if hasattr(part, "_rescale_layers"):
            wrap(type(part), "_rescale_layers", _rescale_layers)


def _rescale_layers(original: Callable[..., None], model: Any) -> None:
    if model.layers_are_rescaled == model.training:
        torch.compiler.disable(original)(model)


def _dtype(original: Callable[..., Any], model: Any) -> Any:
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        for module in packed_modules(model).values():
            return module.float_dtype
    return original(model)


def _from_pretrained(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return open_model(partial(_showing_options, original), *args, **kwargs)


def _showing_options(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Shows our quantizer the options of the load, which it needs for the files that it reads itself."""
    previous = LOAD_ARGUMENTS.set(kwargs)
    try:
        return original(*args, **kwargs)
    finally:
        LOAD_ARGUMENTS.reset(previous)


def _is_ours(config: Any) -> bool:
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    return method == QUANT_METHOD


def _get_hf_quantizer(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Unpatched, a checkpoint's own config silently replaces ours, or has ours rejected."""
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    passed = arguments.get("quantization_config")
    if passed is AUTO_QUANTIZATION_CONFIG_MAPPING[QUANT_METHOD]:
        raise TypeError("quantization_config is the class DynQuantConfig. Add the parentheses: DynQuantConfig().")
    holders = (arguments["config"], arguments["config"].get_text_config(decoder=True)) if _is_ours(passed) else ()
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
        with folders.naming_damaged(name, download, folders.INDEX_FILES):
            files, shards = original(**arguments)
    except OSError:
        chosen = arguments.get("variant") or arguments.get("transformers_explicit_filename")
        file = None if chosen else folders.find_weights(name, download)
        if file is None or arguments.get("use_safetensors") not in (None, ".safetensors" in file):
            raise
        if ".safetensors" in file:
            return original(**arguments | {"transformers_explicit_filename": file})
        return [folders.fetch(name, file, download)], None
    if files and folders.holds_foreign_codes(folders.stored_names(files)):
        folders.fetch_settings(name, download)
    return files, shards


def _read_tensor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Unpatched, copying the float weights to a GPU takes longer than quantizing them."""
    if not _is_ours(LOAD_ARGUMENTS.get({}).get("quantization_config")):
        return original(*args, **kwargs)
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    device, dtype = arguments.pop("device", None), arguments.pop("dtype", None)
    tensor = original(**arguments)
    return moved(tensor, tensor.device if device is None else torch.device(device), dtype)


def _num_parameters(
    original: Callable[..., int], model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """Unpatched, it counts packed words, and Trainer's FLOP count follows it."""
    count = original(model, only_trainable, exclude_embeddings)
    return count if only_trainable else count + uncounted_weights(model, exclude_embeddings)


def _save_pretrained(
    original: Callable[..., Any],
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Unpatched, the config is overwritten before the weights, and weights under other names stay to be loaded."""
    ours = isinstance(getattr(model, "hf_quantizer", None), AUTO_QUANTIZER_MAPPING[QUANT_METHOD])
    if not (ours or packed_modules(model)) or os.path.isfile(save_directory):
        return original(model, save_directory, is_main_process, *args, **kwargs)
    folder, uploads = Path(save_directory), []
    adapter_only = getattr(model, "_hf_peft_config_loaded", False)

    def save(path: Any) -> None:
        with nullcontext() if adapter_only else _as_saved(model):
            original(model, path, is_main_process, *args, **kwargs)

    if kwargs.get("distributed_checkpoint"):  # every rank writes a part
        return save(save_directory)
    if model.should_save_on_this_rank(is_main_process):
        if not adapter_only:
            _before_saving(model, folder)
        # An upload waits, so that its failure does not cost the local save.
        postpone = {"_upload_modified_files": lambda _, repo, __, **options: uploads.append((repo, options))}
        with updating(folder) as draft, overriding(model, **postpone):
            save(draft)
            if adapter_only:
                write_record(model, model.active_adapters()[0], draft)
            written = set(os.listdir(draft))
        for repo, options in uploads:
            unchanged = dict.fromkeys(set(os.listdir(folder)) - written, math.inf)
            model._upload_modified_files(save_directory, repo, unchanged, **options)
    else:
        save(save_directory)
    # The other ranks passed transformers' own barrier before the files were in place.
    return model.barrier_after_gathered_checkpoint_save(getattr(model.config, "distributed_config", None))


def _before_saving(model: Any, folder: Path) -> None:
    manifest = manifest_of(model.config)
    if (folder / "adapter_config.json").is_file():
        cause = f"{folder} holds an adapter, which from_pretrained would apply on top of the model that is saved there"
        if manifest and (manifest.source == CHANGED or manifest.unpacked):
            raise FileExistsError(f"{cause}, although that is merged already. Save it to another folder.")
        warnings.warn(f"{cause}. If that is not meant, remove adapter_config.json.", stacklevel=1)
    warn_of_lost_draft_head(model)
    if manifest:
        remember_folder(manifest.source)


@contextmanager
def _as_saved(model: Any) -> Iterator[None]:
    """A part of a quantized model, or a float one with layers packed by hand, has no quantizer.

    Without one it is saved with no description of its packed layers, and reloads with random weights in their place.
    """
    manifest, attached = manifest_of(model.config), not getattr(model, "hf_quantizer", None)
    with unscaled(model), _restoring(model):
        if attached:
            AUTO_QUANTIZER_MAPPING[QUANT_METHOD].attach(model)
        yield
        fields = {name: getattr(model.config, name, None) for name in ("quantization_config", "tie_word_embeddings")}
    if manifest and not attached:
        manifest.last_saved = {key: value for key, value in fields.items() if value != getattr(model.config, key, None)}


def _write_config(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """A config that is saved after its model must describe the saved weights, in which changed layers are float."""
    if (manifest := manifest_of(config)) and (fields := manifest.last_saved):
        config = copy.deepcopy(config)
        config.quantization_config = fields.get("quantization_config", config.quantization_config)
        if config.quantization_config is None:
            del config.quantization_config
        if "tie_word_embeddings" in fields:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return original(config, *args, **kwargs)


def _show_config(original: Callable[..., str], config: Any) -> str:
    """Unpatched, it prints all of config.json, which has about ten lines for each packed layer."""
    stored: Any = getattr(config, "quantization_config", None)
    fields = stored.to_dict() if manifest_of(config) else stored
    if isinstance(fields, dict) and fields.get("quant_method") == QUANT_METHOD:
        config = copy.copy(config)
        config.quantization_config = abridged(fields)
    return original(config)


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
