"""The forward methods of a model that gets an adapter. transformers has no hook round a decoder or its blocks.

Other models of the same classes pass straight through, and so does every call in eval mode or under `torch.compile`.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from dynquant_hf.blocks.trained import is_decoder
from dynquant_hf.generate.loop import is_packed
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.patches.wrap import wrap
from dynquant_hf.train.decoder import decoder_to_call, is_watched
from dynquant_hf.train.loss import causal_loss, kernels_of

#: The labels of the call in progress, which a model does not pass on to its decoder.
_labels: ContextVar[tuple[Any, ...]] = ContextVar("labels", default=())
_seen: set[type] = set()


def install(model: nn.Module) -> None:
    for module in model.modules():
        kind = type(module)
        if isinstance(module, PreTrainedModel) and kind not in _seen:
            _seen.add(kind)
            if is_decoder(module):
                wrap(kind, "forward", _run_decoder)
            elif "labels" in _names(kind.forward):
                wrap(kind, "forward", _run_with_labels)


@cache
def _names(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_names(forward), args, strict=False)) | kwargs


def _run_decoder(original: Callable[..., Any], decoder: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_compiling() and decoder.training:
        decoder = decoder_to_call(original, decoder, _by_name(original, args, kwargs), _labels.get())
    return original(decoder, *args, **kwargs)


def _run_with_labels(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() or not model.training or not is_packed(model):
        return original(model, *args, **kwargs)
    given = _by_name(original, args, kwargs)
    loss = vars(model).get("_loss_function", LOSS_MAPPING.get(getattr(model, "loss_type", None)))
    with ExitStack() as undo:
        undo.callback(_labels.reset, _labels.set((*_labels.get(), given.get("labels"), given.get("shift_labels"))))
        if loss is ForCausalLMLoss and not is_watched():
            undo.enter_context(overriding(model, _loss_function=partial(causal_loss, kernels=kernels_of(model))))
        return original(model, *args, **kwargs)
