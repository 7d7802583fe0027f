"""Keeps our work and the caller's settings apart."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers import PreTrainedModel

_SEED = 0


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Sets aside the caller's autograd mode, autocast, default device and random state."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        torch.default_generator.manual_seed(_SEED)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(_SEED)
        yield


@contextmanager
def at_rest(model: PreTrainedModel) -> Iterator[None]:
    """Frozen, in eval mode, and apart from the caller's random state and autocast."""
    with ExitStack() as restore, isolated(model.device):
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            if parameter.requires_grad:
                restore.callback(parameter.requires_grad_(False).requires_grad_)
        model.eval()
        yield
