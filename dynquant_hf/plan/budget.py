"""From the user's ceiling to bytes of packed tensors, and from those to a layout for each layer."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from transformers import PreTrainedModel

from dynquant_hf.format import WIDTHS, Layout
from dynquant_hf.nn.naming import matches
from dynquant_hf.nn.target import Target, float_bytes
from dynquant_hf.plan.allocate import Choice, allocate
from dynquant_hf.plan.price import Option, Scheme, smallest_size
from dynquant_hf.plan.request import Request

# A budget is used to within this many bits per weight, where some choice does that.
_SLACK_BITS = 0.015
#: Few layers are ruined by this width. A layer that needs more gets it only while the others keep this much.
SAFE_WIDTH = 4


def check_overrides(targets: list[Target], kept_float: Mapping[str, str], request: Request) -> None:
    for pattern in request.overrides:
        if any(matches(pattern, name) for target in targets for name in (target.name, *target.tied)):
            continue
        if key := next((key for key in kept_float if matches(pattern, key)), None):
            raise ValueError(
                f"overrides has {pattern!r}, which matches only weights that stay float, such as {key} "
                f"({kept_float[key]}). Remove it from overrides."
            )
        raise ValueError(
            f"overrides has {pattern!r}, which matches no layer that is packed. A pattern covers whole parts of "
            f"a name such as {targets[0].name!r}; embeddings and the head need quantize_embeddings=True."
        )


def packed_budget(
    model: PreTrainedModel, targets: list[Target], request: Request, schemes: dict[str, list[Scheme]]
) -> int | None:
    """The ceiling on packed bytes; None with a fixed width. Raises at once if nothing can meet it."""
    smallest = sum(smallest_size(target, request, schemes[target.name]) for target in targets)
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
            megabytes = math.ceil((smallest + rest) / 1e5) / 10
            raise ValueError(
                f"max_size={request.max_bytes} bytes cannot be met{given}: the smallest possible is "
                f"max_size={smallest + rest} ({megabytes}MB), of which {rest} bytes stay float.{hint}"
            )
        return request.max_bytes - rest
    return None


@dataclass(frozen=True)
class Pool:
    """Layers whose losses have a common unit. They share out the bytes that one even width would give them."""

    names: Collection[str]
    #: How many bits below the even width a layer may go.
    leeway: int


def choose_layouts(
    options: dict[str, list[Option]],
    sets: list[list[str]],
    pools: list[Pool],
    needs: dict[str, int],
    budget: int | None,
) -> dict[str, Layout]:
    """The layers of each of `sets` have the same options in the same order, and get the same one.

    Layers outside `pools` were not measured. Their weight error does not show what they do to the output, so they
    never go below the even width, and those in `needs` get that width if the budget allows.
    With no budget the width is fixed, and groups are chosen within the bytes that groups of 64 would take.
    """
    pool_of = {name: index for index, pool in enumerate(pools, 1) for name in pool.names}
    kinds: list[list[_Set]] = [[] for _ in range(1 + len(pools))]
    for names in sets:
        pool = max(pool_of.get(name, 0) for name in names)
        kinds[pool].append(_Set.of(names, [name for name in names if pool_of.get(name, 0) == pool], options, needs))
    everything = [each for kind in kinds for each in kind]
    even, most = _even_widths(everything, budget)
    waiting = sum(each.numel for each in everything)
    slack = _SLACK_BITS * waiting / 8
    spare = 0 if budget is None else budget - sum(each.size(even, most) for each in everything)
    layouts: dict[str, Layout] = {}
    for kind, leeway in zip(kinds, (0, *(pool.leeway for pool in pools)), strict=True):
        if not kind:
            continue
        numel = sum(each.numel for each in kind)
        extra, waiting = spare * numel // waiting, waiting - numel
        share = sum(each.usual if budget is None else each.size(even, most) for each in kind) + extra
        allowed = [each.allowed(even - leeway, most) for each in kind]
        choices = [[each.choices[index] for index in some] for each, some in zip(kind, allowed, strict=True)]
        picks = allocate(choices, share, math.inf if budget is None or waiting else slack)
        for each, some, pick in zip(kind, allowed, picks, strict=True):
            layouts |= {name: options[name][some[pick]].layout for name in each.names}
            share -= each.choices[some[pick]][0]
        spare += 0 if budget is None else share - extra
    return {name: layouts[name] for name in options}


@dataclass(frozen=True)
class _Set:
    names: list[str]
    choices: list[Choice]
    widths: list[int]  # of each choice
    need: int
    usual: int  # bytes with groups of 64
    numel: int

    @classmethod
    def of(
        cls, names: list[str], counted: list[str], options: dict[str, list[Option]], needs: dict[str, int]
    ) -> "_Set":
        sizes = [sum(each.layout.nbytes for each in row) for row in zip(*(options[n] for n in names), strict=True)]
        losses = [sum(each.loss for each in row) for row in zip(*(options[n] for n in counted), strict=True)]
        layouts = [option.layout for option in options[names[0]]]
        distances = [abs(layout.group_size - 64) for layout in layouts]
        return cls(
            names,
            list(zip(sizes, losses, strict=True)),
            [layout.bits for layout in layouts],
            max(needs.get(name, 0) for name in names),
            sizes[distances.index(min(distances))],
            sum(options[name][0].layout.numel for name in names),
        )

    def allowed(self, width: int, most: int) -> list[int]:
        """The choices of at least `width`, and of what it needs up to `most`. A width that the user fixed stands."""
        floor = min(max(width, min(self.need, most)), max(self.widths))
        return [index for index, bits in enumerate(self.widths) if bits >= floor]

    def size(self, width: int, most: int) -> int:
        return min(self.choices[index][0] for index in self.allowed(width, most))


def _even_widths(sets: list[_Set], budget: int | None) -> tuple[int, int]:
    """The highest width that every layer can have, and the highest that those with a need can have beside that."""
    if budget is None:
        return 0, 0
    pairs = [(most, even) for most in (0, *WIDTHS) for even in WIDTHS]
    fitting = [(most, even) for most, even in pairs if sum(each.size(even, most) for each in sets) <= budget]
    lowest = min(SAFE_WIDTH, max(even for _, even in fitting))
    most, even = max(pair for pair in fitting if pair[1] >= lowest)
    return even, most
