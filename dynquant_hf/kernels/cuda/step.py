"""A decode step as one CUDA graph. csrc/cuda/step/api.h describes the native functions."""

import struct
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.format import PackedWeight
from dynquant_hf.format.layout import BLOCK
from dynquant_hf.kernels import guard
from dynquant_hf.kernels.cuda import shapes, step_shapes
from dynquant_hf.kernels.cuda.backend import opened
from dynquant_hf.kernels.cuda.graph import Graph
from dynquant_hf.kernels.step import Add, Attend, Operation, Product, Route, Unsupported
from dynquant_hf.kernels.step_structs import MAX_MATRICES, Packer

#: Held while anything is captured, since all captures on a device use one stream.
CAPTURING = threading.RLock()
_HALF = guard.DTYPES[torch.float16]
_RANGES = 8
_AHEAD, _WORKSPACE = struct.Struct(f"{_RANGES}Q{_RANGES}I"), struct.Struct("12Q")

_Launch = tuple[Any, ...]  # a native function, and its arguments but for the device and the stream


@cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Of high priority, because torch hands out the ordinary streams in turn, also for replays."""
    return torch.cuda.Stream(device, priority=-1)


class CudaStep:
    """`start` queues a step, and `join` makes the current stream wait for it."""

    #: The host can go on while a step runs.
    overlaps = True

    def __init__(self, operations: Sequence[Operation], device: torch.device, steps: int) -> None:
        self._module, self._gpu = opened(device)
        self._operations, self._device, self._steps = operations, device, steps
        self._index = torch.zeros(1, dtype=torch.int32, device=device)
        self._scratch: dict[tuple[object, int], Tensor] = {}
        pack, launches = Packer(device, steps), list[_Launch]()
        for place, operation in enumerate(operations):
            launches += self._launches(operation, pack(operation), operations[place + 1 : place + 3])
        stream = capture_stream(device)
        tail = (self._gpu.index, stream.cuda_stream)
        with CAPTURING:
            self._graph = Graph(stream, lambda: [function(*arguments, *tail) for function, *arguments in launches])

    def start(self, step: int) -> None:
        if not 0 <= step < self._steps:
            raise IndexError(f"The cache has room for {self._steps} steps, so there is no step {step}.")
        self._graph.start(first=lambda: self._index.fill_(step))

    def join(self) -> None:
        self._graph.join()

    def _memory(self, purpose: object, words: int) -> int:
        """The address of zeroed memory, which all operations of one shape share."""
        if (purpose, words) not in self._scratch:
            self._scratch[purpose, words] = self._index.new_zeros(words)
        return self._scratch[purpose, words].data_ptr()

    def _launches(self, operation: Operation, packed: bytes, following: Sequence[Operation]) -> Iterator[_Launch]:
        match operation:
            case Product():
                yield from self._product(operation, packed, following)
            case Attend():
                shape, size = step_shapes.attend_shape(self._gpu, operation, self._steps), operation.keys.shape[3]
                heads = operation.out.numel() // size
                meeting = self._memory("attention", heads * shape.splits * (size + 4)), self._memory("arrivals", heads)
                yield self._module.attend, packed, self._index.data_ptr(), *shape, *meeting
            case Route():
                yield self._module.choose_experts, packed
            case Add():
                yield self._module.add, packed

    def _product(self, product: Product, packed: bytes, following: Sequence[Operation]) -> Iterator[_Launch]:
        module, matrices, rows, k = self._module, product.matrices, len(product.out), product.x.shape[1]
        low, inputs, products, factors = places = [[0] * MAX_MATRICES for _ in range(4)]
        for i, matrix in enumerate(matrices):
            low[i] = self._memory(("low", i), rows * len(matrix.update.a)) if matrix.update else 0
        shape, coded = step_shapes.fused_shape(self._gpu, product), step_shapes.trellis_shape(self._gpu, product)
        floats = any(isinstance(matrix.weight, Tensor) for matrix in matrices)
        only_floats = floats and len(matrices) == 1 and matrices[0].bias is matrices[0].update is None
        direct = only_floats and product.gate is product.factor is None
        in_parts = not (direct or shape or (coded and coded.whole))
        if direct:
            products[0] = product.out.data_ptr()
        elif in_parts:
            if product.experts is not None:
                raise Unsupported(f"its experts are too wide or are reordered, or {rows} routed tokens are too many")
            if floats and rows > step_shapes.FLOAT_ROWS:
                raise Unsupported(f"it has float layers in its blocks, and over {step_shapes.FLOAT_ROWS} sequences")
            for i, matrix in enumerate(matrices):
                inputs[i] = self._memory(("inputs", i), rows * shapes.ceil_div(k, BLOCK) * BLOCK // 2)
                factors[i] = self._memory(("factors", i), rows)
                products[i] = self._memory(("products", i), rows * matrix.shape[0])
        both = packed, _WORKSPACE.pack(*(address for addresses in places for address in addresses))
        if any(low):
            yield module.float_product, *both, True
        if floats:
            yield module.float_product, *both, False
        if shape is not None:
            yield module.fused_product, *both, _ahead(following), *shape
        if coded is not None:
            rounded = self._memory("rounded", coded.rounded // 4) if coded.rounded else 0
            yield module.trellis_step_product, *both, _ahead(following), rounded, *coded.launch
        if not in_parts:
            return
        packs = [(i, matrix.weight) for i, matrix in enumerate(matrices) if isinstance(matrix.weight, PackedWeight)]
        affines = [(i, weight) for i, weight in packs if not step_shapes.is_trellis(weight)]
        if affines:
            yield module.open_product, *both
            for i, weight in affines:
                yield from self._multiply(weight, inputs[i], products[i], rows)
        if coded is None and len(affines) < len(packs):
            yield module.trellis_step_narrow, *both
            for i, weight in packs:
                if step_shapes.is_trellis(weight):
                    yield self._tiled(weight, inputs[i], factors[i], products[i], rows, torch.float32)
        yield module.close_product, *both

    def _multiply(self, weight: PackedWeight, x: int, out: int, rows: int) -> Iterator[_Launch]:
        """A layer's own kernel, on arranged float16 x. A GPU without the tiled kernel takes the rows in turns."""
        gpu, n, k, described = self._gpu, weight.layout.out_features, weight.layout.in_features, guard.describe(weight)
        if shapes.decode_rows(gpu, n, k) < rows <= gpu.tiled_rows or rows > step_shapes.ROWS_IN_TURNS:
            yield self._tiled(weight, x, 0, out, rows, torch.float16)
            return
        for row in range(0, rows, shapes.DECODE_ROWS):
            part = x + 2 * row * k, 0, out + 2 * row * n, min(shapes.DECODE_ROWS, rows - row)
            yield self._module.decode, described, *part, 0, 1, *shapes.decode_shape(gpu, n, k), True, _HALF

    def _tiled(self, weight: PackedWeight, x: int, factors: int, out: int, rows: int, dtype: torch.dtype) -> _Launch:
        if rows > self._gpu.tiled_rows:
            raise Unsupported(f"{rows} sequences are more than the fused step takes on this GPU")
        n = weight.layout.out_features
        shape = shapes.tiled_shape(self._gpu, n, weight.layout.in_features, rows)
        partial = self._memory("splits", shape.splits * rows * n) if shape.splits > 1 else 0
        arguments = x, factors, 0, out, partial, rows, 0, 0, shapes.ceil_div(rows, shape.tokens)
        return self._module.tiled, guard.describe(weight), *arguments, *shape, guard.DTYPES[dtype]


def _ahead(following: Sequence[Operation]) -> bytes:
    """The norm, column scales and adapters of the next product."""
    product, tensors = next((each for each in following if isinstance(each, Product)), None), list[Any]()
    if product is not None and product.experts is None:
        tensors = [product.norm.weight] if product.norm else []
        tensors += [matrix.update.a for matrix in product.matrices if matrix.update]
        tensors += [getattr(matrix.weight, "col_scale", None) for matrix in product.matrices]
    ranges = [(each.data_ptr(), each.nbytes) for each in tensors if each is not None]
    addresses, sizes = zip(*ranges + [(0, 0)] * (_RANGES - len(ranges)), strict=True)
    return _AHEAD.pack(*addresses, *sizes)
