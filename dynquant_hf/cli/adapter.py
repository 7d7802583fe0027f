"""Opens a saved adapter on the packed base that it was trained on, for `merge` and `export`."""

import os
import shlex
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from peft import PeftConfig, PeftModel
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from dynquant_hf.checkpoint.folders import TOKENIZER_FILES, fetch
from dynquant_hf.checkpoint.source import source_name
from dynquant_hf.cli.models import load_model, load_preprocessor, read_config
from dynquant_hf.lora.record import Record, read_record
from dynquant_hf.lora.vocabulary import grow_vocabulary, stored_shapes
from dynquant_hf.patches.opening import QUANT_METHOD, base_arguments, label_arguments, pick, rebuilding

# The tasks whose head the base's checkpoint need not have.
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}

# Beside a resized table, PEFT saves second copies of the trained rows under names that it does not read.
_COPY = r"'[^']*\.(modules_to_save\.(weight|bias)|token_adapter\.trainable_tokens_delta)'"


class SavedAdapter:
    def __init__(
        self, adapter: str, model: str | None, base: Any, where: dict[str, Any], dtype: str, trust_remote_code: bool
    ) -> None:
        """Finds the base, which is `model` if that is given, but does not load it. `base` is the float original."""
        self.adapter, self.where, self.dtype = adapter, where, dtype
        self.remote: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        self.settings, self.record = _read_settings(adapter, where), read_record(adapter, where)
        self.base_name = name = model or self.settings.base_model_name_or_path or ""
        options: dict[str, Any] = {"revision": None if model else self.settings.revision}
        if self.record:
            options = base_arguments(self.record, adapter, where, name, {"dtype": dtype}, options["revision"])
        self.options = options
        self.place = place = pick(options, "revision", "subfolder")
        try:
            self.config = read_config(name, **place, **self.remote)
        except OSError as error:
            raise OSError(f"The adapter's base cannot be read; name it with --model. {error}") from None
        stored = getattr(self.config, "quantization_config", None) or {}
        if stored.get("quant_method") != QUANT_METHOD and "quantization_config" not in options:
            raise ValueError(
                f"{name} is not quantized by dynquant-hf, and the adapter does not record how to pack it. Pass "
                f"`--model BASE`, with the saved model that it was trained on, or with one from `dynquant quantize "
                f"{shlex.quote(name)} -o BASE` and the options of that training."
            )
        self.own = [(adapter, where), (adapter, where | {"subfolder": ""})]
        #: Whatever is read. A model that was saved from Python often has no tokenizer and no card, as its original has.
        self.sources = [*self.own, (name, place), (name, place | {"subfolder": ""})]
        self.sources += float_original(base, self.config)

    def preprocessor(self) -> Any:
        return _preprocessor(self.sources, self.config, self.remote)

    def load(self, device: str | None, tokenizer: Any) -> PeftModel:
        adapter, where = self.adapter, self.where
        shapes = stored_shapes(adapter, where)
        head = _head(self.settings, self.record, self.config, shapes)
        with rebuilding(pick(self.options, "dtype", "quantization_config", "variant", "key_mapping")):
            packed = load_model(self.base_name, device, self.dtype, **head, **self.place, **self.remote)
        if (rows := grow_vocabulary(packed, shapes)) and tokenizer is not None and rows > len(tokenizer):
            self._check_has_tokenizer(rows, len(tokenizer))
        adapted = _add_adapter(packed, adapter, where)
        _follow_tokenizer(packed, tokenizer, fetch(adapter, "generation_config.json", where))
        return adapted

    def _check_has_tokenizer(self, rows: int, tokens: int) -> None:
        """With the base's tokenizer, the added rows would pass for padding, and no text would reach them."""
        if not any(fetch(name, file, hub) for name, hub in self.own for file in TOKENIZER_FILES):
            raise ValueError(
                f"{self.adapter} was trained with {rows} tokens, but holds no tokenizer, and its base's has only "
                f"{tokens}. Save the one that it was trained with in that folder, with tokenizer.save_pretrained."
            )


def _read_settings(adapter: str, where: dict[str, Any]) -> PeftConfig:
    try:
        file = fetch(adapter, "adapter_config.json", where)
    except OSError as error:
        raise OSError(f"There is no folder {adapter}, and reading it from the Hub failed: {error}") from None
    if file is None:
        inside = sorted(path.parent.name for path in Path(adapter).glob("*/adapter_config.json"))
        hint = f" These folders in it hold adapters: {', '.join(inside)}." if inside else ""
        raise FileNotFoundError(f"{os.path.join(adapter, where['subfolder'])} has no adapter_config.json.{hint}")
    try:
        return PeftConfig.from_pretrained(str(Path(file).parent))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{file} cannot be used: {error}") from None


def float_original(base: Any, config: PreTrainedConfig) -> list[tuple[str, dict[str, Any]]]:
    """The float checkpoint and its place in the repository, if it can be read."""
    recorded = (getattr(config, "quantization_config", None) or {}).get("source") or {}
    name = os.path.expanduser(base) if base else source_name(recorded)
    hub: dict[str, Any] = {} if base else {key: recorded[key] for key in ("revision", "subfolder") if key in recorded}
    try:
        return [(name, hub)] if name and fetch(name, "config.json", hub) else []
    except OSError:  # whoever needs its weights reports that
        return []


def _preprocessor(
    sources: Iterable[tuple[str, dict[str, Any]]], config: PreTrainedConfig, remote: dict[str, Any]
) -> Any:
    """A fine-tune on text saves only a tokenizer, though a model with towers needs its processor."""
    found = filter(None, (load_preprocessor(name, **hub, **remote) for name, hub in sources))
    first = next(found, None)
    if isinstance(first, PreTrainedTokenizerBase) and config.get_text_config() is not config:
        for processor in (each for each in found if hasattr(each, "tokenizer")):
            processor.tokenizer = first
            return processor
    return first


def _head(
    settings: PeftConfig, record: Record | None, config: PreTrainedConfig, shapes: dict[str, Any]
) -> dict[str, Any]:
    """The class and the labels that the adapter was trained with, as far as its files show them."""
    mapped = (settings.auto_mapping or {}).get("base_model_class")
    names = filter(None, (record.architecture if record else None, _HEADS.get(settings.task_type), mapped))
    options = {"model_class": next(filter(None, (getattr(transformers, name, None) for name in names)), None)}
    if record and record.labels:
        return options | label_arguments(record, config.to_dict(), {})
    heads = [shape[0] for key, shape in shapes.items() if key.endswith((".score.weight", ".classifier.weight"))]
    return options | ({"num_labels": heads[0]} if heads and heads[0] != config.num_labels else {})


def _add_adapter(model: PreTrainedModel, adapter: str, where: dict[str, Any]) -> PeftModel:
    """PEFT only warns if it cannot place the adapter's tensors, and the merge would then change nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected) adapter keys")
        warnings.filterwarnings("ignore", rf"Found unexpected adapter keys: \[({_COPY}(, )?)+\]")
        try:
            return PeftModel.from_pretrained(model, adapter, torch_device="cpu", **where)
        except UserWarning as warning:
            raise ValueError(
                f"{adapter} does not fit a {type(model).__name__} from {model.name_or_path}; name its base with "
                f"--model. {warning!s:.300}"
            ) from None


def _follow_tokenizer(model: PreTrainedModel, tokenizer: Any, saved_settings: str | None) -> None:
    """Trainer gives a model its tokenizer's end and padding tokens, which a fine-tune may change. PEFT loses that."""
    if not model.can_generate():
        if getattr(model.config, "pad_token_id", 0) is None:  # a classifier needs it to take a batch
            model.config.pad_token_id = getattr(tokenizer, "pad_token_id", None)
        return
    if saved_settings:
        model.generation_config = GenerationConfig.from_pretrained(Path(saved_settings).parent)
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    if (end := getattr(tokenizer, "eos_token_id", None)) is not None and end not in stops:
        model.generation_config.eos_token_id = [end, *stops]
