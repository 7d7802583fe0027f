"""Which column of a record holds its sample, and the text of a conversation."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from dynquant_hf.calibrate.files import COLUMNS

_BOOKKEEPING = re.compile(r"(.*[_ -])?(id|uuid|idx|label|labels|tags|mask|category|url|path)", re.IGNORECASE)
_LONGEST_CODE = 64
_REMEDY = "Call the one with the samples 'text', 'messages' or 'input_ids', or pass that column alone."


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def known_columns(record: Mapping[str, Any]) -> list[str] | None:
    """The best that the record has a value in. In a table that mixes kinds of records, the others are empty."""
    names = {str(name).strip().lower(): name for name in record}
    present = [[names[name] for name in columns] for columns in COLUMNS if set(columns) <= names.keys()]
    return min(present, key=lambda columns: all(is_missing(record[name]) for name in columns), default=None)


class Columns:
    """A column of an unknown name is judged by what it holds in the `surveyed` samples."""

    def __init__(self, surveyed: Iterable[Any], label: str) -> None:
        self.label, self.doubted = label, False
        self.prose: Counter[str] = Counter()
        #: The columns that were seen beside a known one.
        self.secondary: set[str] = set()
        for record in surveyed:
            if isinstance(record, Mapping):
                self.prose.update({name: _prose(value) for name, value in record.items()})
                if known_columns(record):
                    self.secondary.update(record)

    def values(self, record: Mapping[str, Any]) -> list[Any]:
        """Nothing, the sample, or a prompt and its completion."""
        names = known_columns(record) or self._unknown(record)
        return [record[name] for name in names if not is_missing(record[name])]

    def _unknown(self, record: Mapping[str, Any]) -> list[str]:
        filled = {name: value for name, value in record.items() if isinstance(value, str | list)}
        chats = [name for name, value in filled.items() if value and is_message(value[0])]
        if not chats and self.secondary and record.keys() <= self.secondary:
            return []  # its text was left out
        names = chats or list(filled)
        if len(names) != 1:
            raise ValueError(f"it is not clear which of the columns {list(record)} to use. {_REMEDY}")
        if not chats:
            self._check(names[0], record)
        return names

    def _check(self, name: str, record: Mapping[str, Any]) -> None:
        if len(record) == 1:
            return
        wordiest = max(record, key=lambda other: (self.prose[other], other == name))
        if wordiest != name and (isinstance(record[name], str) or _BOOKKEEPING.fullmatch(str(name))):
            raise ValueError(f"it is not clear whether to use {name!r} or {wordiest!r}, with more text. {_REMEDY}")
        if _BOOKKEEPING.fullmatch(str(name)) and not (isinstance(record[name], list) and name.endswith("id")):
            raise ValueError(f"of the columns {list(record)} only {name!r} can be read, and it is no text. {_REMEDY}")
        if isinstance(record[name], str) and name in self.prose and not self.prose[name] and not self.doubted:
            self.doubted = True
            warnings.warn(
                f"The samples of {self.label} are taken from {name!r}, which holds single words such as "
                f"{record[name]!r:.40}. {_REMEDY}",
                stacklevel=1,
            )


def _prose(value: Any) -> int:
    """The length of the longest text in `value` that is more than a word, a code or an address."""
    if isinstance(value, str):
        is_code = value.isascii() and " " not in value and (len(value) <= _LONGEST_CODE or "/" in value)
        return 0 if is_code else len(value)
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return max(map(_prose, value))
    return max(map(_prose, value.values()), default=0) if isinstance(value, Mapping) else 0


def render_chat(messages: list[Mapping[str, Any]], tokenizer: Any) -> str:
    """A template takes contents as texts or as lists of parts, and may garble or drop the other form silently."""
    if not tokenizer.chat_template:
        raise ValueError("it holds chat messages, but the tokenizer has no chat template; pass plain texts.")
    given = [{key: value for key, value in message.items() if value is not None} for message in messages]
    contents = [message.get("content", "") for message in given]
    texts = [_joined(content) for content in contents]
    parts = [[{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents]
    rendered, errors = [], []
    for form in (texts, parts):
        chat = [message | {"content": content} for message, content in zip(given, form, strict=True)]
        try:
            rendered.append(tokenizer.apply_chat_template(chat, tokenize=False))
        except Exception as error:  # a template is a program, and may raise anything
            errors.append(error)
        else:
            if _found(texts, rendered[-1]) == len(texts):
                break
    if not rendered:
        raise ValueError(f"the tokenizer's chat template refuses it ({errors[0]}); correct it, or pass plain texts.")
    return max(rendered, key=lambda text: _found(texts, text) - text.count("{'type': 'text'") * len(texts))


def _joined(content: Any) -> Any:
    """Parts that are not text, such as images, are left out."""
    if not isinstance(content, list):
        return content
    return "".join(str(part.get("text") or "" if isinstance(part, Mapping) else part) for part in content)


def _found(texts: list[Any], rendered: str) -> int:
    return sum(not isinstance(text, str) or text.strip()[:40] in rendered for text in texts)
