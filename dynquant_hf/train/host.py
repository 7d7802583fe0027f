"""Keeps the checkpoints of a step's first blocks in host memory. The copies run beside the blocks' own work."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

#: Checkpoints of this many bytes stay on the GPU.
KEPT_BYTES = 2**31
#: torch keeps pinned memory for reuse at the same size only. Pages of one size serve batches of every length.
PAGE_BYTES = 2**24
_CGROUP_LIMITS = ("/sys/fs/cgroup{}/memory.max", "/sys/fs/cgroup/memory{}/memory.limit_in_bytes")


class _Parked:
    """Only autograd holds one, so the backward pass frees it."""

    #: The original while it is being sent, or the copy that is being fetched.
    on_device: Tensor | None = None

    def __init__(self, tensor: Tensor, earlier: Callable[[], "_Parked | None"]) -> None:
        """`earlier` gives the checkpoint that the backward pass reads after this one."""
        self.shape, self.stream, self.earlier = tensor.shape, _copying_stream(tensor.device), earlier
        size, count = PAGE_BYTES // tensor.element_size(), -(-tensor.nbytes // PAGE_BYTES)
        self.pages = [torch.empty(size, dtype=tensor.dtype, device="cpu", pin_memory=True) for _ in range(count)]
        self._copy(tensor.detach().contiguous(), to_host=True)

    def fetch(self) -> None:
        if self.on_device is None:
            self._copy(torch.empty(self.shape, dtype=self.pages[0].dtype, device=self.stream.device), to_host=False)

    def settle(self) -> Any:
        """Takes the tensor on the device, which is then safe to read and to free."""
        if self.on_device is not None:
            torch.cuda.current_stream(self.stream.device).wait_stream(self.stream)
        tensor, self.on_device = self.on_device, None
        return tensor

    def _copy(self, tensor: Tensor, to_host: bool) -> None:
        self.on_device = tensor
        self.stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(self.stream):
            for part, page in zip(tensor.view(-1).split(len(self.pages[0])), self.pages, strict=True):
                target, source = (page[: len(part)], part) if to_host else (part, page[: len(part)])
                target.copy_(source, non_blocking=True)

    def __del__(self) -> None:
        self.settle()  # an interrupted step may leave a copy under way


class HostCheckpoints:
    """Serves for one forward pass through so many checkpointed `blocks`."""

    def __init__(self, blocks: int) -> None:
        self.blocks, self.to_park = blocks, -1
        self._last: Callable[[], _Parked | None] = lambda: None

    def saving(self, hidden: Tensor) -> AbstractContextManager[Any]:
        """To be entered round each of them, with its input."""
        if self.to_park < 0:
            wanted = self.blocks - max(1, KEPT_BYTES // max(1, hidden.nbytes)) if hidden.is_cuda else 0
            self.to_park = min(wanted, spare_bytes() // (hidden.nbytes + PAGE_BYTES)) if wanted > 0 else 0
        if (last := self._last()) is not None:
            last.settle()
        if not self.to_park:
            return nullcontext()
        self.to_park, shape = self.to_park - 1, hidden.shape
        return saved_tensors_hooks(lambda each: self._park(each) if each.shape == shape else each.detach(), _read)

    def _park(self, tensor: Tensor) -> _Parked:
        self._last = weakref.ref(parked := _Parked(tensor, self._last))
        return parked


def _read(saved: Tensor | _Parked) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    saved.fetch()
    tensor = saved.settle()
    if (earlier := saved.earlier()) is not None:
        earlier.fetch()
    return tensor


def spare_bytes() -> int:
    """Pinned memory may take half of what is free, shared between as many processes as there are GPUs."""
    stats = torch.cuda.host_memory_stats()
    pinned, in_use = (stats.get(f"{kind}_bytes.current", 0) for kind in ("allocated", "active"))
    free = min([psutil.virtual_memory().available, *(each - psutil.Process().memory_info().rss for each in _limits())])
    return max(0, (free + pinned) // (2 * torch.cuda.device_count()) - in_use)


@cache
def _limits() -> list[int]:
    """Those of a container or a batch job, which psutil does not see."""
    listing = Path("/proc/self/cgroup")
    groups = [PurePath(line.split(":", 2)[2]) for line in listing.read_text().splitlines()] if listing.exists() else []
    files = {Path(form.format(each)) for own in groups for each in (own, *own.parents) for form in _CGROUP_LIMITS}
    return [int(text) for file in files if file.is_file() and (text := file.read_text().strip()).isdigit()]


@cache
def _copying_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
