"""Runs a decoder's own forward pass over fused blocks, where the model and the call allow it."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from dynquant_hf.blocks.paths import Record, record_of
from dynquant_hf.blocks.trained import FUSED, STOCK, TrainedBlock, check_frozen, is_adapted, trained_blocks
from dynquant_hf.kernels.step import Unsupported
from dynquant_hf.kernels.torch_private import carrying_tangents, dispatch_modes, tracing, transforming
from dynquant_hf.train.block import FusedBlock, block_running, stand_in
from dynquant_hf.train.comparison import compare_new_kinds
from dynquant_hf.train.host import HostCheckpoints
from dynquant_hf.train.padding import Tokens


def is_watched() -> bool:
    """Whether something records the operations that run, and so needs the ordinary ones."""
    return bool(dispatch_modes() or tracing() or transforming() or carrying_tangents())


def decoder_to_call(forward: Callable[..., Any], decoder: Any, given: dict[str, Any], labels: Iterable[Any]) -> Any:
    """What `forward` is to run on with the arguments `given`: a stand-in with fused blocks, or the decoder itself."""
    generates = not torch.is_grad_enabled() and any(given.get(key) is not None for key in ("cache", "past_key_values"))
    inputs = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if generates or inputs is None or not is_adapted(decoder):
        return decoder
    record = record_of(decoder)
    try:
        _check_call(decoder, given)
        blocks = trained_blocks(decoder)
        check_frozen(blocks)
        compare_new_kinds(forward, decoder, blocks)
    except Unsupported as reason:
        record.last_call = STOCK, str(reason)
        return decoder
    record.last_call = FUSED, ""
    # Only a gradient shows what reads the outputs. So padding is skipped only where one will come, and only after one
    # has left the padding out.
    tokens, mask, skips = None, given.get("attention_mask"), record.reads_padding is False
    if _asks(decoder, given, "output_router_logits"):
        maybe_install_capturing_hooks(decoder)  # a stand-in would install them again at every step
        mask = None  # they have a row for every position
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in decoder.layers.parameters())
    if trains and not record.reads_padding and isinstance(mask, Tensor) and mask.shape == inputs.shape[:2]:
        tokens = Tokens.find(mask.to(inputs.device), labels if skips else ())
    hook = partial(_note_reading, record, tokens, skips) if tokens else None
    return stand_in(decoder, layers=_layers(blocks, tokens if skips else None, hook))


def _check_call(decoder: Any, given: dict[str, Any]) -> None:
    if is_watched():
        raise Unsupported("a tracer, a dispatch mode or a torch.func transform was active")
    for name in ("output_attentions", "output_hidden_states"):
        if _asks(decoder, given, name):
            raise Unsupported(f"it ran with {name}")


def _asks(decoder: Any, given: dict[str, Any], option: str) -> bool:
    return bool(given.get(option, getattr(decoder.config, option, False)))


def _layers(blocks: Sequence[TrainedBlock], tokens: Tokens | None, hook: Callable[[Tensor], None] | None) -> list[Any]:
    host = HostCheckpoints(sum(bool(vars(block.module).get("gradient_checkpointing")) for block in blocks))
    calls: list[Callable[..., Tensor]] = [FusedBlock(block, tokens, host) for block in blocks]
    if hook is not None:
        calls[-1] = partial(_with_hook, calls[-1], hook)
    return [block_running(block.module, call) for block, call in zip(blocks, calls, strict=True)]


def _with_hook(call: Callable[..., Tensor], hook: Callable[[Tensor], None], *args: Any, **kwargs: Any) -> Tensor:
    output = call(*args, **kwargs)
    if output.requires_grad:
        output.register_hook(hook)
    return output


def _note_reading(record: Record, tokens: Tokens, were_skipped: bool, grad: Tensor) -> None:
    anywhere, at_padding = tokens.reached_by(grad)
    if anywhere and not record.reads_padding:
        record.reads_padding = at_padding
        if at_padding and were_skipped:
            warnings.warn(
                "The loss now depends on outputs where attention_mask is 0, which it did not in earlier steps. This "
                "step skipped those positions, so its loss and gradients differ from stock PEFT's. Later steps "
                "compute them. If they are padding, leave them out of the loss.",
                stacklevel=1,
            )
