"""The multiple-choice knapsack: one option for each layer, the least loss within a number of bytes."""

import heapq
import math
from collections.abc import Sequence

import torch

Choice = tuple[int, float]  # bytes, loss

# Exchanges are sought among all pairs of this many of the smallest changes, this many times at most.
_CHANGES, _EXCHANGES = 512, 16
# How many steps that do not fit are tried, if bytes are still left over.
_FORCED = 8


def allocate(layers: Sequence[Sequence[Choice]], budget: int, slack: float = math.inf) -> list[int]:
    """The index of each layer's choice. The smallest choices together must fit the budget.

    If more than `slack` bytes stay unused, each of the next steps is forced in turn, and the other layers make room.
    """

    def verdict(picks: list[int]) -> tuple[float, float]:
        sizes, losses = zip(*(choices[pick] for choices, pick in zip(layers, picks, strict=True)), strict=True)
        return max(0, budget - sum(sizes) - slack), sum(losses)

    found = [picks := _climb(layers, budget, slack)]
    if verdict(picks)[0]:
        spare = budget - sum(min(choices)[0] for choices in layers)
        steps = [
            (size - choices[pick][0], layer, index)
            for layer, (choices, pick) in enumerate(zip(layers, picks, strict=True))
            for index, (size, loss) in enumerate(choices)
            if choices[pick][0] < size <= min(choices)[0] + spare and loss <= choices[pick][1]
        ]
        for _, layer, index in sorted(steps)[:_FORCED]:
            found.append(_climb([*layers[:layer], [layers[layer][index]], *layers[layer + 1 :]], budget, slack))
            found[-1][layer] = index
    return min(found, key=verdict)


def _climb(layers: Sequence[Sequence[Choice]], budget: int, slack: float) -> list[int]:
    """A greedy solution.

    Starting from the smallest, it always takes the step that saves the most loss per byte and still fits. Until a
    step no longer fits, that walks along each layer's convex hull and is optimal; the later steps use up the rest.
    Exchanges between two layers then lower the loss further, and bring the unused bytes within `slack` if they can.
    """
    picks = [min(range(len(choices)), key=choices.__getitem__) for choices in layers]
    left = budget - sum(choices[pick][0] for choices, pick in zip(layers, picks, strict=True))
    if left < 0:
        raise ValueError(f"The smallest choices exceed the budget by {-left} bytes.")
    queue: list[tuple[float, int, int]] = []

    def offer(layer: int) -> None:
        size, loss = layers[layer][picks[layer]]
        steps = [
            ((other_loss - loss) / (other_size - size), layer, index)
            for index, (other_size, other_loss) in enumerate(layers[layer])
            if 0 < other_size - size <= left and other_loss <= loss
        ]
        if steps:
            heapq.heappush(queue, min(steps))

    for layer in range(len(layers)):
        offer(layer)
    while queue:
        _, layer, index = heapq.heappop(queue)
        extra = layers[layer][index][0] - layers[layer][picks[layer]][0]
        if extra <= left:
            picks[layer], left = index, left - extra
        offer(layer)
    for _ in range(_EXCHANGES):
        if not (changes := _exchange(layers, picks, left, slack)):
            break
        for layer, index in changes:
            left -= layers[layer][index][0] - layers[layer][picks[layer]][0]
            picks[layer] = index
    return picks


def _exchange(layers: Sequence[Sequence[Choice]], picks: list[int], left: int, slack: float) -> list[tuple[int, int]]:
    """The best new `(layer, index)` for one or two layers: first for wasting fewer bytes, then for a lower loss."""
    changes = [
        (size - choices[pick][0], loss - choices[pick][1], layer, index)
        for layer, (choices, pick) in enumerate(zip(layers, picks, strict=True))
        for index, (size, loss) in enumerate(choices)
        if index != pick
    ]
    changes = [(0, 0.0, -1, -1), *heapq.nsmallest(_CHANGES, changes, key=lambda change: abs(change[0]))]
    size, loss, layer, _ = torch.tensor(changes, dtype=torch.float64, device="cpu").T
    unused = left - (size[:, None] + size)
    allowed = (unused >= 0) & (layer[:, None] != layer)
    allowed[0, 0] = True
    waste = torch.where(allowed, (unused - slack).clamp(min=0), math.inf)
    best = torch.where(waste == waste.min(), loss[:, None] + loss, math.inf).argmin()
    return [changes[each][2:] for each in divmod(int(best), len(changes)) if each]
