"""A CUDA graph that is replayed beside the caller's stream."""

import weakref
from array import array
from collections.abc import Callable
from contextlib import suppress

import torch

from dynquant_hf.kernels.cuda.backend import opened


class Graph:
    """Holds the work that `queue` puts on `stream`, which is not run meanwhile."""

    def __init__(self, stream: torch.cuda.Stream, queue: Callable[[], object]) -> None:
        module, gpu = opened(stream.device)
        handle = array("Q", [0])
        module.begin_graph(gpu.index, stream.cuda_stream)
        try:
            queue()
        except BaseException:
            with suppress(RuntimeError):  # what broke the capture says more than its end would
                module.end_graph(handle.buffer_info()[0], gpu.index, stream.cuda_stream)
                module.free_graph(handle[0], gpu.index)
            raise
        module.end_graph(handle.buffer_info()[0], gpu.index, stream.cuda_stream)
        weakref.finalize(self, module.free_graph, handle[0], gpu.index).atexit = False
        self._module, self._handle, self._device = module, handle[0], gpu.index
        self._stream = torch.cuda.Stream(stream.device)
        self._stream.wait_stream(torch.cuda.current_stream(gpu.index))

    def start(self, first: Callable[[], object] | None = None) -> None:
        """Replay it after what the current stream holds now. That stream goes on, and may be waited for alone.

        `first` queues work that need only wait for the replay before.
        """
        if first:
            with torch.cuda.stream(self._stream):
                first()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._module.replay_graph(self._handle, self._device, self._stream.cuda_stream)

    def join(self) -> None:
        """Make the current stream wait for the replay. Call this before its memory is read, changed or freed."""
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
