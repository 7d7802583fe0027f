"""Before a kind of block is first fused, its output and gradient are compared with those of its own forward pass."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dynquant_hf.blocks.paths import not_failed, raised, record_of
from dynquant_hf.blocks.trained import TrainedBlock, trained_blocks
from dynquant_hf.kernels.step import Unsupported
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.train.block import FusedBlock, block_running, stand_in, unchanged
from dynquant_hf.train.host import HostCheckpoints
from dynquant_hf.train.padding import Tokens
from dynquant_hf.train.stage import saving_in_place

# Rounding in 16 bits gives a few per cent. A layer or a norm in another place gives about 1.
_TOLERANCE = 0.1
_LENGTHS = (8, 5)
# Inputs this small leave the output to what the block adds.
_SIZE = 0.02
_NO_EXTRAS = dict.fromkeys(("use_cache", "output_attentions", "output_hidden_states", "output_router_logits"), False)
_CHECKPOINTED = {
    "training": True,
    "gradient_checkpointing": True,
    "_gradient_checkpointing_func": partial(checkpoint, use_reentrant=False),
}


def compare_new_kinds(forward: Callable[..., Any], decoder: Any, blocks: Sequence[TrainedBlock]) -> None:
    """Raises if one differs. `forward` is the decoder's own, which gives each block its mask and positions."""
    verdicts = record_of(decoder).verdicts
    for index, block in enumerate(blocks):
        if block.kind not in verdicts:
            try:
                verdicts[block.kind] = _compare(forward, decoder, index)
            except torch.OutOfMemoryError:
                raise Unsupported("the GPU had too little memory to check a fused block") from None
            except Exception as error:  # a model's own code can fail in any way on our inputs, and the report says how
                verdicts[block.kind] = raised("checking a fused block", error)
            not_failed(decoder, block.kind)


def _compare(forward: Callable[..., Any], decoder: Any, index: int) -> str:
    errors: list[Tensor] = []
    with torch.inference_mode(False), saving_in_place(), ExitStack() as undo:
        for module in decoder.layers[index].modules():
            undo.enter_context(overriding(module, training=False))
        block = trained_blocks(decoder)[index]
        like = block.norms["input_layernorm"].weight
        shape, generator = (2, len(_LENGTHS), max(_LENGTHS), len(like)), torch.Generator().manual_seed(0)
        x, grad = (_SIZE * torch.randn(shape, generator=generator, device="cpu")).to(like)
        mask = torch.tensor([[at < length for at in range(x.shape[1])] for length in _LENGTHS], device=x.device)

        def both(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            fused = FusedBlock(block, Tokens.find(mask, ()), HostCheckpoints(1), **_CHECKPOINTED)
            results = []
            for call in (block.module, fused):
                output = call(leaf := x.detach().requires_grad_(), *args, **kwargs)
                results.append(torch.stack([output, *torch.autograd.grad(output[mask], leaf, grad[mask])]).detach())
            expected, found = (each[:, mask].float() for each in results)
            # The median passes over a token that rounding sent to another expert.
            errors.append(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median(1).values.max())
            return hidden

        layers = [block_running(each, both if at == index else _skip) for at, each in enumerate(decoder.layers)]
        with torch.enable_grad():
            forward(
                stand_in(decoder, layers=layers, norm=unchanged), inputs_embeds=x, attention_mask=mask, **_NO_EXTRAS
            )
    error = float(errors[0])
    return "" if error <= _TOLERANCE else f"a fused block differs from layers.{index} by {error:.2g}"


def _skip(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return hidden
