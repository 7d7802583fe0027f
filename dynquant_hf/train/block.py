"""A fused block. The block's and the attention's own code runs, on shallow copies whose layers are stages.

So positions, masks, windows, residuals and the attention implementation stay the model's, and the model is not changed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from dynquant_hf.blocks.trained import GatedMlp, TrainedBlock
from dynquant_hf.train.elementwise import gated, lone_norm, normalise
from dynquant_hf.train.nodes import run_in_pieces, run_stage
from dynquant_hf.train.padding import Tokens
from dynquant_hf.train.stage import Precision, Stage

#: With checkpointing, an MLP works on about this many gated values at a time: 8192 tokens of Llama-3-8B.
PIECE = 8192 * 14336


def stand_in(module: nn.Module, **attributes: Any) -> Any:
    """A shallow copy, in which `attributes` hide the module's own and its children of those names."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    if "forward" not in attributes:
        vars(copy).pop("forward", None)  # it would be bound to the original
    return copy


def block_running(module: nn.Module, call: Callable[..., Tensor]) -> Any:
    """What a decoder calls in place of the block `module`. Checkpointing is left to `call`."""
    return stand_in(module, forward=call, gradient_checkpointing=False)


def unchanged(x: Tensor) -> Tensor:
    return x


class FusedBlock:
    """Serves for one call of the block, and for the repeat of that call that checkpointing makes."""

    def __init__(self, block: TrainedBlock, tokens: Tokens | None, **settings: Any) -> None:
        """`settings` replace attributes of the block's module."""
        self.block, self.tokens, self.settings = block, tokens, settings
        self.is_checkpointed = self.has_returned = False

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        block, tokens = self.block, self.tokens
        self.precision = Precision.of(hidden)
        parts: dict[str, Any] = {name: lone_norm(norm) for name, norm in block.norms.items()}
        parts |= {"input_layernorm": unchanged, "self_attn": self._attend} | self.settings
        if block.mlp is not None:
            parts |= {block.before_mlp: unchanged, "mlp": partial(self._feed, block.mlp)}
        own = parts.get("_gradient_checkpointing_func") or vars(block.module).get("_gradient_checkpointing_func")
        module = stand_in(block.module, **parts | {"_gradient_checkpointing_func": partial(self._checkpoint, own)})
        if tokens is None:
            return module(hidden, *args, **kwargs)
        return tokens.update(hidden, module(tokens.pick(hidden)[None], *args, **kwargs)[0])

    def _checkpoint(self, own: Callable[..., Tensor], *args: Any) -> Tensor:
        self.is_checkpointed = True
        output = own(*args)
        self.has_returned = True
        return output

    def _attend(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        block, tokens, shape = self.block, self.tokens, hidden_states.shape[:-1]
        first = partial(normalise, block.norms["input_layernorm"])
        projected = run_stage(Stage(first, [*block.projections.values()], self.precision), hidden_states.flatten(0, 1))
        padded = [tokens.pad(each) if tokens else each.unflatten(0, shape) for each in projected]
        del projected

        def project(attended: Tensor) -> Tensor:
            rows = tokens.pick(attended) if tokens else attended.flatten(0, 1)
            return run_stage(Stage(unchanged, [block.output], self.precision), rows)[0].unflatten(0, shape)

        attention = block.module.self_attn
        parts = {name: lone_norm(norm) for name, norm in block.norms.items() if name in attention._modules}
        parts |= {name: partial(_given, each) for name, each in zip(block.projections, padded, strict=True)}
        # The attention reads only the shape of its input.
        blank = hidden_states.detach()[:1, :1].expand(*padded[0].shape[:-1], -1)
        return stand_in(attention, o_proj=project, **parts)(blank, *args, **kwargs)

    def _feed(self, mlp: GatedMlp, hidden: Tensor) -> Tensor:
        block, x = self.block, hidden.flatten(0, 1)
        inner = Stage(partial(normalise, block.norms[block.before_mlp]), mlp.inner, self.precision)
        outer = Stage(partial(gated, mlp.gate), [mlp.output], self.precision)
        # A repeat serves only the backward pass, which does not read what is merely added to the block's output.
        values = not self.has_returned or "post_feedforward_layernorm" in block.norms
        pieces = -(-len(x) * mlp.output.base.in_features // PIECE)
        if self.is_checkpointed and pieces > 1:
            output = run_in_pieces(inner, outer, x, -(-len(x) // pieces), values)
        else:
            (output,) = run_stage(outer, *run_stage(inner, x), values=values)
        return output.unflatten(0, hidden.shape[:-1])


def _given(result: Tensor, _: Tensor) -> Tensor:
    return result
