"""From the user's ceiling to bytes of packed tensors, and by a multiple-choice knapsack to a layout for each layer."""

import heapq
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from dynquant_hf.format import Layout
from dynquant_hf.nn.naming import matches
from dynquant_hf.nn.target import Target, float_bytes
from dynquant_hf.plan.price import Option, Scheme, layouts_for
from dynquant_hf.plan.request import Request

# A budget is used to within this many bits per weight, where some choice does that.
_SLACK_BITS = 0.015
Choice = tuple[int, float]  # bytes, loss

# Exchanges are sought among all pairs of this many of the smallest changes, this many times at most.
_CHANGES, _EXCHANGES = 512, 16


def packed_budget(
    model: PreTrainedModel, targets: list[Target], request: Request, schemes: dict[str, list[Scheme]]
) -> int | None:
    """The ceiling on packed bytes; None with a fixed width. Raises at once if nothing can meet it."""
    for pattern in request.overrides:
        if not any(matches(pattern, name) for target in targets for name in (target.name, *target.tied)):
            raise ValueError(
                f"overrides has {pattern!r}, which matches no layer that is packed. A pattern covers whole parts of "
                f"a name such as {targets[0].name!r}; embeddings and the head need quantize_embeddings=True."
            )
    smallest = sum(min(each.nbytes for each in layouts_for(t, request, schemes[t.name])) for t in targets)
    weights = sum(target.numel for target in targets)
    given = " with these overrides" if request.overrides else ""
    if request.target_bits is not None:
        budget = math.floor(request.target_bits * weights / 8)
        if budget < smallest:
            least = math.ceil(8000 * smallest / weights) / 1000
            raise ValueError(
                f"target_bits={request.target_bits} cannot be met{given}: the smallest possible is target_bits={least}."
            )
        return budget
    if request.max_bytes is not None:
        rest = float_bytes(model, targets)
        if request.max_bytes < smallest + rest:
            hint = "" if request.quantize_embeddings else " quantize_embeddings=True may allow less."
            raise ValueError(
                f"max_size={request.max_bytes} bytes cannot be met{given}: the smallest possible is "
                f"max_size={smallest + rest} ({(smallest + rest) / 1e6:.1f}MB), of which {rest} bytes stay float.{hint}"
            )
        return request.max_bytes - rest
    return None


def choose_layouts(
    options: dict[str, list[Option]], sets: list[list[str]], measured: Collection[str], budget: int | None
) -> dict[str, Layout]:
    """The layers of each of `sets` have the same options in the same order, and get the same one.

    Measured losses and relative errors have no common unit, so each kind of layer shares out its own bytes.
    With no budget the width is fixed, and groups are chosen within the bytes that groups of 64 would take.
    """
    kinds: tuple[list[_Set], list[_Set]] = ([], [])
    for names in sets:
        counted = [name for name in names if name in measured]
        sizes = [sum(each.layout.nbytes for each in row) for row in zip(*(options[n] for n in names), strict=True)]
        losses = [sum(each.loss for each in row) for row in zip(*(options[n] for n in counted or names), strict=True)]
        distances = [abs(option.layout.group_size - 64) for option in options[names[0]]]
        numel = sum(options[name][0].layout.numel for name in names)
        usual = sizes[distances.index(min(distances))]
        kinds[bool(counted)].append(_Set(names, list(zip(sizes, losses, strict=True)), min(sizes), usual, numel))
    layouts: dict[str, Layout] = {}
    slack = _SLACK_BITS * sum(each.numel for each in (*kinds[0], *kinds[1])) / 8
    for kind, later in ((kinds[0], kinds[1]), (kinds[1], [])):
        if not kind:
            continue
        if budget is None:
            share = sum(each.usual for each in kind)
        else:
            spare = budget - sum(each.smallest for each in kind + later)
            share = spare * sum(each.numel for each in kind) // sum(each.numel for each in kind + later)
            share += sum(each.smallest for each in kind)
        picks = allocate([each.choices for each in kind], share, math.inf if budget is None or later else slack)
        for each, pick in zip(kind, picks, strict=True):
            layouts |= {name: options[name][pick].layout for name in each.names}
            budget = None if budget is None else budget - each.choices[pick][0]
    return {name: layouts[name] for name in options}


@dataclass(frozen=True)
class _Set:
    names: list[str]
    choices: list[Choice]
    smallest: int  # bytes
    usual: int  # bytes with groups of 64
    numel: int


def allocate(layers: Sequence[Sequence[Choice]], budget: int, slack: float = math.inf) -> list[int]:
    """The index of each layer's choice. The smallest choices together must fit the budget.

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
