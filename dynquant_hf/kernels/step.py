"""The operations that make up a decode step. Each one's `run` is its definition, and the oracle for the kernels.

Activations are contiguous float32 with one row for each sequence, and are overwritten at every step. The model's
own tensors are read in place, in whatever float type they have.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from dynquant_hf.format import PackedWeight

Gate = Literal["silu", "gelu_tanh"]
GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    "silu": nn.functional.silu,
    "gelu_tanh": partial(nn.functional.gelu, approximate="tanh"),
}
#: Inputs and heads are multiples of this size.
MULTIPLE = 8
MAX_HEAD_SIZE = 256


class Unsupported(Exception):
    """A faster path cannot serve this model or call. The message completes a sentence that ends in "because"."""


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm over the last dimension, times `weight + offset`."""

    weight: Tensor
    eps: float
    offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * (self.weight.float() + self.offset)


@dataclass(frozen=True, eq=False)
class LowRank:
    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]
    scale: float


@dataclass(frozen=True, eq=False)
class Matrix:
    weight: PackedWeight | Tensor
    bias: Tensor | None = None
    update: LowRank | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        weight = self.weight
        return weight.shape if isinstance(weight, Tensor) else (weight.layout.out_features, weight.layout.in_features)

    def __call__(self, x: Tensor, expert: int = 0) -> Tensor:
        weight, rows = self.weight, torch.arange(self.shape[0], device=x.device) + expert * self.shape[0]
        y = x @ (weight.float() if isinstance(weight, Tensor) else weight.decode(rows)).T
        if self.update is not None:
            y += x @ self.update.a.float().T @ self.update.b.float().T * self.update.scale
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True, eq=False)
class Product:
    """The normalised x through one to three matrices, whose results are joined side by side."""

    x: Tensor
    matrices: tuple[Matrix, ...]
    out: Tensor
    norm: Norm | None = None
    #: With a gate, the result is the activation of its first half times its second half.
    gate: Gate | None = None
    #: With a factor and no gate, that multiple of the result is added to `out`.
    factor: float | None = None
    #: For one packed bank: int64, the expert for each row of `out`. Neighbouring rows may share a row of x.
    experts: Tensor | None = None

    def run(self, step: int) -> None:
        x = self.norm(self.x) if self.norm else self.x
        if self.experts is None:
            y = torch.cat([matrix(x) for matrix in self.matrices], dim=1)
        else:
            pairs = zip(x.repeat_interleave(len(self.out) // len(x), 0), self.experts.flatten().tolist(), strict=True)
            y = torch.stack([self.matrices[0](row, expert) for row, expert in pairs])
        if self.gate:
            y = GATES[self.gate](y.chunk(2, 1)[0]) * y.chunk(2, 1)[1]
        self.out.copy_(y if self.factor is None else self.out + self.factor * y)


@dataclass(frozen=True, eq=False)
class Attend:
    """Writes the new key and value at `held + step` of the cache, and attends to everything up to there."""

    qkv: Tensor  # [rows, (heads + 2 * key_heads) * head_size]
    out: Tensor  # [rows, heads * head_size]
    keys: Tensor  # [rows, key_heads, capacity, head_size]
    values: Tensor
    held: int
    scale: float
    #: float32 `[steps, rows, 2, rotated]`: cosines and sines. Dimension d turns with dimension d + rotated / 2.
    rotary: Tensor | None = None
    #: bool `[rows, held]`, which is False at padding.
    mask: Tensor | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    #: How many tokens are seen, the new one included; 0 for all.
    window: int = 0
    #: Scores become `cap * tanh(score / cap)`, unless this is 0.
    cap: float = 0.0

    def run(self, step: int) -> None:
        (rows, key_heads, _, size), end = self.keys.shape, self.held + step + 1
        q, k, v = self.qkv.view(rows, -1, size).split([self.out.shape[1] // size, key_heads, key_heads], dim=1)
        q, k = self._rotated(q, self.query_norm, step), self._rotated(k, self.key_norm, step)
        self.keys[:, :, end - 1], self.values[:, :, end - 1] = k, v
        start = max(0, end - self.window) if self.window else 0
        scores = q.unflatten(1, (key_heads, -1)) @ self.keys[:, :, start:end].float().mT * self.scale
        scores = self.cap * (scores / self.cap).tanh() if self.cap else scores
        if self.mask is not None:
            seen = nn.functional.pad(self.mask, (0, step + 1), value=True)[:, None, None, start:]
            scores = scores.masked_fill(~seen, -torch.inf)
        self.out.copy_((scores.softmax(-1) @ self.values[:, :, start:end].float()).flatten(1))

    def _rotated(self, x: Tensor, norm: Norm | None, step: int) -> Tensor:
        x = norm(x) if norm else x
        if self.rotary is None:
            return x
        cos, sin = self.rotary[step].split(1, dim=1)
        turning, rest = x[..., : cos.shape[2]], x[..., cos.shape[2] :]
        first, second = turning.chunk(2, -1)
        return torch.cat([turning * cos + torch.cat([-second, first], -1) * sin, rest], -1)


@dataclass(frozen=True, eq=False)
class Route:
    """Picks the largest logits, best first, and weighs them by their softmax among all or, `normalised`, among them."""

    logits: Tensor  # [rows, count]
    experts: Tensor  # int64 [rows, slots]
    weights: Tensor  # [rows, slots]
    normalised: bool

    def run(self, step: int) -> None:
        weights, experts = self.logits.softmax(1).topk(self.experts.shape[1])
        self.experts.copy_(experts)
        self.weights.copy_(weights / weights.sum(1, keepdim=True) if self.normalised else weights)


@dataclass(frozen=True, eq=False)
class Add:
    """Adds `factor` times the normalised, weighted sum of each row's parts to `out`."""

    parts: Tensor  # [rows * slots, width]
    out: Tensor
    factor: float
    weights: Tensor | None = None  # [rows, slots]
    norm: Norm | None = None

    def run(self, step: int) -> None:
        parts = self.parts.unflatten(0, (len(self.out), -1))
        y = (parts if self.weights is None else parts * self.weights[..., None]).sum(1)
        self.out.add_(self.norm(y) if self.norm else y, alpha=self.factor)


Operation = Product | Attend | Route | Add
