"""The orthogonal transform R that the trellis encoding applies to each row, which makes its values Gaussian."""

import torch
from torch import Tensor

#: The most columns that one Hadamard transform mixes.
SPAN = 256


def span(columns: int) -> int:
    return min(SPAN, 1 << columns.bit_length() - 1)


def _hadamard(size: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Sylvester's orthonormal matrix, and the Rudin-Shapiro signs.

    Where two transforms overlap, the second would undo much of the first without those signs between them.
    """
    matrix, signs, other = like.new_full((1, 1), size**-0.5), like.new_ones(1), like.new_ones(1)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
        signs, other = torch.cat([signs, other]), torch.cat([signs, -other])
    return matrix, signs


def _mix(columns: Tensor, matrix: Tensor) -> None:
    """In place. The `out` form is the one that autocast leaves alone."""
    runs = columns.reshape(-1, len(matrix))
    columns.copy_(torch.mm(runs, matrix, out=torch.empty_like(runs)).view(columns.shape))


def rotate_(x: Tensor) -> Tensor:
    """Turns float `x [..., K]` into `x @ R`."""
    k, size = x.shape[-1], span(x.shape[-1])
    matrix, signs = _hadamard(size, x)
    _mix(x[..., : k - k % size], matrix)
    if k % size:
        _mix(x[..., -size:], signs[:, None] * matrix)
    return x


def unrotate_(x: Tensor) -> Tensor:
    """Turns float `x [..., K]` into `x @ R.T`."""
    k, size = x.shape[-1], span(x.shape[-1])
    matrix, signs = _hadamard(size, x)
    if k % size:
        _mix(x[..., -size:], matrix * signs)
    _mix(x[..., : k - k % size], matrix)
    return x
