"""Text, JSON Lines and CSV files, as people really save them."""

import csv
import io
import json
import re
import textwrap
import warnings
from itertools import islice
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

SUFFIXES = (".txt", ".raw", ".md", ".jsonl", ".json", ".csv", ".tsv")
#: A table's columns that are known to hold the samples, best first.
COLUMNS = (("input_ids",), ("messages",), ("text",), ("prompt", "completion"))

_PASSAGE_CHARACTERS = 2000
# Latin-1 takes the five bytes that Windows-1252 leaves undefined.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_JSON_START = re.compile("[^ \t\n\ufeff]")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 20


def read_samples(path: Path) -> list[Any]:
    """Passages of a text file, or the records of a structured one."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is of no known kind; use a file ending in {', '.join(SUFFIXES)}.")
    text = _decode(path)
    if suffix in (".csv", ".tsv"):
        return _read_table(path, text)
    return _read_json(path, text) if suffix in (".jsonl", ".json") else passages(text)


def passages(text: str) -> list[str]:
    """Consecutive lines, joined into pieces of about one context each, so that all of a long text can be sampled."""
    pieces = [""]
    for line in filter(None, map(str.rstrip, text.split("\n"))):
        for part in textwrap.wrap(line, _PASSAGE_CHARACTERS) if len(line) > _PASSAGE_CHARACTERS else [line]:
            if len(pieces[-1]) + len(part) > _PASSAGE_CHARACTERS:
                pieces.append("")
            pieces[-1] += f"\n{part}" if pieces[-1] else part
    return [piece for piece in pieces if piece]


def _decode(path: Path) -> str:
    # No sample of the text is judged, so the first encoding that fits wins; odd but valid UTF-8 would otherwise lose.
    match = from_bytes(path.read_bytes(), steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False)[0]
    if not match.encoding.startswith("utf"):
        warnings.warn(f"{path} is read as {match.encoding}. If that is wrong, save it as UTF-8.", stacklevel=1)
    text = str(match)
    if "\0" in text:
        raise ValueError(f"{path} is binary, or UTF-16 without a byte-order mark; save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _read_json(path: Path, text: str) -> list[Any]:
    """A run of JSON values, however they are spread over lines; or one array of them, or one of texts under "text"."""
    decoder, values, position = json.JSONDecoder(), [], 0
    while start := _JSON_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        values.append(value)
    only = values[0] if len(values) == 1 else None
    only = only.get("text") if isinstance(only, dict) else only
    return only if isinstance(only, list) else values


def _read_table(path: Path, text: str) -> list[Any]:
    """The header is the first row that names a known column, under whichever separator shows one."""
    headers = []
    for separator in _SEPARATORS:
        rows = _rows(text, separator, _HEADER_WITHIN_ROWS)
        for index, (_, row) in enumerate(rows):
            names = [cell.lower() for cell in row]
            if any(set(columns) <= set(names) for columns in COLUMNS[2:]):
                headers.append((-len(names), index, separator, names))
                break
    if not headers:
        if not text.strip():
            return []
        raise ValueError(
            f"{path} has no column called 'text' (nor 'prompt' and 'completion'); it begins "
            f"{text.strip().splitlines()[0][:80]!r}. Give the column with the samples that header."
        )
    _, index, separator, names = min(headers, key=lambda header: header[:2])
    if len(names) == 1:  # with one column, commas are just text
        separator = "\x1f"
    if repeated := [name for columns in COLUMNS for name in columns if names.count(name) > 1]:
        raise ValueError(f"{path} has more than one column called {repeated[0]!r}; rename all but one.")
    try:
        rows = _rows(text, separator, strict=True)[index + 1 :]
    except csv.Error as error:
        raise ValueError(f"{path} is not valid CSV ({error}); check its quotation marks.") from None
    records = []
    for line, row in rows:
        if any(row[len(names) :]):
            raise ValueError(
                f"{path}, line {line}: {len(row)} fields under a header of {len(names)}. "
                f"Put quotation marks around text that contains {separator!r}."
            )
        if [cell.lower() for cell in row] != names:  # exports that were joined repeat the header
            records.append(dict(zip(names, row + [""] * len(names), strict=False)))
    return [{name: record[name] for columns in COLUMNS[2:] for name in columns if name in record} for record in records]


def _rows(text: str, separator: str, limit: int | None = None, strict: bool = False) -> list[tuple[int, list[str]]]:
    """Rows that are not blank, each with its line number."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    field_limit = csv.field_size_limit(max(len(text), 1))  # a cell may hold a whole document
    try:
        return list(islice(((line, cells) for line, cells in stripped if any(cells)), limit))
    finally:
        csv.field_size_limit(field_limit)
