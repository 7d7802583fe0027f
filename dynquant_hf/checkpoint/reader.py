"""Reads single tensors from a checkpoint by the names, and in the forms, that the model gives them."""

import re
import sys
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import _is_on_hf_mount, load_state_dict
from transformers.pytorch_utils import Conv1D

from dynquant_hf.checkpoint.origin import Origin, origin_of
from dynquant_hf.checkpoint.rounded import Rounded, as_floats, first_rounded, rounding_beside
from dynquant_hf.checkpoint.transfer import moved
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.solve.balance import Profile, profile_weight


def open_tensors(files: list[str], disable_mmap: bool | None = None) -> dict[str, Any]:
    """Every stored tensor by its stored name, unread: index one with `[...]` to get it.

    Files are mapped only where transformers would map them. Otherwise each tensor is read when it is asked for.
    """
    tensors: dict[str, Any] = {}
    for file in map(str, files):
        if file.endswith(".safetensors"):
            mapped = not (disable_mmap or sys.platform == "win32" or _is_on_hf_mount(file))
            try:
                reader = safe_open(file, framework="pt", backend="mmap" if mapped else "pread")
            except SafetensorError as error:
                raise ValueError(f"{file} is damaged ({error}); download or save it again.") from None
            tensors |= {key: reader.get_slice(key) for key in reader.keys()}  # noqa: SIM118
        elif file.endswith((".bin", ".pt", ".pth")):
            tensors |= _unpickle(file, disable_mmap)
    return tensors


def open_floats(files: list[str], origin: Origin) -> dict[str, Any]:
    """Like `open_tensors`, but weights in a format such as FP8 are decoded as they are read."""
    stored = open_tensors(files, origin.disable_mmap)
    # The settings that a load was given may differ from those in config.json.
    settings = origin.rounding if origin.rounding and first_rounded(stored) else rounding_beside(files, stored)
    return stored if settings is None else as_floats(stored, settings)


def _unpickle(file: str, disable_mmap: bool | None) -> dict[str, Any]:
    try:
        tensors = load_state_dict(file, disable_mmap=disable_mmap)
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except Exception as error:  # a broken pickle can raise anything
        raise ValueError(
            f"{file} is damaged, or holds more than tensors ({error!r:.160}); download or save it again."
        ) from error
    if not isinstance(tensors, dict):
        raise ValueError(f"{file} must hold a state_dict, not a {type(tensors).__name__}.")
    return tensors


@dataclass
class _Entry:
    converter: WeightConverter | None
    sources: list[tuple[str, str]] = field(default_factory=list)  # (stored name, the converter's pattern)


class Checkpoint:
    """Applies transformers' own renamings and converters, one tensor at a time. `model` may be on the meta device."""

    def __init__(self, model: PreTrainedModel, files: Any, conversions: list[Any], keys: Any = None) -> None:
        """`keys` stands in for the model's `state_dict()` where the names wanted differ from its present ones.

        `files` is a list of paths, or a dictionary like that of `open_floats`.
        """
        self.model = model
        self.stored = dict(files) if isinstance(files, dict) else open_floats(files, origin_of(model))
        self._entries: dict[str, _Entry] = {}
        self._first_output: dict[str, str] = {}
        conversions = deepcopy(conversions)  # matching marks them as used
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        expected, prefix = model.state_dict() if keys is None else keys, model.base_model_prefix
        conv1d = {_kind(f"{name}.weight") for name, each in model.named_modules() if _is_conv1d(each)}
        for stored in sorted(self.stored, key=dot_natural_key):
            key, pattern = rename_source_key(stored, renamings, converters, prefix, expected)
            if key not in expected and stored in expected:
                key, pattern = stored, None
            if key in expected:
                if isinstance(self.stored[stored], Rounded) and _kind(key) in conv1d:
                    self.stored[stored] = self.stored[stored].as_conv1d()
                converter = by_pattern.get(pattern)
                self._entries.setdefault(key, _Entry(converter)).sources.append((stored, pattern))
                # A converter that splits a tensor is filed under the first of its outputs.
                targets = converter.target_patterns if converter else []
                self._first_output |= {key.replace(targets[0], other): key for other in targets[1:]} | {key: key}

    def __contains__(self, key: object) -> bool:
        return key in self._first_output

    def sources(self, key: str) -> list[str]:
        """The stored names that `key` is made from."""
        return [stored for stored, _ in self._entries[self._first_output[key]].sources]

    def loaded(self) -> set[str]:
        """The stored names that the model has a use for."""
        return {stored for entry in self._entries.values() for stored, _ in entry.sources}

    def first_outputs(self) -> list[str]:
        """One key for each set of tensors that are read together."""
        return list(self._entries)

    def read(self, key: str) -> Tensor:
        """The tensor on the CPU, in its stored dtype. It may be mapped from the file: do not write to it."""
        return self.read_all(key)[key]

    def read_all(self, key: str) -> dict[str, Tensor]:
        """`key`, and any others that are split from the same stored tensor."""
        first = self._first_output[key]
        entry = self._entries[first]
        if entry.converter is None:
            return {key: self.stored[entry.sources[0][0]][...]}
        converter = deepcopy(entry.converter)
        for stored, pattern in entry.sources:
            converter.add_tensor(first, stored, pattern, lambda stored=stored: self.stored[stored][...])
        with torch.no_grad():
            values = converter.convert(first, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in values.items()}


def _is_conv1d(module: torch.nn.Module) -> bool:
    return issubclass(getattr(module, "float_class", type(module)), Conv1D)


def _kind(key: str) -> str:
    """The name that a weight shares with its like in other blocks, with or without an adapter."""
    return re.sub(r"\.\d+\.", ".*.", key.replace(".base_layer.", "."))


@dataclass
class FloatWeights:
    checkpoint: Checkpoint
    #: Where the work on them is done.
    device: torch.device
    profiles: dict[str, Profile] = field(default_factory=dict)

    def read(self, target: Target) -> Tensor:
        """`[E, N, K]` on the CPU. It may be mapped from the file: do not write to it."""
        with naming(target.key):
            return target.arrange(self.checkpoint.read(target.key))

    def profile(self, target: Target, weight: Tensor) -> Profile:
        """Of the `weight` that was read for `target`. It is computed once."""
        if target.name not in self.profiles:
            with naming(target.key):
                self.profiles[target.name] = profile_weight(moved(weight, self.device))
        return self.profiles[target.name]
