"""A decode step as one native call. csrc/cpu/kernels/step holds its kernels."""

import struct
from collections.abc import Sequence
from typing import cast

import torch

from dynquant_hf.kernels import registry
from dynquant_hf.kernels.cpu.backend import CpuBackend
from dynquant_hf.kernels.step import Add, Attend, Operation, Product, Route, Unsupported
from dynquant_hf.kernels.step_structs import Packer

# `Operation` in csrc/cpu/paths.h: a kind, and a structure that is padded to the largest.
_OPERATION = struct.Struct("q536s")
_KINDS = {Product: 0, Attend: 1, Route: 2, Add: 3}


class CpuStep:
    #: A step is over when `start` returns.
    overlaps = False

    def __init__(self, operations: Sequence[Operation], device: torch.device, steps: int) -> None:
        backend = cast(CpuBackend, registry.backends()["cpu"])
        if refusal := backend.refusal(device):
            raise Unsupported(f"the cpu backend cannot run: {refusal}")
        pack = Packer(device, steps)
        packed = b"".join(_OPERATION.pack(_KINDS[type(operation)], pack(operation)) for operation in operations)
        # The operations own the memory that the structures point to.
        self._operations, self._steps, self._backend = tuple(operations), steps, backend
        self._packed = torch.frombuffer(bytearray(packed), dtype=torch.int64)

    def start(self, step: int) -> None:
        if not 0 <= step < self._steps:
            raise IndexError(f"The cache has room for {self._steps} steps, so there is no step {step}.")
        self._backend.run_step(self._packed, len(self._operations), step)

    def join(self) -> None:
        """There is nothing to wait for."""
