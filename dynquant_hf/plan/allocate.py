"""The multiple-choice knapsack: one option for each layer, the least loss within a number of bytes."""

import heapq
from collections.abc import Sequence

Choice = tuple[int, float]  # bytes, loss


def allocate(layers: Sequence[Sequence[Choice]], budget: int) -> list[int]:
    """The index of each layer's choice. The smallest choices together must fit the budget.

    Starting from the smallest, it always takes the step that saves the most loss per byte and still fits. Until a
    step no longer fits, that walks along each layer's convex hull and is optimal; the later steps use up the rest.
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
    return picks
