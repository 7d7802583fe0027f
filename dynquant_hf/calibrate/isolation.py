"""Keeps our work and the caller's settings apart."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

# By name, because transformers swaps the functions of `torch.nn.init` for its own while it initialises a model.
_DRAWS = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "rand_like", "randn_like"),
    *("randint_like", "normal_", "uniform_", "kaiming_uniform_", "random_", "bernoulli_", "exponential_"),
}


class PrivateRandomness(TorchFunctionMode):
    """Inside, a model's own code draws from generators with a fixed seed, in this thread alone.

    The global generators are shared by all threads, so they must be neither seeded nor restored.
    """

    def __init__(self) -> None:
        super().__init__()
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _DRAWS and kwargs.get("generator") is None:
            given = (each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
            device = torch.device(kwargs.get("device") or next(given, torch.get_default_device()))
            if device.type != "meta":
                if device not in self.generators:
                    self.generators[device] = torch.Generator(device).manual_seed(0)
                kwargs = kwargs | {"generator": self.generators[device]}
        return func(*args, **kwargs)


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Sets aside the caller's autograd mode and autocast."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def at_rest(model: PreTrainedModel) -> Iterator[None]:
    """Frozen, in eval mode, and apart from the caller's autocast."""
    with ExitStack() as restore, isolated(model.device):
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        for parameter in model.parameters():
            if parameter.requires_grad:
                restore.callback(parameter.requires_grad_(False).requires_grad_)
        model.eval()
        yield
