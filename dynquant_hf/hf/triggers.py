"""Conversions with which a load reads stored tensors itself, when transformers asks for the parameters they make.

Stored tensors are renamed to numbered triggers, and a converter turns each trigger into parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming

# Names that no renaming or converter of a model will match.
IGNORED = "dynquant_hf_ignored"
_TRIGGER = "dynquant_hf_trigger_"


def trigger(index: int) -> str:
    return f"{_TRIGGER}{index}"


@dataclass(frozen=True)
class Call:
    """transformers' request for the parameters of one trigger."""

    first_tensor: str
    #: For each stored name of the trigger, what reads it onto the device of `first_tensor`.
    readers: dict[str, Any]
    #: The parameters that have not been loaded yet.
    missing_keys: set[str]


class Relabel(WeightRenaming):
    """Renames by a table, where a pattern for each of many thousand experts would be slow."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(IGNORED, IGNORED)
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.names[source_key], IGNORED) if source_key in self.names else (source_key, None)


class Convert(WeightConverter):
    """Turns trigger i into the tensors that begin with `first_tensors[i]`."""

    def __init__(self, first_tensors: list[str], make: Callable[[Call], dict[str, Tensor]], force_cpu: bool) -> None:
        """With `force_cpu`, transformers moves each result to its device. Otherwise `make` must put it there."""
        # It demands an operation, which is never run.
        super().__init__(_TRIGGER, "codes", [Transpose()], force_cpu=force_cpu)
        self.first_tensors, self.make = first_tensors, make
        self.readers: dict[str, dict[str, Any]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Convert":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        _, found, index = source_key.partition(_TRIGGER)
        return (self.first_tensors[int(index)], _TRIGGER) if found else (source_key, None)

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        if callable(future):  # otherwise a thread is reading it ahead, and keeping it would hold its memory
            self.readers.setdefault(target_key, {})[source_key] = future

    def convert(self, layer_name: str, **kwargs: Any) -> dict[str, Tensor]:
        """The base class would catch an error, and report only that conversion failed."""
        return self.make(Call(layer_name, self.readers.pop(layer_name, {}), kwargs["loading_info"].missing_keys))
