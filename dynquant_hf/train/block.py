"""A fused block. The block's and the attention's own code runs, on shallow copies whose layers are stages.

So positions, masks, windows, residuals and the attention implementation stay the model's, and the model is not changed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from dynquant_hf.blocks.trained import GatedMlp, Linear, TrainedBlock
from dynquant_hf.train import frozen
from dynquant_hf.train.host import HostCheckpoints
from dynquant_hf.train.joined import JoinedStage, can_join
from dynquant_hf.train.nodes import Mlp, run_mlp, run_stage
from dynquant_hf.train.norms import lone_norm
from dynquant_hf.train.padding import Tokens
from dynquant_hf.train.rotary import attention_code
from dynquant_hf.train.stage import First, Precision, Stage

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

    def __init__(self, block: TrainedBlock, tokens: Tokens | None, host: HostCheckpoints, **settings: Any) -> None:
        """`settings` replace attributes of the block's module."""
        self.block, self.tokens, self.host, self.settings = block, tokens, host, settings
        self.is_checkpointed = self.has_returned = False

    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        block, tokens, norms = self.block, self.tokens, self.block.norms
        self.precision, self.kernels = Precision.of(hidden), frozen.kernels_for(block.linears, hidden)
        (self.projections,) = self._stages((norms["input_layernorm"], [*block.projections.values()]))
        (self.output,) = self._stages((None, [block.output]))
        self.norms = {name: partial(lone_norm, norm, self.kernels) for name, norm in norms.items()}
        parts: dict[str, Any] = self.norms | {"input_layernorm": unchanged, "self_attn": self._attend} | self.settings
        if (mlp := block.mlp) is not None:
            inner, outer = self._stages((norms[block.before_mlp], mlp.inner), (mlp.gate, [mlp.output]))
            parts |= {block.before_mlp: unchanged, "mlp": partial(self._feed, mlp, inner, outer)}
        own: Any = parts.get("_gradient_checkpointing_func") or vars(block.module).get("_gradient_checkpointing_func")
        module = stand_in(block.module, **parts | {"_gradient_checkpointing_func": partial(self._checkpoint, own)})
        if tokens is None:
            return module(hidden, *args, **kwargs)
        if tokens.is_causal_without(
            kwargs.get("attention_mask"), block.module.self_attn, kwargs, self.precision.layers
        ):
            kwargs["attention_mask"] = None
        return tokens.update(hidden, module(tokens.pick(hidden)[None], *args, **kwargs)[0])

    def _stages(self, *parts: tuple[First, Sequence[Linear]]) -> Sequence[Stage]:
        """Each feeds the next, so they are all of one kind."""
        kernels, precision = self.kernels, self.precision
        if kernels is not None and all(can_join(*part, precision, kernels) for part in parts):
            return [JoinedStage(*part, precision, kernels, feeds=part is not parts[-1]) for part in parts]
        return [Stage(*part, precision) for part in parts]

    def _checkpoint(self, own: Callable[..., Tensor], function: Any, hidden: Tensor, *args: Any) -> Tensor:
        self.is_checkpointed = True
        with self.host.saving(hidden):
            output = own(function, hidden, *args)
        self.has_returned = True
        return output

    def _attend(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        block, tokens, attention = self.block, self.tokens, self.block.module.self_attn
        projected = run_stage(self.projections, hidden_states)
        if tokens:
            projected = tuple(tokens.pad(each.flatten(0, 1)) for each in projected)
        elif not self.is_checkpointed:  # the attention saves the values, which must not keep a joined output alive
            projected = (*projected[:-1], projected[-1].contiguous())

        def project(attended: Tensor) -> Tensor:
            return run_stage(self.output, tokens.pick(attended)[None] if tokens else attended)[0]

        parts = {name: norm for name, norm in self.norms.items() if name in attention._modules}
        parts |= {name: partial(_given, each) for name, each in zip(block.projections, projected, strict=True)}
        # The attention reads only the shape of its input.
        blank = hidden_states.detach()[:1, :1].expand(*tokens.shape, -1) if tokens else hidden_states
        forward = attention_code(block.module, self.kernels)
        return forward(stand_in(attention, o_proj=project, **parts), blank, *args, **kwargs)

    def _feed(self, mlp: GatedMlp, inner: Stage, outer: Stage, hidden: Tensor) -> Tensor:
        count, is_normed = hidden.shape[:-1].numel(), "post_feedforward_layernorm" in self.block.norms
        pieces = -(-count * mlp.output.base.in_features // PIECE)
        if not self.is_checkpointed or (is_normed and pieces == 1):
            return run_mlp(Mlp(inner, outer), hidden)
        # A repeat serves only the backward pass, which does not read what is merely added to the block's output.
        return run_mlp(Mlp(inner, outer, -(-count // pieces), values=is_normed or not self.has_returned), hidden)


def _given(result: Tensor, _: Tensor) -> Tensor:
    return result
