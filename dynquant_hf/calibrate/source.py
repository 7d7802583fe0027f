"""The `calibration` argument as a typed value."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynquant_hf.calibrate.store import FILE_NAME


@dataclass(frozen=True)
class OwnText:
    """The model writes the text that it is measured on. Its other inputs are made up."""


@dataclass(frozen=True, eq=False)
class UserData:
    data: Any  # in a form that `token_sequences` takes


@dataclass(frozen=True, eq=False)
class Batches:
    """What `UserData` turns out to be, once it is read, if it holds the model's own inputs and not text."""

    batches: Iterable[Any]


@dataclass(frozen=True)
class Recorded:
    folder: Path  # with the statistics of a fine-tune


#: None stands for the weights alone.
Source = OwnText | UserData | Batches | Recorded | None


def parse_source(calibration: Any) -> Source:
    if calibration is None:
        return None
    if isinstance(calibration, str) and calibration == "auto":
        return OwnText()
    if isinstance(calibration, str | os.PathLike) and calibration:
        path = Path(os.path.expanduser(calibration))
        if path.name == FILE_NAME or os.path.isdir(path):
            return Recorded(path.parent if path.name == FILE_NAME else path)
    return UserData(calibration)
