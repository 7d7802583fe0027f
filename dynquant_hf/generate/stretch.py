"""What the two faster paths have in common."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dynquant_hf.generate.cache import Room

CACHE_NAMES = ("cache", "past_key_values")  # in transformers 5.27 and 5.17


@dataclass
class Call:
    """A decode step as transformers is about to make it."""

    #: All tokens so far, and the other arguments of `prepare_inputs_for_generation`.
    input_ids: Tensor
    state: dict[str, Any]
    #: What that gave for the model's forward pass.
    inputs: dict[str, Any]
    #: The most steps that can follow, this one included.
    remaining: int

    @property
    def cache_name(self) -> str | None:
        return next((name for name in CACHE_NAMES if self.inputs.get(name) is not None), None)


class Stretch:
    """Up to `steps` decode steps, over which no address changes. The cache is brought up to date by `commit`."""

    rooms: list[Room]
    steps: int
    #: Whether a step can be started before it is known to be wanted.
    runs_ahead: bool
    started = taken = 0

    def start(self, tokens: Tensor) -> None:
        """Begin the next step, for `tokens [rows, 1]`."""
        raise NotImplementedError

    def join(self) -> None:
        """Let the current stream wait for the step in progress."""
        raise NotImplementedError

    def logits(self) -> Tensor:
        """`[rows, 1, vocabulary]` after `join`. The next step may overwrite them."""
        raise NotImplementedError

    def commit(self) -> None:
        for room in self.rooms:
            room.commit(self.taken)

    def release(self) -> None:
        """Free what dropping the object would not free safely."""


def relative_errors(found: Tensor, wanted: Tensor) -> Tensor:
    """For each sequence. What is not finite counts as far off."""
    found, wanted = found.float().flatten(1), wanted.float().flatten(1)
    return ((found - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)).nan_to_num(1.0)
