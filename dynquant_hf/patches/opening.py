"""Opening an adapter's folder with an Auto class or `from_pretrained`, which would load its base as a float model."""

import copy
import inspect
import json
import os
import posixpath
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from peft.auto import _BaseAutoPeftModel
from transformers import PreTrainedConfig
from transformers.models.auto.auto_factory import _BaseAutoModelClass
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from dynquant_hf.checkpoint.folders import fetch
from dynquant_hf.lora.record import CONVERTED, OBSTACLES, RECIPE, Record, read_record
from dynquant_hf.lora.vocabulary import grow_vocabulary, stored_shapes
from dynquant_hf.patches.wrap import wrap
from dynquant_hf.plan import recipe as recipes

QUANT_METHOD = "dynquant_hf"
ACCESS = ("cache_dir", "force_download", "proxies", "local_files_only", "token")
# Set once a name has been looked at, to the arguments that the next load is to get. These calls nest.
_PENDING: ContextVar[Mapping[str, Any] | None] = ContextVar("pending", default=None)
# Among those arguments, the shapes of the adapter's tensors.
_SHAPES = "adapter shapes"


def install() -> None:
    wrap(_BaseAutoPeftModel, "from_pretrained", _open_with_peft)
    for auto in (_BaseAutoModelClass, *_BaseAutoModelClass.__subclasses__()):
        if "from_pretrained" in vars(auto):  # most have a copy of their own
            wrap(auto, "from_pretrained", open_model)


@contextmanager
def _pending(arguments: Mapping[str, Any]) -> Iterator[None]:
    previous = _PENDING.set(arguments)
    try:
        yield
    finally:
        _PENDING.reset(previous)


@contextmanager
def rebuilding(arguments: Mapping[str, Any]) -> Iterator[None]:
    """The next model is loaded with these `base_arguments`."""
    with _pending(arguments), warnings.catch_warnings():
        # A few weights differ on another kind of device. Loading the adapter warns if enough do to matter.
        warnings.filterwarnings("ignore", r".* are not rounded exactly as in the earlier load")
        yield


def open_model(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    """transformers' own route passes one revision and subfolder to both, so base and adapter are loaded in turn."""
    if (pending := _PENDING.get()) is not None:
        shapes = (options := kwargs | dict(pending)).pop(_SHAPES, None)
        try:
            with _pending({}):
                model = original(cls, *args, **options)
        except OSError as error:
            if not (shapes and args) or os.path.isdir(args[0]):
                raise
            raise OSError(
                f"The adapter's base, {args[0]}, cannot be read. If it has moved, give its new place as "
                f"base_model_name_or_path in the adapter's adapter_config.json. {error}"
            ) from error
        if shapes:
            grow_vocabulary(model, shapes)
        return model
    download = pick(kwargs, *ACCESS, "revision", "subfolder") | (kwargs.get("adapter_kwargs") or {})
    # Under `dynquant run` we may be imported in the middle of an Auto class's call, which has then named the base.
    found = download.pop("_adapter_model_path", None)
    adapter = str(found or (args[0] if args else kwargs.get("pretrained_model_name_or_path")) or "")
    if download.get("revision"):  # `pipeline` has attached the commit that this name has in the base's repository
        download["revision"] = str(download["revision"])
    record = read_record(adapter, download) if adapter and not _is_whole_model(adapter, download) else None
    if record is None or not (name := _settings(adapter, download).get("base_model_name_or_path")):
        with _pending({}):
            return original(cls, *args, **kwargs)
    of_adapter = ("pretrained_model_name_or_path", "adapter_kwargs", "adapter_name", "_commit_hash")
    given = {key: value for key, value in kwargs.items() if key not in (*of_adapter, "output_loading_info")}
    # `revision` is the base's if it cannot be meant for the adapter.
    is_bases = os.path.isdir(adapter) or "revision" in (kwargs.get("adapter_kwargs") or {})
    revision = given.get("revision") if is_bases and given.get("revision") != "main" else None
    arguments = base_arguments(record, adapter, download, name, given, revision)
    with rebuilding(arguments | {_SHAPES: stored_shapes(adapter, download)}):
        model = open_model(original, cls, name, *args[1:], **given)
    options = pick(kwargs, "adapter_name", "ignore_mismatched_sizes")
    info = model.load_adapter(adapter, adapter_kwargs=download, **options)
    return (model, info.to_dict()) if kwargs.get("output_loading_info") else model


def _is_whole_model(name: str, download: Mapping[str, Any]) -> bool:
    """As far as is known here. Asking the Hub would slow the load of every model, and badly so with no network."""
    if os.path.exists(name):
        return os.path.isfile(os.path.join(name, "config.json"))
    file = posixpath.join(download.get("subfolder") or "", "adapter_config.json")
    try:
        known = try_to_load_from_cache(name, file, **pick(download, "cache_dir", "revision"))
    except ValueError:  # it is no Hub name
        return False
    return known is not None and not isinstance(known, str)  # the cache has noted that there is no such file


def _open_with_peft(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    adapter = str(given["pretrained_model_name_or_path"])
    download = pick(kwargs | given, *ACCESS, "revision", "subfolder")
    record = read_record(adapter, download)
    if record is None or not (name := (settings := _settings(adapter, download)).get("base_model_name_or_path")):
        return original(*args, **kwargs)
    options = {key: value for key, value in kwargs.items() if key != "config"}  # here that is the adapter's
    arguments = base_arguments(record, adapter, download, name, options, settings.get("revision"))
    with rebuilding(arguments | {_SHAPES: stored_shapes(adapter, download)}):
        return original(*args, **kwargs)


def pick(arguments: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: arguments[key] for key in keys if arguments.get(key) is not None}


def _settings(adapter: str, download: Mapping[str, Any]) -> dict[str, Any]:
    path = fetch(adapter, "adapter_config.json", download)
    return json.loads(Path(path).read_bytes()) if path else {}


def base_arguments(
    record: Record,
    adapter: str,
    download: Mapping[str, Any],
    name: str,
    given: Mapping[str, Any],
    revision: str | None = None,
) -> dict[str, Any]:
    """What `from_pretrained(name)` needs, beyond what the user has `given`, to build the base of `adapter`."""
    arguments, saved = _locate(record, name, pick(given, *ACCESS), revision)
    stored = saved.get("quantization_config") or (saved.get("text_config") or {}).get("quantization_config") or {}
    arguments |= pick(given, "variant", "key_mapping")
    config = given.get("config")
    # `pipeline` has read the config of the main branch, and other branches often hold other widths.
    if isinstance(config, PreTrainedConfig) and isinstance(getattr(config, "quantization_config", {}), dict):
        arguments["config"] = config = copy.copy(config)
        if stored:
            config.quantization_config = stored
        if hasattr(config, "_commit_hash"):
            config._commit_hash = None
    labels = label_arguments(record, saved, given)
    if labels and isinstance(config, PreTrainedConfig):  # beside a config, transformers would not apply them
        arguments["config"] = config = copy.copy(config)
        config.id2label, config.label2id = labels.pop("id2label"), labels.pop("label2id")
    arguments |= labels
    if given.get("quantization_config") is not None or stored.get("quant_method") == QUANT_METHOD:
        return arguments
    ours = AUTO_QUANTIZATION_CONFIG_MAPPING[QUANT_METHOD]
    if record.packing == RECIPE:
        if (path := fetch(adapter, recipes.FILE_NAME, download)) is None:
            raise FileNotFoundError(
                f"{adapter} lacks {recipes.FILE_NAME}, which says how its base was packed. Copy the whole folder, or "
                "pass the quantization_config that the adapter was trained with."
            )
        recipe = recipes.Recipe.load(path)
        if given.get("dtype") in (None, "auto") and given.get("torch_dtype") in (None, "auto"):
            arguments["dtype"] = recipe.dtype
        return arguments | {"quantization_config": ours._from_recipe(recipe)}
    if record.packing == CONVERTED:
        return arguments | {"quantization_config": ours()}
    if not saved:  # the load says that there is no such base
        return arguments
    cause = OBSTACLES.get(record.packing, f"{name} no longer holds a packed model")
    again = "pass the quantization_config that it was trained with, or " if record.packing == "needs_data" else ""
    warnings.warn(
        f"The adapter {adapter} was trained on a packed base that cannot be rebuilt, because {cause}. It gets {name} "
        f"as that is. To get its own base, {again}load it onto a saved copy with PeftModel.from_pretrained.",
        stacklevel=1,
    )
    return arguments


def label_arguments(record: Record, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A classifier's recorded labels, unless the user has `given` others. `saved` is the base's own config."""
    own = list((saved.get("id2label") or {0: "LABEL_0", 1: "LABEL_1"}).values())
    config, count = given.get("config"), len(record.labels)
    # `pipeline` passes the base's config, whose labels nobody chose.
    is_chosen = config is not None and list((getattr(config, "id2label", None) or {}).values()) != own
    if not count or is_chosen or pick(given, "id2label", "label2id") or given.get("num_labels") not in (None, count):
        return {}
    labels = dict(enumerate(record.labels))
    arguments: dict[str, Any] = {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
    has_head = any("Classification" in each for each in saved.get("architectures") or ())
    return arguments | ({"ignore_mismatched_sizes": True} if has_head and count != len(own) else {})


def _locate(
    record: Record, name: str, access: Mapping[str, Any], revision: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that choose the base's files, and the config that is stored with them.

    The adapter may have been pointed at a copy of its base, and a commit may be gone. The weights are checked anyway.
    """
    plain = {"revision": revision or "main", "subfolder": ""}
    layout = plain | pick(record.place, "subfolder", "variant", "key_mapping")
    pinned = layout | pick(record.place, "revision") if record.place.get("name") == name and not revision else layout
    for place in (pinned, layout, plain):
        try:
            if path := fetch(name, "config.json", {**access, **place}):
                return place, json.loads(Path(path).read_bytes())
        except (OSError, ValueError):  # the load reports that, if no other place serves
            continue
    return plain, {}
