"""What each way of storing a layer costs in bytes, and how much the model's output suffers from it."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from dynquant_hf.calibrate.statistics import LayerStatistics
from dynquant_hf.format import WIDTHS, Layout, trellis
from dynquant_hf.format.rotation import rotate_
from dynquant_hf.kernels import guard, registry
from dynquant_hf.nn.naming import matches
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.select import fused_sets
from dynquant_hf.solve import trellis as trellis_solver
from dynquant_hf.solve.affine import needs_wide, row_reach, row_scale_for
from dynquant_hf.solve.balance import MIN_ROWS_FOR_COL_SCALE, Balance, Profile, balance_columns
from dynquant_hf.solve.fit import full_search

_SAMPLED_ROWS = 64
_SAMPLED_ROWS_WEIGHTS_ONLY = 16
# With so few starts for each grid, losses are a few percent too high, but alike, so the plan is within 0.3% as good.
_STARTS = 4
# A product of mixed encodings decodes more slowly, so affine must cut a layer's loss to this share of a trellis's.
_AFFINE_GAIN = 0.7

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


def _is_scaled(target: Target, request: Request) -> bool:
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


def _affine_layouts(
    target: Target, request: Request, schemes: list[Scheme], encodings: tuple[str, ...]
) -> list[Layout]:
    (experts, n, k), scaled = target.shape, _is_scaled(target, request)
    return [_layout(n, k, *scheme, each, scaled, experts=experts) for scheme in schemes for each in encodings]


def _trellis_layouts(target: Target, request: Request) -> list[Layout]:
    """A table has no inputs whose correlations error feedback could use, and a head often needs 8 bits."""
    (experts, n, k), fixed = target.shape, width_for(target, request)
    widths = trellis.WIDTHS if request.encoding == trellis.NAME and not target.is_vocabulary else ()
    return [trellis.layout_of(n, k, bits, experts) for bits in widths if fixed in (None, bits)]


def smallest_size(target: Target, request: Request, schemes: list[Scheme]) -> int:
    """Of the layouts that are sure to be offered."""
    layouts = _trellis_layouts(target, request) or _affine_layouts(target, request, schemes, ("compact",))
    return min(each.nbytes for each in layouts)


def price(
    target: Target,
    request: Request,
    schemes: list[Scheme],
    weight: Tensor,
    profile: Profile,
    statistics: LayerStatistics | None,
) -> list[Option]:
    """Price a sample of the rows of `weight [E, N, K]` in every allowed way, on the device of `profile`.

    Without statistics a layer's loss is its relative squared error: each layer counts the same, whatever its size.
    """
    device, n = profile.row_energy.device, weight.shape[1]
    if statistics is None:
        row_cost = 1 / (profile.row_energy.sum() * weight.shape[2]).clamp(min=1e-30).expand_as(profile.row_energy)
    else:
        row_cost = (statistics.outputs * statistics.inputs.mean(1).repeat_interleave(n)).to(device)
        if statistics.coupling:  # the root, because rows that make up for others get coarser grids
            row_cost = row_cost * statistics.coupling.remaining**0.5
    count = _SAMPLED_ROWS if statistics else _SAMPLED_ROWS_WEIGHTS_ONLY
    picked, multiplicity = _sample_rows((row_cost * profile.row_energy).cpu(), count)
    rows = weight[picked // n, picked % n].to(device, torch.float32)
    picked, multiplicity = picked.to(device), multiplicity.to(device)
    experts = picked // n if len(weight) > 1 else slice(None)
    sample = _Sample(rows, experts, (row_cost[picked] * multiplicity).cpu().double())
    known = known_columns(profile.col_rms, statistics)
    options = _affine_options(target, request, schemes, sample, balance_columns(*known, _is_scaled(target, request)))
    if not (layouts := _trellis_layouts(target, request)):
        return options
    coded = _trellis_options(layouts, sample, trellis_solver.balance(*known, layouts[0]), options[0].stake)
    if width_for(target, request):
        return coded
    # Each further bit quarters a loss, which tells what a trellis would lose at any size.
    bar = _AFFINE_GAIN * min(_at_no_bits(each) for each in coded)
    return coded + [each for each in options if each.layout.bits > max(trellis.WIDTHS) or _at_no_bits(each) < bar]


def known_columns(col_rms: Tensor, statistics: LayerStatistics | None) -> tuple[Tensor, Tensor | None]:
    """What columns are balanced by. `col_rms` counts with the precision that a recipe keeps."""
    return col_rms.bfloat16().float(), statistics.inputs if statistics else None


@dataclass(frozen=True)
class _Sample:
    rows: Tensor  # float32 [R, K]
    experts: Tensor | slice  # of each row
    costs: Tensor  # float64 [R] on the CPU: the loss for a row's weighted squared error, times the rows it stands for

    def balanced(self, balance: Balance) -> tuple[Tensor, Tensor]:
        """The rows, and their columns' importance."""
        rows = self.rows if balance.col_scale is None else self.rows / balance.col_scale[self.experts]
        return guard.contiguous(rows), balance.importance[self.experts]

    def losses(self, errors: list[Tensor]) -> list[float]:
        return (torch.stack(errors).cpu().double() @ self.costs).tolist()


def _affine_options(
    target: Target, request: Request, schemes: list[Scheme], sample: _Sample, balance: Balance
) -> list[Option]:
    rows, importance = sample.balanced(balance)
    encodings: tuple[str, ...] = ("compact",)
    if not request.portable and needs_wide(rows):
        encodings = ("wide",) if request.bits else ("compact", "wide")
    layouts, reach = _affine_layouts(target, request, schemes, encodings), row_reach(rows)
    backend = registry.resolve(request.backend, rows.device)
    searches = {layout.bits: full_search(layout.bits, request.portable, _STARTS) for layout in layouts}
    scales = {bits: row_scale_for(reach, bits, search) for bits, search in searches.items()}
    errors = [backend.fit(rows, importance, scales[each.bits], each, searches[each.bits])[2].sum(1) for each in layouts]
    *losses, stake = sample.losses([*errors, (rows.square() * importance).sum(1)])
    return [Option(layout, loss, stake) for layout, loss in zip(layouts, losses, strict=True)]


def _trellis_options(layouts: list[Layout], sample: _Sample, balance: Balance, stake: float) -> list[Option]:
    """Rotated rows are Gaussian, so they need no trial."""
    rows, importance = sample.balanced(balance)
    rows = rotate_(rows)
    losses = sample.losses([trellis_solver.expected_error(rows, importance, each.bits) for each in layouts])
    return [Option(layout, loss, stake) for layout, loss in zip(layouts, losses, strict=True)]


def _at_no_bits(option: Option) -> float:
    return option.loss * 4 ** (8 * option.layout.nbytes / option.layout.numel)


def _sample_rows(mass: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Rows at even steps through their cumulative `mass`, and how many rows each one stands for."""
    if len(mass) <= count:
        return torch.arange(len(mass), device="cpu"), torch.ones_like(mass)
    mass = mass.double() + 1e-300
    share = mass / mass.sum()
    points = (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) / count
    picked, hits = torch.searchsorted(share.cumsum(0), points).clamp(max=len(mass) - 1).unique(return_counts=True)
    return picked, (hits / (count * share[picked])).float()
