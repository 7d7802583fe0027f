"""Column scales, and how much each column's error counts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dynquant_hf.format import grid

# With fewer rows, the 16 bits of a column's scale cost more than an eighth of a bit per weight.
MIN_ROWS_FOR_COL_SCALE = 128

#: What a solver makes of some rows: their stored tensors, and their errors.
Rounded = tuple[dict[str, Tensor], Tensor]


def slab_rows(weight: Tensor) -> int:
    """How many rows to convert to float32 at a time: few enough for the cache on a CPU."""
    return max(1, (2**20 if weight.device.type == "cpu" else 2**24) // weight.shape[-1])


@dataclass(frozen=True)
class Profile:
    """What one pass over a weight `[E, N, K]` tells about it."""

    col_rms: Tensor  # [E, K], after normalising each row
    row_energy: Tensor  # [E * N], mean squares


def profile_weight(weight: Tensor) -> Profile:
    """Raises if a weight is not finite."""
    experts, n, k = weight.shape
    columns = weight.new_zeros(experts, k, dtype=torch.float32)
    rows = weight.new_empty(experts, n, dtype=torch.float32)
    step = slab_rows(weight)
    for e in range(0, experts, max(1, step // n)):
        some = slice(e, e + max(1, step // n))
        for start in range(0, n, step):
            squares = weight[some, start : start + step].to(torch.float32, copy=True).square_()
            rows[some, start : start + step] = energy = squares.mean(2)
            columns[some] += (energy.clamp(min=1e-30).reciprocal()[:, None] @ squares)[:, 0]
    if not rows.isfinite().all():
        row = int((~rows.isfinite()).flatten().nonzero()[0])
        raise ValueError(f"row {row} of the weight holds NaN, infinity or a value above 1e19; repair the checkpoint.")
    return Profile((columns / n).sqrt(), rows.flatten())


@dataclass(frozen=True)
class Balance:
    """The weight divided by `col_scale` is what gets fitted, with its squared errors weighed by `importance`."""

    col_scale: Tensor | None  # [E, K], exact in bfloat16
    importance: Tensor  # [E, K], positive, with a mean of 1 before `col_scale` is divided out


def relative_to_median(values: Tensor) -> Tensor:
    # Sorting, because torch's median has no deterministic CUDA kernel. The mean stands in for a zero median.
    median = values.sort(dim=1).values[:, values.shape[1] // 2, None]
    return values / torch.maximum(median, values.mean(1, keepdim=True) * 1e-4).clamp(min=1e-30)


def relative_rms(col_rms: Tensor) -> Tensor:
    return relative_to_median(col_rms).clamp(2.0**-7, 2.0**7)


def input_energy(rms: Tensor, measured: Tensor | None) -> Tensor:
    """Each input's mean square, with a mean of 1. As a guess, training tends to give small weights to large inputs."""
    energy = rms.square().reciprocal() if measured is None else relative_to_median(measured.to(rms)) + 0.01
    return energy / energy.mean(1, keepdim=True)


def balance_columns(col_rms: Tensor, measured: Tensor | None, scaled: bool) -> Balance:
    """For the affine encoding. `measured [E, K]` is each input's mean square, where that is known."""
    rms = relative_rms(col_rms)
    energy = input_energy(rms if scaled else torch.ones_like(rms), measured)
    if not scaled:
        return Balance(None, energy)
    scale = rms if measured is None else rms**0.5 / (relative_to_median(measured.to(rms)) + 0.01) ** 0.125
    scale = (scale / scale.amax(1, keepdim=True)).clamp(*grid.COL_SCALE_RANGE).bfloat16().float()
    return Balance(scale, energy * scale.square())
