"""How a Triton program is started, and the shapes of the work that each one is given."""

import importlib
import threading
from contextlib import AbstractContextManager
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynquant_hf.format import Layout

_interpreter = threading.Lock()


class Tile(NamedTuple):
    """One program's rows and blocks of 32 columns. Tuning them at run time would cost minutes and repeatability."""

    rows: int
    blocks: int
    warps: int
    stages: int = 1


def matvec_tile(layout: Layout) -> Tile:
    """More rows share the work on the input, and fewer make more programs. The limits were timed on an H100."""
    n, warps = layout.out_features, 4 if layout.blocks > 64 else 2 if layout.blocks > 32 else 1
    if n >= 8192:
        rows, warps = 8, min(warps, 2)
    elif n >= 4096:
        rows = 16 if layout.blocks <= 128 and layout.bits <= 4 else 8
    else:
        rows = 4 if n >= 2048 else 2
    return Tile(rows, 32 * warps, warps)


def matmul_tile(layout: Layout) -> Tile:
    return Tile(32, 4, 2, stages=3) if layout.out_features >= 8192 else Tile(16, 8, 2, stages=3)


def dequantize_tile(layout: Layout) -> Tile:
    return Tile(4, 32, 4)


def unrotate_tile(layout: Layout) -> Tile:
    """For the `dequantize` of trellis weights, whose blocks are those of one Hadamard transform."""
    return Tile(16, 8, 4)


@cache
def programs(file: str) -> ModuleType:
    """A file of programs. Importing one imports Triton, which may be missing."""
    return importlib.import_module(f"dynquant_hf.kernels.triton.{file}")


class Launch(NamedTuple):
    """Some instances of a program, with the arguments that come last and are the same in each call."""

    program: Any
    instances: int
    fixed: tuple[Any, ...]
    warps: int
    stages: int = 1

    def __call__(self, out: Tensor, *own: Any) -> Any:
        """Returns the compiled program, or None from the interpreter, which also allows only one thread at a time."""
        # Triton 3.10 stops fusing multiplies with adds unless it is asked to.
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        scope: AbstractContextManager[Any]
        scope = _interpreter if out.is_cpu else torch.accelerator.device_index(out.device.index)
        with scope:
            return self.program[(self.instances,)](out, *own, *self.fixed, **options)


class Repeated:
    """A launch that goes straight to its compiled program, past Triton's costly inspection of arguments.

    Its own arguments are aligned tensors or None, and those with the same `key` have the same dtypes.
    """

    def __init__(self, launch: Launch, device: torch.device) -> None:
        self.launch, self.index = launch, device.index
        self.fixed = [value.data_ptr() if isinstance(value, Tensor) else value for value in launch.fixed]
        self.launchers: dict[object, Any] = {}

    def __call__(self, key: object, *own: Any) -> None:
        if key in self.launchers and torch.accelerator.current_device_index() == self.index:
            self.launchers[key](*[None if tensor is None else tensor.data_ptr() for tensor in own], *self.fixed)
        elif (compiled := self.launch(*own)) is not None:
            self.launchers[key] = compiled[self.launch.instances, 1, 1]
