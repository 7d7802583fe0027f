"""`dynquant merge`."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from dynquant_hf.calibrate.source import parse_source
from dynquant_hf.checkpoint.folders import fetch
from dynquant_hf.checkpoint.source import source_name
from dynquant_hf.cli.card import inherited_metadata, model_card
from dynquant_hf.cli.models import load_model, load_preprocessor, read_config
from dynquant_hf.cli.outcome import Outcome, output_folder
from dynquant_hf.lora import merge_lora
from dynquant_hf.lora.record import Record, read_record
from dynquant_hf.patches.opening import QUANT_METHOD, base_arguments, pick, rebuilding
from dynquant_hf.reporting.table import report

# The tasks whose head the base's checkpoint need not have.
_HEADS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def run(
    adapter: str,
    output: Path,
    model: str | None,
    base: str | None,
    calibration: str,
    revision: str | None,
    subfolder: str,
    device: str | None,
    dtype: str,
    trust_remote_code: bool,
    overwrite: bool,
) -> Outcome:
    data = None if calibration.lower() == "none" else calibration
    parse_source(data)  # a missing file is refused before the load
    original = False if base and base.lower() == "none" else base
    where, remote = {"revision": revision, "subfolder": subfolder}, {"trust_remote_code": trust_remote_code}
    settings = _read_settings(adapter, where)
    name = model or settings.base_model_name_or_path or ""
    record = read_record(adapter, where)
    options: dict[str, Any] = {"revision": None if model else settings.revision}
    if record:
        options = base_arguments(record, adapter, where, name, {"dtype": dtype}, options["revision"])
    place = pick(options, "revision", "subfolder")
    try:
        config = read_config(name, **place, **remote)
    except OSError as error:
        raise OSError(f"The adapter's base cannot be read; name it with --model. {error}") from None
    stored = getattr(config, "quantization_config", None) or {}
    if stored.get("quant_method") != QUANT_METHOD and "quantization_config" not in options:
        raise ValueError(
            f"{name} is not quantized by dynquant-hf, and the adapter does not record how to pack it. Pass "
            f"`--model BASE`, with the saved model that it was trained on, or with one from `dynquant quantize {name} "
            "-o BASE` and the options of that training."
        )
    # A model that was saved from Python often has no tokenizer and no card, which its original has.
    sources = [(adapter, where), (adapter, where | {"subfolder": ""}), (name, place), (name, place | {"subfolder": ""})]
    sources += _original(original, stored.get("source") or {})
    with output_folder(output, adapter, overwrite, *(each for each, _ in sources)) as folder:
        preprocessor = _preprocessor((load_preprocessor(each, **hub, **remote) for each, hub in sources), config)
        if preprocessor:
            preprocessor.save_pretrained(folder)
        else:
            warnings.warn(f"Neither {adapter} nor {name} has a tokenizer or processor, so none is saved.", stacklevel=1)
        tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
        inherited: dict[str, Any] = {}
        for each, hub in sources:
            inherited = inherited_metadata(fetch(each, "README.md", hub)) | inherited
        shapes = {key: tensor.shape for key, tensor in load_peft_weights(adapter, "cpu", **where).items()}
        with rebuilding(pick(options, "dtype", "quantization_config", "variant", "key_mapping")):
            packed = load_model(name, device, dtype, **_head(settings, record, config, shapes), **place, **remote)
        if type(packed).__name__ not in (config.architectures or ()):
            inherited.pop("pipeline_tag", None)
        _grow_vocabulary(packed, shapes)
        adapted = _add_adapter(packed, adapter, where)
        _follow_tokenizer(packed, tokenizer, fetch(adapter, "generation_config.json", where))
        merged = merge_lora(adapted, base=original, calibration=data, tokenizer=tokenizer)
        merged.save_pretrained(folder)
        summary = report(merged)
        card = model_card(merged, summary, name, inherited, adapter)
        (folder / "README.md").write_text(card, encoding="utf-8")
    found = {"output": str(output), "merge": asdict(merged.merge_report), **asdict(summary)}
    return Outcome(found, f"Saved {output}: {summary._summary()}.")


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


def _original(base: Any, recorded: dict[str, str]) -> list[tuple[str, dict[str, Any]]]:
    """The float checkpoint and its place in the repository, if it can be read."""
    name = os.path.expanduser(base) if base else source_name(recorded)
    hub: dict[str, Any] = {} if base else {key: recorded[key] for key in ("revision", "subfolder") if key in recorded}
    try:
        return [(name, hub)] if name and fetch(name, "config.json", hub) else []
    except OSError:  # `merge_lora` reports that
        return []


def _preprocessor(candidates: Iterable[Any], config: PreTrainedConfig) -> Any:
    """The first of them. A fine-tune on text saves only a tokenizer, though a model with towers needs its processor."""
    found = filter(None, candidates)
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
        labels = dict(enumerate(record.labels))
        return options | {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
    heads = [shape[0] for key, shape in shapes.items() if key.endswith((".score.weight", ".classifier.weight"))]
    return options | ({"num_labels": heads[0]} if heads and heads[0] != config.num_labels else {})


def _grow_vocabulary(model: PreTrainedModel, shapes: dict[str, Any]) -> None:
    """An adapter that was trained with added tokens holds the whole table."""
    table = model.get_input_embeddings() if model.main_input_name == "input_ids" else None
    prefix = next((f"base_model.model.{name}" for name, module in model.named_modules() if module is table), None)
    keys = (f"{prefix}{inside}.weight" for inside in ("", ".base_layer", ".token_adapter.base_layer"))
    rows = next((shapes[key][0] for key in keys if key in shapes), None)
    if table is not None and rows and rows != table.weight.shape[0]:
        model.resize_token_embeddings(rows, mean_resizing=False)


def _add_adapter(model: PreTrainedModel, adapter: str, where: dict[str, Any]) -> PeftModel:
    """PEFT only warns if it cannot place the adapter's tensors, and the merge would then change nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected) adapter keys")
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
