"""The user's data, in any of its forms, to sequences of token ids."""

import os
import random
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from dynquant_hf.calibrate.files import COLUMNS, SUFFIXES, read_samples

_FORMS = "texts, chat messages, token ids, a Dataset, or the path of a .txt, .jsonl or .csv file"
# How far into a stream of unknown length samples are drawn from.
_STREAM_SAMPLES = 10_000
_PATH_CHARACTERS = 260


def token_sequences(
    data: Any, model: PreTrainedModel, tokens: int, length: int = 256, tokenizer: Any = None
) -> list[Tensor]:
    """About `tokens` tokens drawn from all over `data`, as unpadded int64 sequences of at most `length`.

    The draw is seeded. The model's own tokenizer is loaded only if there is text and none is given.
    """
    samples, encoder = _samples(data), _Encoder(model, tokenizer)
    length = min(length, getattr(model.config.get_text_config(), "max_position_embeddings", None) or length)
    sequences: list[Tensor] = []
    draw, count = random.Random(0), 0
    for index in draw.sample(range(len(samples)), len(samples)):
        try:
            ids = encoder.encode(samples[index])
        except ValueError as error:
            raise ValueError(f"Sample {index} of {_label(data)}: {error}") from None
        windows = [window for window in ids.split(length) if len(window) > 1]
        # A long sample gives only its share, so that the others get their turn.
        wanted = min(len(windows), -(-(tokens - count) // (length * max(1, len(samples) - len(sequences)))))
        for position in sorted(draw.sample(range(len(windows)), wanted)):
            sequences.append(windows[position])
            count += len(windows[position])
        if count >= tokens:
            break
    if not sequences:
        spent = " An iterator can be read only once; pass a list." if isinstance(data, Iterator) else ""
        raise ValueError(f"{_label(data)} is empty: it has no sample of two tokens or more.{spent}")
    return sequences


def _label(data: Any) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def _samples(data: Any) -> Any:
    """Something with a length, whose items are single samples."""
    if isinstance(data, str | os.PathLike):
        if not os.path.isfile(path := os.path.expanduser(data)):
            raise ValueError(
                f"{os.fspath(data)[:200]!r} is not a file. Use 'auto', None, or {_FORMS}; texts go in a list."
            )
        return _column(read_samples(Path(path)))
    if isinstance(data, Mapping):
        if _known_columns(data) is None:
            raise ValueError(f"The data is a mapping of {list(data)}; pass just one of those splits or columns.")
        columns = {name: _column(values) for name, values in data.items()}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if isinstance(data, list | tuple) and all(map(names_file, data)):
        return [sample for path in data for sample in _samples(path)]
    return _column(data)


def _column(data: Any) -> Any:
    if hasattr(data, "iloc"):  # pandas indexes by label
        data = data.to_dict("records") if data.ndim == 2 else data.tolist()
    if not isinstance(data, Iterable) or isinstance(data, bytes | set | frozenset):
        raise TypeError(f"{type(data).__name__} is not a form of data that can be read; use {_FORMS}.")
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        data = list(islice(data, _STREAM_SAMPLES))
    if not len(data):
        return data
    if _is_batch(data[0]):
        return [sample for index in range(min(len(data), _STREAM_SAMPLES)) for sample in _samples(_ids_of(data[index]))]
    return [data] if _is_number(data[0]) or _is_message(data[0]) else data


def names_file(value: Any) -> bool:
    """Whether this is meant as a path, be it a mistyped one."""
    if not isinstance(value, str) or len(value) > _PATH_CHARACTERS or "\n" in value:
        return isinstance(value, os.PathLike)
    return value.lower().endswith(SUFFIXES) or (value.isascii() and " " not in value and "/" in value)


def _ids_of(batch: Any) -> Any:
    wanted = ("input_ids", "attention_mask")
    return {name: batch[name] for name in wanted if name in batch} if isinstance(batch, Mapping) else batch


def _is_batch(value: Any) -> bool:
    return getattr(value.get("input_ids") if isinstance(value, Mapping) else value, "ndim", None) == 2


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and {"role", "content"} <= value.keys()


def _known_columns(record: Mapping[str, Any]) -> list[str] | None:
    names = {str(name).strip().lower(): name for name in record}
    return next(([names[name] for name in columns] for columns in COLUMNS if set(columns) <= names.keys()), None)


class _Encoder:
    def __init__(self, model: PreTrainedModel, tokenizer: Any) -> None:
        if model.main_input_name != "input_ids":
            raise ValueError(f"{type(model).__name__} reads {model.main_input_name}, not text. Pass calibration=None.")
        self.model, self.given = model, tokenizer
        self.vocabulary = model.config.get_text_config().vocab_size

    @cached_property
    def tokenizer(self) -> Any:
        if self.given is not None:
            return self.given
        name, remedy = self.model.name_or_path, "pass token ids, or save its tokenizer there"
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, revision=getattr(self.model.config, "_commit_hash", None))
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise ValueError(f"text needs a tokenizer, and none loads from {name!r} ({error}); {remedy}.") from None
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes a blank one from no files
            raise ValueError(f"text needs a tokenizer, and {name!r} has none; {remedy}.")
        return tokenizer

    def encode(self, sample: Any) -> Tensor:
        ids = self._ids(sample)
        if not all(isinstance(token, Integral) and not isinstance(token, bool) for token in ids):
            raise ValueError(f"expected a text, chat messages or integer token ids, not {sample!r:.80}.")
        if outside := [token for token in ids if not 0 <= token < self.vocabulary]:
            raise ValueError(f"token id {outside[0]} is outside the model's vocabulary of {self.vocabulary}.")
        return torch.tensor(ids, dtype=torch.int64, device="cpu")

    def _ids(self, sample: Any) -> list[Any]:
        if sample is None:
            return []
        if isinstance(sample, str):
            return self.tokenizer(sample, verbose=False)["input_ids"] if sample.strip() else []
        if isinstance(sample, Mapping):
            return self._record_ids(sample)
        items = sample.tolist() if hasattr(sample, "tolist") else sample
        if not isinstance(items, Iterable):
            return [sample]
        items = list(items)
        if items and all(map(_is_message, items)):
            if not self.tokenizer.chat_template:
                raise ValueError("it holds chat messages, but the tokenizer has no chat template; pass plain texts.")
            return self.tokenizer.apply_chat_template(items, return_dict=True)["input_ids"]
        return items

    def _record_ids(self, record: Mapping[str, Any]) -> list[Any]:
        filled = {name: value for name, value in record.items() if isinstance(value, str | list)}
        chats = [name for name, value in filled.items() if value and _is_message(value[0])]
        columns = _known_columns(record) or chats or list(filled)
        if _known_columns(record) is None and len(columns) != 1:
            raise ValueError(
                f"it is not clear which of the columns {list(record)} to use. Call one of them 'text', 'messages' or "
                "'input_ids', or pass that column alone."
            )
        values = [record[name] for name in columns if record[name] is not None]
        if len(values) == 2:  # a prompt and its completion: two texts or two lists of messages
            if type(values[0]) is not type(values[1]):
                raise ValueError("its prompt and completion must both be texts or both be chat messages.")
            return self._ids(values[0] + values[1])
        ids, mask = self._ids(values[0] if values else None), record.get("attention_mask")
        return ids if mask is None else [token for token, real in zip(ids, mask, strict=True) if real]
