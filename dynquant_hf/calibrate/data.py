"""The user's data, in any of its forms, to sequences of token ids."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.draw import PIECE_SLOTS, draw
from dynquant_hf.calibrate.files import SUFFIXES, FileSamples, read_samples
from dynquant_hf.calibrate.records import Columns, is_message, is_missing, known_columns, render_chat
from dynquant_hf.checkpoint.folders import load_tokenizer
from dynquant_hf.checkpoint.origin import origin_of

_FORMS = "texts, chat messages, token ids, a Dataset, or the path of a .txt, .jsonl or .csv file"
# A stream may be endless. It is read up to this many samples, or to a tenth of them if they hold this many tokens.
_STREAM_SAMPLES, _STREAM_TOKENS = 100_000, 10_000_000
# How many samples are sized up for a draw: of those in memory, and of those that a dataset has to fetch.
_POOL, _FETCHED_POOL = 100_000, 1024
_SURVEYED = 64
_BYTES_PER_TOKEN = 4
_PATH_CHARACTERS = 260
_LONGEST_LINE = 200


def token_sequences(
    data: Any, model: PreTrainedModel, tokens: int, length: int = 256, tokenizer: Any = None
) -> list[Tensor]:
    """About `tokens` tokens drawn from all over `data`, as unpadded int64 sequences of at most `length`.

    The draw is seeded. The model's own tokenizer is loaded only if there is text and none is given.
    """
    samples, encoder = _samples(data), _Encoder(model, tokenizer)
    length = min(length, _context(model) or length)
    pool = _POOL if isinstance(samples, list | tuple) else _FETCHED_POOL
    sequences = draw(_Corpus(samples, _label(data), encoder, length), tokens, pool)
    if not sequences:
        spent = " An iterator can be read only once; pass a list." if isinstance(data, Iterator) else ""
        raise ValueError(f"{_label(data)} is empty: it has no sample of two tokens or more.{spent}")
    return sequences


def _context(model: PreTrainedModel) -> int | None:
    """RoBERTa and its kin count their positions from behind that of the padding token."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        return table.num_embeddings - padding - 1  # type: ignore[union-attr]
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def _label(data: Any) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"


def _samples(data: Any) -> Any:
    """Something with a length, whose items are single samples."""
    if isinstance(data, str | os.PathLike):
        return _file(data)
    if isinstance(data, Mapping):
        if not data or known_columns(data) is None:
            raise ValueError(f"The data is a mapping of {list(data)}; pass just one of those splits or columns.")
        columns = {name: _column(values) for name, values in data.items()}
        if len(set((lengths := {name: len(values) for name, values in columns.items()}).values())) > 1:
            raise ValueError(f"The columns of the data differ in length: {lengths}.")
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if isinstance(data, list | tuple) and all(map(names_file, data)):
        return FileSamples.joined(map(_file, data))
    return _column(data)


def _file(name: str | os.PathLike[str]) -> FileSamples:
    if not os.path.isfile(path := os.path.expanduser(name)):
        raise ValueError(
            f"{os.fspath(name)[:200]!r} is not a file. Use {_FORMS}; texts go in a list. As calibration, 'auto' and "
            "None also work."
        )
    samples = read_samples(Path(path))
    return FileSamples([list(samples)], samples.places[:1]) if samples and _is_item(samples[0]) else samples


def _column(data: Any) -> Any:
    if hasattr(data, "iloc"):  # pandas indexes by label
        data = data.to_dict("records") if data.ndim == 2 else data.tolist()
    if not isinstance(data, Iterable) or isinstance(data, bytes | set | frozenset):
        raise TypeError(f"{type(data).__name__} is not a form of data that can be read; use {_FORMS}.")
    items: Any = data if hasattr(data, "__len__") and hasattr(data, "__getitem__") else _read_stream(data)
    if len(items) and _is_batch(items[0]):
        step = math.ceil(len(items) / (_STREAM_SAMPLES // 10))
        items = [sample for index in range(0, len(items), step) for sample in _rows(items[index])]
    return [items] if len(items) and _is_item(items[0]) else items


def _read_stream(stream: Iterable[Any]) -> list[Any]:
    samples: list[Any] = []
    tokens = 0.0
    for count, item in enumerate(stream):
        if count >= (_STREAM_SAMPLES if tokens < _STREAM_TOKENS else _STREAM_SAMPLES // 10):
            warnings.warn(
                f"The data is a stream, and only its first {count:,} items are drawn from. If it is sorted, shuffle "
                "it, or pass a list or a Dataset.",
                stacklevel=1,
            )
            break
        rows = _rows(item) if _is_batch(item) else [item]
        samples += rows
        tokens += _size(rows)
    return samples


def names_file(value: Any) -> bool:
    """Whether this is meant as a path, be it a mistyped one."""
    if not isinstance(value, str) or len(value) > _PATH_CHARACTERS or "\n" in value:
        return isinstance(value, os.PathLike)
    return value.lower().endswith(SUFFIXES) or (value.isascii() and " " not in value and "/" in value)


def _rows(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return _samples({name: batch[name] for name in ("input_ids", "attention_mask") if name in batch})
    return list(batch)


def _is_batch(value: Any) -> bool:
    return getattr(value.get("input_ids") if isinstance(value, Mapping) else value, "ndim", None) == 2


def _is_number(value: Any) -> bool:
    return (isinstance(value, int | float) and not is_missing(value)) or getattr(value, "ndim", None) == 0


def _is_item(value: Any) -> bool:
    """Whether a list of these is one sample."""
    return _is_number(value) or is_message(value)


def _size(value: Any) -> float:
    """An estimate, in tokens."""
    if isinstance(value, str):
        return (len(value) if value.isascii() else len(value.encode(errors="replace"))) / _BYTES_PER_TOKEN
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple):
        return len(value) if value and _is_number(value[0]) else sum(map(_size, value))
    return len(value) if getattr(value, "ndim", 0) else 0


def _cut(text: str, position: int) -> int:
    """The start of a line or else of a word, if one is just before `position`."""
    if position == len(text):
        return position
    start = max(0, position - _LONGEST_LINE)
    line, word = text.rfind("\n", start, position), text.rfind(" ", start, position)
    return line + 1 if line >= 0 else word if word >= 0 else position


class _Corpus:
    def __init__(self, samples: Any, label: str, encoder: "_Encoder", length: int) -> None:
        self.samples, self.label, self.encoder, self.length = samples, label, encoder, length
        surveyed = range(0, len(samples), max(1, len(samples) // _SURVEYED) | 1)
        self.columns = Columns((samples[index] for index in surveyed), label)
        self.contents: dict[int, tuple[Any, bool]] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def slots(self, index: int) -> int:
        sample = self.samples[index]
        if isinstance(sample, Mapping):
            with suppress(ValueError):  # it is reported if the sample is drawn
                sample = self.columns.values(sample)
        return max(1, math.ceil(_size(sample) / self.length))

    def windows(self, index: int, piece: int, pieces: int) -> list[Tensor]:
        with self._naming(index):
            if index not in self.contents:
                self.contents[index] = self._content(self.samples[index])
            content, is_chat = self.contents[index]
            if isinstance(content, str):
                start, stop = (_cut(content, len(content) * each // pieces) for each in (piece, piece + 1))
                lead, ids = self.encoder.encode(content[start:stop], is_chat)
            else:
                step = PIECE_SLOTS * self.length
                lead, ids = [], list(content[piece * step : (piece + 1) * step if piece + 1 < pieces else None])
            step = max(1, self.length - len(lead))
            windows = [self.encoder.tensor(lead + ids[start : start + step]) for start in range(0, len(ids), step)]
        return [window for window in windows if len(window) > 1]

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            in_file = isinstance(self.samples, FileSamples)
            place = self.samples.place(index) if in_file else f"Sample {index} of {self.label}"
            raise ValueError(f"{place}: {error}") from None

    def _content(self, sample: Any) -> tuple[Any, bool]:
        """A text or a list of ids, and whether it is a rendered chat."""
        if is_missing(sample):
            return [], False
        if isinstance(sample, str):
            return sample, False
        if isinstance(sample, Mapping):
            return self._record_content(sample)
        items = sample.tolist() if hasattr(sample, "tolist") else sample
        items = list(items) if isinstance(items, Iterable) else [sample]
        if items and all(map(is_message, items)):
            return render_chat(items, self.encoder.tokenizer), True
        return items, False

    def _record_content(self, record: Mapping[str, Any]) -> tuple[Any, bool]:
        values = [each.tolist() if hasattr(each, "tolist") else each for each in self.columns.values(record)]
        values = [str(each) if type(each) in (int, float) else each for each in values]  # pandas writes "42" as 42
        if len(values) == 2:
            if type(values[0]) is not type(values[1]) or not isinstance(values[0], str | list | tuple):
                raise ValueError("its prompt and completion must both be texts or both be chat messages.")
            return self._content(values[0] + values[1])
        (content, is_chat), mask = self._content(values[0] if values else None), record.get("attention_mask")
        if isinstance(content, str) or not content or mask is None or is_missing(mask):
            return content, is_chat
        if not hasattr(mask, "__len__") or len(mask) != len(content):
            raise ValueError(f"its attention_mask must have one entry for each of its {len(content)} token ids.")
        return [token for token, real in zip(content, mask, strict=True) if real], False


class _Encoder:
    def __init__(self, model: PreTrainedModel, tokenizer: Any) -> None:
        if model.main_input_name != "input_ids":
            raise ValueError(f"{type(model).__name__} reads {model.main_input_name}, not text.")
        self.model, self.given = model, tokenizer
        self.vocabulary = model.config.get_text_config().vocab_size

    @cached_property
    def tokenizer(self) -> Any:
        if self.given is not None:
            return self.given
        name = self.model.name_or_path
        other = "save its tokenizer there" if os.path.isdir(name) else "load the model from a folder that has one"
        remedy = f"pass token ids, or {other}"
        try:
            tokenizer = load_tokenizer(origin_of(self.model))
        except (OSError, ValueError, TypeError, ImportError) as error:
            raise ValueError(f"text needs a tokenizer, and none loads from {name!r} ({error}); {remedy}.") from None
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers makes a blank one from no files
            raise ValueError(f"text needs a tokenizer, and {name!r} has none; {remedy}.")
        return tokenizer

    @cached_property
    def start(self) -> list[int]:
        return self.tokenizer("", verbose=False)["input_ids"][:1]

    def encode(self, text: str, is_chat: bool) -> tuple[list[int], list[int]]:
        """The start token, if the tokenizer adds one, and the rest. Some models fail on a window without it."""
        if not text.strip():
            return [], []
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # half of a cut emoji has no token
        ids = self.tokenizer(text, verbose=False, **{"add_special_tokens": False} if is_chat else {})["input_ids"]
        return (ids[:1], ids[1:]) if ids[:1] == self.start else ([], ids)

    def tensor(self, ids: list[Any]) -> Tensor:
        if not all(isinstance(token, Integral) and not isinstance(token, bool) for token in ids):
            raise ValueError(f"expected a text, chat messages or integer token ids, not {ids!r:.80}.")
        if outside := [token for token in ids if not 0 <= token < self.vocabulary]:
            raise ValueError(f"token id {outside[0]} is outside the model's vocabulary of {self.vocabulary}.")
        return torch.tensor(ids, dtype=torch.int64, device="cpu")
