"""Keeps the checkpoints of a step's first blocks in host memory. The copies run beside the blocks' own work."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

#: Checkpoints of this many bytes stay on the GPU.
KEPT_BYTES = 2**31


@dataclass(eq=False)
class _Parked:
    host: Tensor
    #: The checkpoint that the backward pass reads after this one.
    earlier: "_Parked | None"
    #: The original while it is being sent, or the copy that is being fetched.
    on_device: Tensor | None
    stream: Any

    def settle(self) -> Any:
        """Takes the tensor on the device, which is then safe to read and to free."""
        if self.on_device is not None:
            torch.cuda.current_stream(self.stream.device).wait_stream(self.stream)
        tensor, self.on_device = self.on_device, None
        return tensor

    def fetch(self) -> None:
        if self.on_device is None:
            self.on_device = torch.empty_like(self.host, device=self.stream.device)
            self.copy(self.on_device, self.host)

    def copy(self, target: Tensor, source: Tensor) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        with self.stream:
            target.copy_(source, non_blocking=True)

    def __del__(self) -> None:
        self.settle()  # an interrupted step may leave a copy under way


class HostCheckpoints:
    """Serves for one forward pass through so many `blocks`."""

    def __init__(self, blocks: int) -> None:
        self.blocks, self.to_park = blocks, -1
        self._last: _Parked | None = None

    def saving(self, hidden: Tensor) -> AbstractContextManager[Any]:
        """To be entered round each checkpointed block, whose input is `hidden`."""
        if self.to_park < 0:
            self.to_park = self._count(hidden) if hidden.is_cuda else 0
        if self._last is not None:
            self._last.settle()
        if not self.to_park:
            return nullcontext()
        self.to_park, shape = self.to_park - 1, hidden.shape
        return saved_tensors_hooks(lambda each: self._park(each) if each.shape == shape else each.detach(), _read)

    def _count(self, hidden: Tensor) -> int:
        wanted = self.blocks - max(1, KEPT_BYTES // hidden.nbytes)
        if wanted <= 0:
            return 0
        # torch rounds pinned memory up to a power of two, and keeps it for reuse. Each GPU may have such a process.
        pinned = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
        spare = (psutil.virtual_memory().available + pinned) // (2 * torch.cuda.device_count())
        return min(wanted, spare >> (hidden.nbytes - 1).bit_length())

    def _park(self, tensor: Tensor) -> _Parked:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._last = _Parked(host, self._last, tensor.detach(), _copying_stream(tensor.device))
        self._last.copy(host, tensor.detach())
        return self._last


def _read(saved: Tensor | _Parked) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    saved.fetch()
    tensor = saved.settle()
    if saved.earlier is not None:
        saved.earlier.fetch()
    return tensor


@cache
def _copying_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
