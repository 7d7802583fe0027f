"""Running a model on sample inputs, and comparing what it predicts."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from dynquant_hf.kernels.backend import has_fast_bfloat16

_HELD_OUT_TOKENS = 1024
#: The most logits to compute in one call. With a large vocabulary they are most of a probe's memory.
LOGITS_AT_ONCE = 2**24
# What runs inside a model's forward and backward passes, and is ours to get right.
_OWN_CODE = ("dynquant_hf.kernels", "dynquant_hf.calibrate.recorder", "dynquant_hf.calibrate.statistics")

#: The tensors of one call, by the names of their arguments.
Batch = dict[str, Tensor]


class ProbeError(Exception):
    """This model cannot be probed; the message says why."""


class NotFinite(ProbeError):
    """The model ran, and gave NaN or infinity."""


@contextmanager
def running_foreign_code() -> Iterator[None]:
    """Goes round a call of the model and nothing else. Its code can fail in any way on input that it was not made for.

    A failure of our kernels or hooks inside that call stays the error that it is.
    """
    try:
        yield
    except (ProbeError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.startswith(_OWN_CODE) for module in modules):
            raise
        raise ProbeError(f"running it raised {error!r:.300}") from None


def quick_products(device: torch.device) -> AbstractContextManager[None]:
    """bfloat16 for a float32 model on a CPU that has it. Its rounding is small beside a packed weight's."""
    return torch.autocast("cpu", torch.bfloat16, enabled=device.type == "cpu" and has_fast_bfloat16(device))


def batches(sequences: Iterable[Tensor], tokens: int) -> list[Tensor]:
    """Sequences of equal length stacked, so that nothing is ever padded."""
    by_length: dict[int, list[Tensor]] = {}
    for ids in sequences:
        by_length.setdefault(len(ids), []).append(ids)
    return [part for length, same in by_length.items() for part in torch.stack(same).split(max(1, tokens // length))]


def hold_out(sequences: list[Tensor], first: int | None = None) -> tuple[list[Tensor], list[Tensor]]:
    """Text to fit to, and text to judge the result by: the `first` few sequences, or else up to the last eighth."""
    if first is not None:
        return sequences[first:] or sequences, sequences[:first]  # a lone sequence serves for both
    if len(sequences) == 1:
        return [sequences[0][: len(sequences[0]) * 7 // 8]], [sequences[0][len(sequences[0]) * 7 // 8 :]]
    room, count = min(_HELD_OUT_TOKENS, sum(map(len, sequences)) // 8) - len(sequences[-1]), 1
    while (room := room - len(sequences[-1 - count])) >= 0:
        count += 1
    return sequences[:-count], sequences[-count:]


def as_batch(ids: Tensor) -> Batch:
    """The mask says that padding tokens in `ids` are meant."""
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def predict(model: nn.Module, ids: Tensor) -> Tensor:
    """A decoder's logits."""
    return model(**as_batch(ids), use_cache=False).logits


def kl_divergence(reference: Sequence[Tensor], other: Sequence[Tensor]) -> float:
    """KL(reference ‖ other) in nats, averaged over all positions of two lists of logits `[..., classes]`."""
    total = 0.0
    for pair in zip(reference, other, strict=True):
        wanted, found = (logits.float().log_softmax(-1) for logits in pair)
        total += float(torch.where(wanted > -torch.inf, wanted.exp() * (wanted - found), 0).sum())
    return total / sum(logits.shape[:-1].numel() for logits in reference)
