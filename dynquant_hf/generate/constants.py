"""Small tensors that a model's code makes from Python values, which a capture cannot copy from the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class HeldConstants(TorchFunctionMode):
    """Makes them on a stream that is not being captured, and keeps them for as long as this object lives."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        super().__init__()
        self.stream, self.held = stream, list[Tensor]()

    def _make(self, *args: Any, **kwargs: Any) -> Tensor:
        with torch.cuda.stream(self.stream):
            self.held.append(torch.tensor(*args, **kwargs))
        return self.held[-1]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.tensor and not isinstance(args[0], Tensor):
            return self._make(*args, **kwargs or {}).clone()  # the model may write to it
        if function is Tensor.__getitem__ and isinstance(args[1], tuple) and args[0].is_cuda:
            index = (self._make(each, device=args[0].device) if isinstance(each, list) else each for each in args[1])
            return args[0][tuple(index)]
        return function(*args, **kwargs or {})
