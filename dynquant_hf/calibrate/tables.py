"""The texts of a CSV or TSV file: where its header is, and whether spaces and quotation marks belong to the text."""

import csv
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

TEXT_COLUMNS = (("text",), ("prompt", "completion"))

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
_SURVEYED_ROWS = 200
_LONGEST_NAME = 3  # words


@dataclass(frozen=True)
class _Row:
    #: The lines `start` to `stop` hold it, counted from 0 as in a slice.
    start: int
    stop: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip().lower() for cell in self.cells]


class _QuoteError(ValueError):
    pass


def read_table(path: Path, text: str) -> dict[int, dict[str, str]]:
    """The known columns of each row, by its line."""
    lines = [f"{line}\n" for line in text.split("\n")]
    field_limit = csv.field_size_limit(max(len(text) + 1, 2))  # a cell may hold a whole document
    try:
        return _read(path, text, lines) if text.strip() else {}
    finally:
        csv.field_size_limit(field_limit)


def _read(path: Path, text: str, lines: list[str]) -> dict[int, dict[str, str]]:
    header, separator = _find_header(path, lines)
    names = header.names
    used = [name for columns in TEXT_COLUMNS for name in columns if name in names]
    if repeated := [name for name in (*used, "messages", "input_ids") if names.count(name) > 1]:
        raise ValueError(f"{path} has more than one column called {repeated[0]!r}; rename all but one.")
    if len(names) == 1:  # with one column, commas are just text
        separator = "\x1f"
    # Spaces round a cell are text, as in the completion " Paris", unless the file is typed with spaces round its cells.
    between = re.escape(separator)
    spaced = f"{separator} " in lines[header.start] or re.search(f'(?m)(^|{between}) +"[^"\n{between}]', text)
    padded = any(cell.endswith(" ") for cell in header.cells)
    records = {}
    for row in _body(path, lines, header, separator, bool(spaced) or lines[header.start].startswith(" ")):
        if any(cell.strip() for cell in row.cells[len(names) :]):
            raise ValueError(
                f"{path}, line {row.stop}: {len(row.cells)} fields under a header of {len(names)}. "
                f"Put quotation marks around text that contains {separator!r}."
            )
        if len(row.cells) != len(names) or row.names != names:  # exports that were joined repeat the header
            record = dict(zip(names, row.cells + [""] * len(names), strict=False))
            records[row.start + 1] = {name: record[name].rstrip(" " * padded) for name in used}
    return records


def _find_header(path: Path, lines: list[str]) -> tuple[_Row, str]:
    """The first row that names a known column, under whichever separator gives it most cells."""
    found = []
    for separator in _SEPARATORS:
        rows = list(islice(_rows(lines, 0, delimiter=separator, skipinitialspace=True), _SURVEYED_ROWS))
        for index, row in enumerate(rows[:_HEADER_WITHIN_ROWS]):
            if any(set(columns) <= set(row.names) for columns in TEXT_COLUMNS):
                found.append((separator, rows[:index], row, rows[index + 1 :]))
                break
    begins = next(filter(None, map(str.strip, lines)))[:80]
    lacking = f"{path} has no column called 'text' (nor 'prompt' and 'completion'); it begins {begins!r}."
    if not found:
        raise ValueError(f"{lacking} Give the column with the samples that header.")
    separator, above, header, below = min(found, key=lambda each: (-len(each[2].cells), len(each[1])))
    if "text" in header.names and _is_data(header, above, below):
        raise ValueError(
            f"{lacking} The word in line {header.start + 1} seems to be a value, since another column holds longer "
            "texts. Give the column with the samples that header, in the first line."
        )
    return header, separator


def _is_data(row: _Row, above: list[_Row], below: list[_Row]) -> bool:
    """Whether a row with the cell "text" is a record, in a column of labels, and no header."""
    names, column = row.names, row.names.index("text")
    others = [each.names for each in below if each.names != names]
    sizes = [sum(len(cells[index]) for cells in others if index < len(cells)) for index in range(len(names))]
    if others and sizes[column] == max(sizes):
        return False
    values = [cells[column] for cells in others if column < len(cells)]
    has_sentences = any(len(value.split()) > _LONGEST_NAME for value in values)
    follows_a_header = any(sum(map(bool, each.names)) >= sum(map(bool, names)) > 1 for each in above)
    looks_like_data = "text" in values or any(name.isdigit() or len(name.split()) > _LONGEST_NAME for name in names)
    return not has_sentences and (follows_a_header or looks_like_data)


def _body(path: Path, lines: list[str], header: _Row, separator: str, spaced: bool) -> list[_Row]:
    """Many TSV files quote nothing, so that a text which opens with a quotation mark seems to swallow rows."""
    dialect = {"delimiter": separator, "skipinitialspace": spaced}
    width, is_tsv = len(header.cells), separator == "\t"

    def are_rows(some: list[str]) -> bool:
        return width > 1 and all(line.count(separator) == width - 1 for line in some if line.strip())

    unquoted = _rows(lines, header.stop, quoting=csv.QUOTE_NONE, **dialect)
    try:
        rows = list(_rows(lines, header.stop, strict=True, **dialect))
    except _QuoteError as error:
        if is_tsv and are_rows(lines[header.stop :]):
            return list(unquoted)
        raise ValueError(f"{path}, {error}; check its quotation marks.") from None
    for row in rows:
        own = [line for line in lines[row.start : row.stop] if line.strip()]
        # Two lines with a comma each are common in a text, and so is code that is indented with tabs.
        if len(own) > (1 if is_tsv else 2) and are_rows(own) and not any(line[0] == separator for line in own[1:]):
            regular = are_rows(lines[header.stop :])
            if regular or is_tsv:
                warnings.warn(
                    f"{path}, lines {row.start + 1} to {row.stop}: quotation marks enclose what look like whole rows. "
                    f"They are read as {'separate rows' if regular else 'one text'}. If that is wrong, save the data "
                    "as JSON Lines.",
                    stacklevel=1,
                )
                return list(unquoted) if regular else rows
    return rows


def _rows(lines: list[str], start: int, **dialect: Any) -> Iterator[_Row]:
    """Those that are not blank, from line `start` on."""
    reader, first = csv.reader(islice(lines, start, None), **dialect), start
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _Row(start, first + reader.line_num, cells)
            start = first + reader.line_num
    except csv.Error as error:
        raise _QuoteError(f"line {start + 1}: not valid CSV ({error})") from None
