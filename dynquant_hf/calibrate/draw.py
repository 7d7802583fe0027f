"""Draws windows of tokens evenly from all of the data, and tokenizes little more than it draws.

Samples are laid end to end and divided, by their estimated sizes, into slots of about one window. Every slot has the
same chance, so a sample counts in proportion to its length. Only the piece of a sample around a drawn slot is encoded.
"""

import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice, zip_longest
from typing import Protocol

from torch import Tensor

#: A piece of a long sample has up to this many slots.
PIECE_SLOTS = 4
_GOLDEN = (5**0.5 - 1) / 2


class Corpus(Protocol):
    def __len__(self) -> int: ...

    def slots(self, index: int) -> int:
        """About how many windows a sample fills."""

    def windows(self, index: int, piece: int, pieces: int) -> list[Tensor]:
        """Those of one of the consecutive `pieces` of a sample."""


def draw(corpus: Corpus, tokens: int, pool: int) -> list[Tensor]:
    """Windows that hold `tokens` tokens, or all that there are. `pool` samples are sized up at a time."""
    generator, drawn, total = random.Random(0), [], 0
    for indices in _pools(len(corpus), pool, generator):
        for window in _windows(corpus, indices, generator):
            drawn.append(window)
            total += len(window)
            if total >= tokens:
                return drawn
    return drawn


def _pools(samples: int, size: int, generator: random.Random) -> Iterator[list[int]]:
    """Each takes one new sample from every stretch of the data."""
    stride = max(1, math.ceil(samples / size))
    shifts = {start: generator.randrange(stride) for start in range(0, samples, stride)}
    for turn in range(stride):
        yield [index for start, shift in shifts.items() if (index := start + (shift + turn) % stride) < samples]


def _windows(corpus: Corpus, indices: Sequence[int], generator: random.Random) -> Iterator[Tensor]:
    slots = [corpus.slots(index) for index in indices]
    unread: dict[tuple[int, int], list[Tensor | None]] = {}
    for sample, slot in _spread(slots, generator):
        key = sample, slot // PIECE_SLOTS
        if key not in unread:
            found = corpus.windows(indices[sample], key[1], math.ceil(slots[sample] / PIECE_SLOTS))
            spare = min(PIECE_SLOTS, slots[sample] - key[1] * PIECE_SLOTS) - len(found)
            unread[key] = [*found, *[None] * spare]
            generator.shuffle(unread[key])
        if (window := unread[key].pop()) is not None:
            yield window
    # These pieces had more windows than was estimated.
    yield from (window for turn in zip_longest(*unread.values()) for window in turn if window is not None)


def _spread(slots: list[int], generator: random.Random) -> Iterator[tuple[int, int]]:
    """Every (sample, slot), in an order of which any beginning is spread over the whole."""
    *starts, total = accumulate(slots, initial=0)
    if not total:
        return
    step = next(step for step in count(round(total * _GOLDEN)) if math.gcd(step, total) == 1)
    taken: Counter[int] = Counter()
    given, deferred = 0, []
    for position in islice(count(generator.randrange(total), step), total):
        sample = bisect_right(starts, position % total) - 1
        slot = position % total - starts[sample]
        if taken[sample] * total >= slots[sample] * (given + 1):  # it has had its share so far
            deferred.append((sample, slot))
        else:
            taken[sample] += 1
            given += 1
            yield sample, slot
    yield from deferred
