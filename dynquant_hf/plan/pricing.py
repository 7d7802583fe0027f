"""How much the model's output suffers from each way of storing a layer, going by a sample of its rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dynquant_hf.calibrate.statistics import LayerStatistics
from dynquant_hf.format import Layout, trellis
from dynquant_hf.format.rotation import rotate_
from dynquant_hf.kernels import registry
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.price import Option, Scheme, affine_layouts, is_scaled, trellis_layouts, width_for
from dynquant_hf.plan.request import Request
from dynquant_hf.solve import trellis as trellis_solver
from dynquant_hf.solve.affine import needs_wide, row_reach, row_scale_for
from dynquant_hf.solve.balance import Balance, Profile, balance_columns
from dynquant_hf.solve.fit import full_search

_SAMPLED_ROWS = 64
_SAMPLED_ROWS_WEIGHTS_ONLY = 16
# With so few starts for each grid, losses are 2 to 13% too high, and the plan that follows is within 0.3% as good.
_STARTS = 4
# A product of mixed encodings decodes more slowly, so affine must cut a layer's loss to this share of a trellis's.
_AFFINE_GAIN = 0.7
# Fitting one layer's few rows costs mostly the call, so layers are fitted together until they have this many weights.
_CPU_BATCH, _GPU_BATCH = 2**19, 2**22


@dataclass(frozen=True)
class Sample:
    """Some rows of one layer, ready to be fitted to each of its affine `layouts`."""

    name: str
    layouts: list[Layout]
    rows: Tensor  # float32 [R, K], balanced
    importance: Tensor  # [R, K]
    costs: Tensor  # float64 [R] on the CPU: the loss for a row's weighted squared error, times the rows it stands for
    #: The losses of its trellis layouts, which need no trial.
    coded: dict[Layout, float]
    has_fixed_width: bool


def sample_layer(
    target: Target,
    request: Request,
    schemes: list[Scheme],
    weight: Tensor,
    profile: Profile,
    statistics: LayerStatistics | None,
) -> Sample:
    """Of `weight [E, N, K]`, on the device of `profile`.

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
    sampled = weight[picked // n, picked % n].to(device, torch.float32)
    picked, multiplicity = picked.to(device), multiplicity.to(device)
    experts = picked // n if len(weight) > 1 else slice(None)
    costs = (row_cost[picked] * multiplicity).cpu().double()

    def balanced(balance: Balance) -> tuple[Tensor, Tensor]:
        rows = sampled if balance.col_scale is None else sampled / balance.col_scale[experts]
        return rows.contiguous(), balance.importance[experts]

    known = known_columns(profile.col_rms, statistics)
    rows, importance = balanced(balance_columns(*known, is_scaled(target, request)))
    encodings: tuple[str, ...] = ("compact",)
    if not request.portable and needs_wide(rows):
        encodings = ("wide",) if request.bits else ("compact", "wide")
    coded: dict[Layout, float] = {}
    if layouts := trellis_layouts(target, request):  # rotated rows are Gaussian
        scaled, mass = balanced(trellis_solver.balance(*known, layouts[0]))
        rotated = rotate_(scaled)
        errors = torch.stack([trellis_solver.expected_error(rotated, mass, each.bits) for each in layouts])
        coded = dict(zip(layouts, (errors.cpu().double() @ costs).tolist(), strict=True))
    layouts, is_fixed = affine_layouts(target, request, schemes, encodings), bool(width_for(target, request))
    return Sample(target.name, layouts, rows, importance.expand_as(rows), costs, coded, is_fixed)


def price(samples: Iterable[Sample], request: Request) -> dict[str, list[Option]]:
    """Each layer's options, in the order of `samples`."""
    options: dict[str, list[Option]] = {}
    waiting: dict[object, list[Sample]] = {}
    for sample in samples:
        options[sample.name] = []
        kind = sample.rows.shape[1], *((each.bits, each.group_size, each.encoding) for each in sample.layouts)
        (batch := waiting.setdefault(kind, [])).append(sample)
        if sum(each.rows.numel() for each in batch) >= (_CPU_BATCH if sample.rows.is_cpu else _GPU_BATCH):
            options.update(_price_together(waiting.pop(kind), request))
    for batch in waiting.values():
        options.update(_price_together(batch, request))
    return options


def known_columns(col_rms: Tensor, statistics: LayerStatistics | None) -> tuple[Tensor, Tensor | None]:
    """What columns are balanced by. `col_rms` counts with the precision that a recipe keeps."""
    return col_rms.bfloat16().float(), statistics.inputs if statistics else None


def _price_together(batch: list[Sample], request: Request) -> Iterator[tuple[str, list[Option]]]:
    rows, importance = torch.cat([each.rows for each in batch]), torch.cat([each.importance for each in batch])
    layouts, reach, backend = batch[0].layouts, row_reach(rows), registry.resolve(request.backend, rows.device)
    searches = {layout.bits: full_search(layout.bits, request.portable, _STARTS) for layout in layouts}
    scales = {bits: row_scale_for(reach, bits, search) for bits, search in searches.items()}
    errors = [backend.fit(rows, importance, scales[each.bits], each, searches[each.bits])[2].sum(1) for each in layouts]
    table = torch.stack([*errors, (rows.square() * importance).sum(1)]).cpu().double()
    for sample, own in zip(batch, table.split([len(each.rows) for each in batch], dim=1), strict=True):
        *losses, stake = (own @ sample.costs).tolist()
        affine = [Option(layout, loss, stake) for layout, loss in zip(sample.layouts, losses, strict=True)]
        coded = [Option(layout, loss, stake) for layout, loss in sample.coded.items()]
        yield sample.name, coded if coded and sample.has_fixed_width else coded + _worth_mixing(affine, coded)


def _worth_mixing(affine: list[Option], coded: list[Option]) -> list[Option]:
    """Each further bit quarters a loss, which tells what a trellis would lose at any size."""
    if not coded:
        return affine
    bar = _AFFINE_GAIN * min(_at_no_bits(each) for each in coded)
    return [each for each in affine if each.layout.bits > max(trellis.WIDTHS) or _at_no_bits(each) < bar]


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
