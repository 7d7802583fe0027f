"""Which path a model's decode steps take, and why no faster one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from dynquant_hf.blocks.obstacles import native_device
from dynquant_hf.blocks.recognise import recognise
from dynquant_hf.blocks.structure import Decoder
from dynquant_hf.kernels.step import Unsupported

FUSED, CAPTURED, PLAIN = "fused step", "captured forward", "plain forward"


@dataclass
class Record:
    """What has been learned of one model. It holds no tensor, and is kept apart so that no copy has it."""

    #: For each structure that has been compared with the plain path, how it differed; "" if it agreed.
    verdicts: dict[object, str] = field(default_factory=dict)
    #: The path of the last call, and the reason for it.
    last_call: tuple[str, str] | None = None
    #: Whether the loss depends on the outputs at padding; None until a backward pass has shown it.
    reads_padding: bool | None = None


_records: WeakKeyDictionary[nn.Module, Record] = WeakKeyDictionary()


def record_of(model: nn.Module) -> Record:
    return _records.setdefault(model, Record())


def raised(action: str, error: Exception) -> str:
    return f"{action} raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


@contextmanager
def reading_structure() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:  # a model's own code may lack anything that is usual
        raise Unsupported(raised("reading its structure", error)) from None


def fused_decoder(model: Any, device: torch.device) -> tuple[Decoder, object]:
    """The decoder, and the key of its verdict. Raises if it is not recognised or has failed its comparison."""
    with reading_structure():
        decoder = recognise(model)
    return decoder, not_failed(model, (FUSED, device, model.dtype, decoder.signature))


def capturable(model: Any, device: torch.device) -> object:
    """The key of the verdict on capturing the model's own forward pass. Raises if that is ruled out."""
    if device.type != "cuda":
        raise Unsupported("the other fast path needs a GPU")
    if not model._can_compile_fullgraph:
        raise Unsupported("it does not take a static cache")
    kinds = tuple(type(module).forward for module in model.modules())
    return not_failed(model, (CAPTURED, device, model.dtype, model.config._attn_implementation, kinds))


def not_failed(model: nn.Module, key: object) -> object:
    if verdict := record_of(model).verdicts.get(key):
        raise Unsupported(verdict)
    return key


def describe_path(model: Any) -> str:
    """The path that an ordinary call of `generate` would take now, and that of the last call if it was another."""
    if not getattr(model, "can_generate", lambda: False)():
        return f"{PLAIN}, because {type(model).__name__} does not generate"
    path, reasons = PLAIN, []
    try:
        device = native_device(model)
        try:
            fused_decoder(model, device)
            path = FUSED
        except Unsupported as reason:
            reasons.append(str(reason))
            capturable(model, device)
            path = CAPTURED
    except Unsupported as reason:
        reasons.append(str(reason))
    now, last = f"{path}, because {', and '.join(reasons)}" if reasons else path, record_of(model).last_call
    return (
        f"{now}; the last call took the {last[0]}, because {last[1]}" if last and last[0] != path and last[1] else now
    )
