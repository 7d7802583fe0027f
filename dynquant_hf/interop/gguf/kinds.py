"""Chooses each matrix's type from its sensitivity, as the planner chooses widths."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from dynquant_hf.calibrate.progress import track
from dynquant_hf.calibrate.statistics import LayerStatistics, Statistics
from dynquant_hf.interop.gguf.library import block_of, dequantize, quantize
from dynquant_hf.interop.gguf.tensors import Entry
from dynquant_hf.nn.naming import naming
from dynquant_hf.plan.allocate import allocate
from dynquant_hf.solve.balance import balance_columns, profile_weight

# The types by width, for rows that blocks of 256 divide, and for those that only blocks of 32 do. The first is usual.
_LONG_BLOCKS = {2: ("Q2_K",), 3: ("Q3_K",), 4: ("Q4_K", "IQ4_XS"), 5: ("Q5_K",), 6: ("Q6_K",), 8: ("Q8_0",)}
_SHORT_BLOCKS = {4: ("IQ4_NL",), 5: ("Q5_0", "Q5_1"), 8: ("Q8_0",)}
# Nothing corrects the errors of an output head, so unless it is measured it gets at least this width.
_HEAD_WIDTH = 6
_SAMPLED_ROWS = 24


def _by_width(entry: Entry) -> Mapping[int, tuple[str, ...]]:
    columns = entry.shape[-1]
    return {16: ("F16",)} if columns % 32 else _SHORT_BLOCKS if columns % 256 else _LONG_BLOCKS


def nbytes(entry: Entry, kind: str) -> int:
    weights, size = block_of(kind)
    return math.prod(entry.shape) // weights * size


def usual_kind(entry: Entry, bits: int) -> str:
    """The type of that width, or of the next that the rows allow."""
    kinds, bits = _by_width(entry), max(bits, _HEAD_WIDTH) if entry.is_vocabulary else bits
    return kinds[min((width for width in kinds if width >= bits), default=max(kinds))][0]


def usual_bytes(matrices: list[Entry], bits: int) -> int:
    return sum(nbytes(entry, usual_kind(entry, bits)) for entry in matrices)


def importance_of(statistics: LayerStatistics) -> Tensor:
    """llama.cpp's importance matrix, `[experts, columns]`."""
    return balance_columns(torch.ones_like(statistics.inputs), statistics.inputs, scaled=False).importance


def choose_kinds(
    matrices: list[Entry], read: Callable[[Entry], Tensor], statistics: Statistics, budget: int
) -> dict[str, str]:
    """Within a `budget` of at least `usual_bytes(matrices, 2)`. Matrices that were not measured get one width."""
    even = max(bits for bits in _LONG_BLOCKS if usual_bytes(matrices, bits) <= budget)
    kinds = {entry.name: usual_kind(entry, even) for entry in matrices}
    measured = [entry for entry in matrices if entry.layer in statistics]
    if not measured or even == max(_LONG_BLOCKS):
        return kinds
    budget -= usual_bytes([entry for entry in matrices if entry.layer not in statistics], even)
    options = []
    for entry in track(measured, "choosing the type of each tensor"):
        # Errors are priced as if they were small, which no longer holds far below the even width.
        allowed = [kind for bits, some in _by_width(entry).items() for kind in some if bits >= even - 1]
        with naming(entry.key):
            options.append(_losses(entry, read(entry), statistics[entry.layer], allowed))
    choices = [
        [(nbytes(entry, kind), loss) for kind, loss in losses.items()]
        for entry, losses in zip(measured, options, strict=True)
    ]
    picks = allocate(choices, budget)
    return kinds | {entry.name: list(some)[pick] for entry, some, pick in zip(measured, options, picks, strict=True)}


def _losses(entry: Entry, weight: Tensor, statistics: LayerStatistics, kinds: list[str]) -> dict[str, float]:
    """From rows of `weight [E, N, K]` that are drawn in proportion to what is at stake in them."""
    experts, n, _ = weight.shape
    cost = entry.pick(statistics.outputs.view(experts, -1)) * statistics.inputs.mean(1, keepdim=True)
    cost = cost.flatten().double().cpu() / entry.scale**2
    mass = cost * profile_weight(weight).row_energy.cpu() + 1e-300
    points = (torch.arange(_SAMPLED_ROWS, dtype=torch.float64, device="cpu") + 0.5) / _SAMPLED_ROWS
    drawn = torch.searchsorted(mass.cumsum(0), points * mass.sum()).clamp(max=len(mass) - 1)
    importance, losses = importance_of(statistics), dict.fromkeys(kinds, 0.0)
    for expert in (drawn // n).unique().tolist():
        picked = drawn[drawn // n == expert]
        rows, stands_for = weight[expert, picked % n].float().cpu(), cost[picked] * mass.sum() / mass[picked]
        for kind in kinds:
            errors = (dequantize(quantize(rows, kind, importance[expert]), kind) - rows).square() @ importance[expert]
            losses[kind] += float(errors.double() @ stands_for) / _SAMPLED_ROWS
    return losses
