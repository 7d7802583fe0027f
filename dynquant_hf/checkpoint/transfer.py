"""Copies a checkpoint's tensors to a GPU."""

import torch
from torch import Tensor

# Two buffers of this many bytes are pinned. A tensor with under a 32nd of that is not worth their use.
_SLAB_BYTES = 2**25


def moved(weight: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Like `weight.to(device, dtype)`, but several times as fast for a large tensor that goes to a GPU.

    The driver copies ordinary memory in one thread. Here torch's threads fill a pinned slab while the last one is sent.
    """
    is_large = weight.is_cpu and weight.is_contiguous() and weight.nbytes >= _SLAB_BYTES // 32
    if device.type != "cuda" or not is_large or type(weight) is not Tensor or weight.requires_grad:
        return weight.to(device, dtype)
    result = torch.empty_like(weight, device=device, dtype=dtype)
    slabs = (each.view(-1).split(_SLAB_BYTES // result.itemsize) for each in (weight, result))
    with torch.cuda.device(result.device):
        for slab, place in zip(*slabs, strict=True):
            buffer = torch.empty(_SLAB_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            staged = buffer.view(result.dtype)[: len(slab)].copy_(slab)
            # torch keeps whatever it has pinned, so without this wait a slow bus would pin a whole tensor for good.
            torch.cuda.current_stream().synchronize()
            place.copy_(staged, non_blocking=True)
    return result
