"""The ways in which a layer may be stored, and what each costs in bytes."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from dynquant_hf.format import WIDTHS, Layout, trellis
from dynquant_hf.nn.naming import matches
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.select import fused_sets
from dynquant_hf.solve.balance import MIN_ROWS_FOR_COL_SCALE

Scheme = tuple[int, int]  # width, group size

# Blocks repeat a few shapes, and a layout checks its fields.
_layout = lru_cache(maxsize=1024)(Layout)


@dataclass(frozen=True)
class Option:
    layout: Layout
    loss: float
    #: The loss of a weight of zeros, beside which `loss` is a squared relative error.
    stake: float


def override_for(target: Target, request: Request) -> str | None:
    """Of several matching patterns the last counts."""
    names = (target.name, *target.tied)
    return next((each for each in reversed(request.overrides) if any(matches(each, name) for name in names)), None)


def width_for(target: Target, request: Request) -> int | None:
    """The width that the user fixed, if any."""
    return request.overrides[pattern] if (pattern := override_for(target, request)) else request.bits


def _group_sizes(target: Target, request: Request) -> list[int]:
    k = target.shape[2]
    if request.portable and request.group_size and k % request.group_size:
        raise ValueError(
            f"portable=True needs groups that divide a layer's inputs, but {target.name} has {k} and "
            f"group_size={request.group_size}. Leave group_size unset."
        )
    if request.group_size:
        return [request.group_size]
    if request.portable:
        return [size for size in (32, 64, 128) if not k % size] or [-1]
    return [size for size in (32, 64, 128) if size < 2 * k or size == 32 or (size == 64 and request.bits)]


def is_scaled(target: Target, request: Request) -> bool:
    return target.shape[1] >= MIN_ROWS_FOR_COL_SCALE and not request.portable


def schemes_for(targets: list[Target], request: Request) -> dict[str, list[Scheme]]:
    """The widths and group sizes open to each layer. With `portable`, the layers of a fused set get the same."""
    schemes: dict[str, list[Scheme]] = {}
    for members in fused_sets(targets) if request.portable else ([target] for target in targets):
        widths = {target.name: width_for(target, request) for target in members}
        if len(set(widths.values())) > 1:
            other = next(name for name in widths if widths[name] != widths[members[0].name])
            leaves = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in widths))
            scope = " in every layer's experts" if members[0].key == members[0].name else ""
            raise ValueError(
                f"portable=True keeps {members[0].name} and {other} at one width, because they are served as one "
                f"layer, but overrides={request.overrides} splits them. Override all of {leaves} alike{scope}."
            )
        own = [_group_sizes(target, request) for target in members]
        sizes = [size for size in own[0] if all(size in others for others in own)] or [-1]
        fixed = widths[members[0].name]
        schemes |= {name: list(product([fixed] if fixed else WIDTHS, sizes)) for name in widths}
    return schemes


def affine_layouts(target: Target, request: Request, schemes: list[Scheme], encodings: tuple[str, ...]) -> list[Layout]:
    (experts, n, k), scaled = target.shape, is_scaled(target, request)
    return [_layout(n, k, *scheme, each, scaled, experts=experts) for scheme in schemes for each in encodings]


def trellis_layouts(target: Target, request: Request) -> list[Layout]:
    """A table has no inputs whose correlations error feedback could use, and a head often needs 8 bits."""
    (experts, n, k), fixed = target.shape, width_for(target, request)
    widths = trellis.WIDTHS if request.encoding == trellis.NAME and not target.is_vocabulary else ()
    return [trellis.layout_of(n, k, bits, experts) for bits in widths if fixed in (None, bits)]


def smallest_size(target: Target, request: Request, schemes: list[Scheme]) -> int:
    """Of the layouts that are sure to be offered."""
    layouts = trellis_layouts(target, request) or affine_layouts(target, request, schemes, ("compact",))
    return min(each.nbytes for each in layouts)
