"""Keeps torch's attention from planning afresh for each prompt."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_users: list[object] = []


@contextmanager
def without_cudnn_attention(device: torch.device) -> Iterator[None]:
    """cuDNN builds a plan for every new length, which takes longer than a whole prompt does with torch's other kernels.

    The switch is one for the process, so the last of several threads puts it back.
    """
    switches = torch.backends.cuda
    with _lock:
        others = switches.flash_sdp_enabled() and switches.mem_efficient_sdp_enabled()
        if applies := device.type == "cuda" and others and (bool(_users) or switches.cudnn_sdp_enabled()):
            _users.append(device)
            switches.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _lock:
            if applies:
                _users.pop()
                switches.enable_cudnn_sdp(not _users)
