"""Turns a decoder's description into the operations of one step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dynquant_hf.blocks.structure import Attention, Block, Decoder, Mlp
from dynquant_hf.generate.cache import Room
from dynquant_hf.kernels.step import Add, Attend, Matrix, Norm, Operation, Product, Route


@dataclass
class Program:
    """The step takes embedded tokens in `hidden`."""

    hidden: Tensor
    #: By `Attention.rotary`.
    tables: dict[tuple[str, ...], Tensor]
    #: bool `[rows, length]`, for the tokens before the first step.
    mask: Tensor | None
    _buffers: dict[object, Tensor] = field(default_factory=dict)

    def blocks(self, decoder: Decoder, rooms: Sequence[Room]) -> Iterator[Operation]:
        for block, room in zip(decoder.blocks, rooms, strict=True):
            yield from self._attention(block, block.attention, room)
            yield from self._mlp(block, block.mlp)

    def head(self, norm: Norm, matrix: Matrix) -> Product:
        return Product(self.hidden, (matrix,), self._buffer("logits", matrix.shape[0]), norm)

    def _buffer(self, purpose: str, width: int, slots: int = 1, dtype: torch.dtype = torch.float32) -> Tensor:
        """All blocks use the same memory."""
        if (key := (purpose, width, slots)) not in self._buffers:
            self._buffers[key] = self.hidden.new_empty(len(self.hidden) * slots, width, dtype=dtype)
        return self._buffers[key]

    def _mask(self, held: int) -> Tensor | None:
        if self.mask is not None and held not in self._buffers:
            self._buffers[held] = self.mask[:, self.mask.shape[1] - held :].clone(memory_format=torch.contiguous_format)
        return self._buffers.get(held)

    def _attention(self, block: Block, attention: Attention, room: Room) -> Iterator[Operation]:
        qkv = self._buffer("qkv", sum(matrix.shape[0] for matrix in attention.projections))
        mixed = self._buffer("mixed", attention.output.shape[1])
        yield Product(self.hidden, attention.projections, qkv, block.before_attention)
        yield Attend(
            qkv,
            mixed,
            room.keys,
            room.values,
            room.held,
            attention.scale,
            None if attention.rotary is None else self.tables[attention.rotary],
            self._mask(room.held),
            attention.query_norm,
            attention.key_norm,
            min(filter(None, (attention.window, room.window)), default=0),
            attention.cap,
        )
        yield from self._residual(mixed, attention.output, block.after_attention, block.factor)

    def _mlp(self, block: Block, mlp: Mlp) -> Iterator[Operation]:
        router, hidden = mlp.router, self.hidden
        inner = self._buffer("inner", mlp.output.shape[1], router.slots if router else 1)
        if router is None:
            yield Product(hidden, mlp.inner, inner, block.before_mlp, mlp.gate)
            yield from self._residual(inner, mlp.output, block.after_mlp, block.factor)
            return
        logits, weights = self._buffer("router", router.matrix.shape[0]), self._buffer("weights", router.slots)
        experts = self._buffer("experts", router.slots, dtype=torch.int64)
        parts = self._buffer("parts", hidden.shape[1], router.slots)
        yield Product(hidden, (router.matrix,), logits, block.before_mlp)
        yield Route(logits, experts, weights, router.normalised)
        yield Product(hidden, mlp.inner, inner, block.before_mlp, mlp.gate, experts=experts)
        yield Product(inner, (mlp.output,), parts, experts=experts)
        yield Add(parts, hidden, block.factor, weights, block.after_mlp)

    def _residual(self, x: Tensor, matrix: Matrix, norm: Norm | None, factor: float) -> Iterator[Operation]:
        if norm is None:
            yield Product(x, (matrix,), self.hidden, factor=factor)
        else:
            parts = self._buffer("parts", self.hidden.shape[1])
            yield Product(x, (matrix,), parts)
            yield Add(parts, self.hidden, factor, norm=norm)
