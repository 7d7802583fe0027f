"""From the user's ceiling to bytes of packed tensors, and from priced options to one layout for each layer."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from transformers import PreTrainedModel

from dynquant_hf.format import Layout
from dynquant_hf.nn.naming import matches
from dynquant_hf.nn.target import Target, float_bytes
from dynquant_hf.plan.allocate import Choice, allocate
from dynquant_hf.plan.price import Option, Scheme, layouts_for
from dynquant_hf.plan.request import Request

# A budget is used to within this many bits per weight, where some choice does that.
_SLACK_BITS = 0.015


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
