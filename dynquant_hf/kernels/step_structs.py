"""A step's operations as the structures of csrc/include/step.h. Native code trusts what passes the checks here."""

import struct
from functools import cache

import torch
from torch import Tensor

from dynquant_hf.kernels import guard
from dynquant_hf.kernels.step import MAX_HEAD_SIZE, MULTIPLE, Add, Attend, Matrix, Norm, Operation, Product, Route

MAX_MATRICES = 3
_FINISHES = {"silu": 2, "gelu_tanh": 3}
_NO_FLOATS, _NO_NORM, _NO_WEIGHT, _NO_MATRIX = bytes(16), bytes(24), bytes(72), bytes(152)


class Packer:
    """Packs operations whose tensors are all on `device`, for at most `steps` steps."""

    def __init__(self, device: torch.device, steps: int) -> None:
        self.device, self.steps = device, steps

    def __call__(self, operation: Operation) -> bytes:
        match operation:
            case Product():
                return self._product(operation)
            case Attend():
                return self._attend(operation)
            case Route():
                return self._route(operation)
            case Add():
                return self._add(operation)

    def _address(self, tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32) -> int:
        if tensor is None:
            return 0
        address = tensor.data_ptr()
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self.device):
            raise ValueError(
                f"A decode step needs {dtype} {list(shape)} on {self.device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}."
            )
        if not tensor.is_contiguous() or address % (guard.ALIGNMENT if tensor.is_cuda else dtype.itemsize):
            raise ValueError(f"A decode step cannot read a strided or misaligned tensor of shape {list(shape)}.")
        return address

    def _floats(self, tensor: Tensor | None, *shape: int) -> bytes:
        if tensor is None:
            return _NO_FLOATS
        guard.check_dtype(tensor.dtype)
        return _struct("Qi4x").pack(self._address(tensor, *shape, dtype=tensor.dtype), guard.DTYPES[tensor.dtype])

    def _norm(self, norm: Norm | None, size: int) -> bytes:
        return self._floats(norm.weight, size) + _struct("2f").pack(norm.eps, norm.offset) if norm else _NO_NORM

    def _matrix(self, matrix: Matrix, k: int) -> bytes:
        weight, update, (n, columns) = matrix.weight, matrix.update, matrix.shape
        if isinstance(weight, Tensor):
            held = _NO_WEIGHT + self._floats(weight, n, k)
        else:
            _require(columns == k and weight.device == self.device, f"{weight.layout} to take {k} inputs")
            held = guard.describe(weight) + _NO_FLOATS
        rank = len(update.a) if update else 0
        factors = self._floats(update.a, rank, k) + self._floats(update.b, n, rank) if update else 2 * _NO_FLOATS
        return (
            held
            + self._floats(matrix.bias, n)
            + factors
            + _struct("2if4x").pack(n, rank, update.scale if update else 0)
        )

    def _product(self, product: Product) -> bytes:
        (rows, width), k, matrices, experts = product.out.shape, product.x.shape[1], product.matrices, product.experts
        sizes = [matrix.shape[0] for matrix in matrices]
        _require(not k % MULTIPLE and len(matrices) <= MAX_MATRICES, f"at most three matrices of {MULTIPLE}n inputs")
        _require(sizes in ([2 * width], [width, width]) if product.gate else sum(sizes) == width, f"{width} outputs")
        if experts is not None:
            first = matrices[0]
            plain = len(matrices) == 1 and first.bias is first.update is None and not isinstance(first.weight, Tensor)
            _require(plain and not rows % len(product.x), "one packed bank, with no bias or adapter")
        shares = 1 if experts is None else rows // len(product.x)
        finish = _FINISHES[product.gate] if product.gate else product.factor is not None
        return b"".join(
            [
                _struct("3Q").pack(
                    self._address(product.x, rows // shares, k),
                    self._address(product.out, rows, width),
                    self._address(None if experts is None else experts.view(-1), rows, dtype=torch.int64),
                ),
                self._norm(product.norm, k),
                *(self._matrix(matrix, k) for matrix in matrices),
                _NO_MATRIX * (MAX_MATRICES - len(matrices)),
                _struct("6if4x").pack(len(matrices), rows, shares, k, width, finish, product.factor or 0),
            ]
        )

    def _attend(self, op: Attend) -> bytes:
        rows, key_heads, capacity, size = shape = op.keys.shape
        heads, dtype, rotated = op.out.shape[1] // size, op.keys.dtype, 0 if op.rotary is None else op.rotary.shape[3]
        guard.check_dtype(dtype)
        _require(not (size % MULTIPLE or heads % key_heads or rotated % 2), "heads of an even shape")
        _require(rotated <= size <= MAX_HEAD_SIZE, f"heads of at most {MAX_HEAD_SIZE}")
        _require(0 <= op.held <= capacity - self.steps, f"room for {self.steps} more tokens in the cache")
        addresses = _struct("6Q").pack(
            self._address(op.qkv, rows, (heads + 2 * key_heads) * size),
            self._address(op.out, rows, heads * size),
            self._address(op.keys, *shape, dtype=dtype),
            self._address(op.values, *shape, dtype=dtype),
            self._address(op.rotary, self.steps, rows, 2, rotated),
            self._address(op.mask, rows, op.held, dtype=torch.bool),
        )
        sizes = (guard.DTYPES[dtype], rows, heads, key_heads, size, rotated, capacity, op.held, op.window)
        norms = self._norm(op.query_norm, size) + self._norm(op.key_norm, size)
        return addresses + norms + _struct("9i2f4x").pack(*sizes, op.scale, op.cap)

    def _route(self, op: Route) -> bytes:
        (rows, count), slots = op.logits.shape, op.experts.shape[1]
        _require(0 < slots <= count, f"between 1 and {count} experts for each token")
        logits, weights = self._address(op.logits, rows, count), self._address(op.weights, rows, slots)
        experts = self._address(op.experts, rows, slots, dtype=torch.int64)
        return _struct("3Q4i").pack(logits, experts, weights, rows, count, slots, op.normalised)

    def _add(self, op: Add) -> bytes:
        rows, width = op.out.shape
        slots = len(op.parts) // rows
        parts, weights = self._address(op.parts, rows * slots, width), self._address(op.weights, rows, slots)
        addresses = _struct("3Q").pack(parts, weights, self._address(op.out, rows, width))
        return addresses + self._norm(op.norm, width) + _struct("3if").pack(rows, slots, width, op.factor)


_struct = cache(struct.Struct)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"A decode step needs {what}.")
