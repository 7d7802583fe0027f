"""Text, JSON Lines and CSV files, as people really save them."""

import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from dynquant_hf.calibrate.tables import TEXT_COLUMNS, read_table

SUFFIXES = (".txt", ".raw", ".md", ".jsonl", ".json", ".csv", ".tsv")
#: A table's columns that are known to hold the samples, best first.
COLUMNS = (("input_ids",), ("messages",), *TEXT_COLUMNS)

_ENCODINGS = ["utf_8", "utf_16", "latin_1"]
# Windows-1252 as browsers read it: Latin-1 with these characters. Python's codec refuses five of the bytes.
_WINDOWS_1252 = {byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(0x80, 0xA0)}
_LEADING_BLANKS = re.compile(r"\A\s*\n")
_JSON_START = re.compile("[^ \t\n\ufeff]")


class FileSamples(list[Any]):
    def __init__(self, samples: Iterable[Any], places: Iterable[tuple[Path, str, int]]) -> None:
        """A place is a file, "line" or "record", and a number from 1."""
        super().__init__(samples)
        self.places = list(places)

    @classmethod
    def joined(cls, files: Iterable["FileSamples"]) -> "FileSamples":
        joined = cls([], [])
        for samples in files:
            joined += samples
            joined.places += samples.places
        return joined

    def place(self, index: int) -> str:
        return "{}, {} {}".format(*self.places[index])


def read_samples(path: Path) -> FileSamples:
    """A text file without the blanks at its ends, or the records of a structured one."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is of no known kind; use a file ending in {', '.join(SUFFIXES)}.")
    text = _decode(path)
    if suffix in (".jsonl", ".json"):
        return _read_json(path, text)
    records = read_table(path, text) if suffix in (".csv", ".tsv") else {1: _LEADING_BLANKS.sub("", text.rstrip())}
    return FileSamples(records.values(), ((path, "line", line) for line in records))


def _decode(path: Path) -> str:
    # No sample of the text is judged, so the first encoding that fits wins; odd but valid UTF-8 would otherwise lose.
    match = from_bytes(path.read_bytes(), steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False)[0]
    text = str(match)
    if "\0" in text:
        raise ValueError(f"{path} is binary, or UTF-16 without a byte-order mark; save it as UTF-8 text.")
    if not match.encoding.startswith("utf"):
        warnings.warn(f"{path} is read as Windows-1252. If that is wrong, save it as UTF-8.", stacklevel=1)
        text = text.translate(_WINDOWS_1252)
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _read_json(path: Path, text: str) -> FileSamples:
    """A run of JSON values, however they are spread over lines; or one array of them, or one of texts under "text"."""
    decoder, values, lines = json.JSONDecoder(), [], []
    line, counted, position = 1, 0, 0
    while start := _JSON_START.search(text, position):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, position = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        values.append(value)
        lines.append(line)
    only = values[0] if len(values) == 1 else None
    only = only.get("text") if isinstance(only, dict) else only
    if isinstance(only, list):
        return FileSamples(only, ((path, "record", index + 1) for index in range(len(only))))
    return FileSamples(values, ((path, "line", line) for line in lines))
