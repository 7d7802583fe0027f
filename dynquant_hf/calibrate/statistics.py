"""Per-channel second moments of each layer's inputs and output gradients."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.nn import QuantExperts
from dynquant_hf.nn.target import Target
from dynquant_hf.solve.coupling import Coupling

# An expert's own tokens are blended with this many tokens' worth of its bank's average.
_PRIOR_TOKENS = 8


@dataclass(frozen=True)
class LayerStatistics:
    """An error `ΔW` costs the loss about `Σ outputs[e·N + n] · inputs[e, k] · ΔW[e, n, k]²`."""

    inputs: Tensor  # [E, K]: E[x²]
    outputs: Tensor  # [E * N]: E[δ²]
    #: How many times more the output at a sequence's first token matters than that at another.
    first_token: float = 1.0
    #: Measured only where error feedback follows.
    coupling: Coupling | None = None

    @property
    def cost(self) -> Tensor:
        """Of an error of 1 in every weight."""
        return self.inputs.sum(1) @ self.outputs.view(len(self.inputs), -1).sum(1)

    def narrowed(self) -> "LayerStatistics":
        """As a recipe keeps them. A probe's noise is far above bfloat16's rounding."""
        return LayerStatistics(self.inputs.bfloat16(), self.outputs.bfloat16(), self.first_token)

    def rounded(self) -> "LayerStatistics":
        """In float32, with the values that a recipe keeps."""
        return replace(self, inputs=self.inputs.bfloat16().float(), outputs=self.outputs.bfloat16().float())

    def merged(self, other: "LayerStatistics") -> "LayerStatistics":
        """For one matrix with two uses: the product of two factors that has the sum's row and column totals."""
        inputs = self.inputs * self.outputs.sum() + other.inputs * other.outputs.sum()
        outputs = self.outputs * self.inputs.sum() + other.outputs * other.inputs.sum()
        return LayerStatistics(inputs, outputs / outputs.sum())


Statistics = dict[str, LayerStatistics]


def by_target(found: Statistics, targets: list[Target]) -> Statistics:
    """From the statistics of modules to those of weights, which tied modules share."""
    uses = {target.name: [found[name] for name in (target.name, *target.tied) if name in found] for target in targets}
    return {name: reduce(LayerStatistics.merged, measured) for name, measured in uses.items() if measured}


class Recorder:
    """Sums one layer's squares over forward and backward passes."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.sums: dict[str, Tensor] = {}

    def record(self, args: tuple[Any, ...], output: Tensor, mask: Tensor | None = None) -> None:
        """Count a call when its gradient arrives, so that activation checkpointing cannot count it twice.

        `mask` is False at padding; it applies if it has an entry for each of the call's tokens.
        """
        if not args or not output.numel():
            return
        is_bank = isinstance(self.layer, QuantExperts)
        tokens = len(output) if is_bank else output.numel() // output.shape[-1]
        real = output.new_ones(tokens, dtype=torch.float32)
        if mask is not None and (mask.numel() == tokens or (is_bank and not tokens % mask.numel())):
            real = mask.flatten().repeat_interleave(tokens // mask.numel()).to(real)
        # Rows of weights on tokens. Products with them, unlike index_add, are deterministic on a GPU.
        over_inputs = over_outputs = real[None]
        sums = {"tokens": real.sum(), "inputs": real.new_zeros(1, 0)}
        if isinstance(self.layer, QuantExperts):
            route = args[1][..., None] == torch.arange(self.layer.layout.experts, device=real.device)
            route = route * real[:, None, None]
            over_inputs, over_outputs, sums["routed"] = route.sum(1).T, route.flatten(0, 1).T, route.sum((0, 1))
        if not isinstance(self.layer, nn.Embedding):
            sums["inputs"] = _summed_squares(over_inputs, args[0])
        output.register_hook(lambda grad: self.add(sums | {"outputs": _summed_squares(over_outputs, grad)}))

    def add(self, sums: dict[str, Tensor], output_scale: float = 1.0) -> None:
        for name, value in sums.items():
            value = value * output_scale if name == "outputs" else value
            self.sums[name] = self.sums[name] + value if name in self.sums else value

    def statistics(self, total_tokens: int) -> LayerStatistics | None:
        """None if the loss did not depend on this layer."""
        if "outputs" not in self.sums or not self.sums["outputs"].any():
            return None
        outputs = self.sums["outputs"].cpu() / total_tokens
        if isinstance(self.layer, nn.Embedding):
            # A table's columns are its outputs. Any row may be looked up: a short probe sees too few to say which.
            rows = self.layer.num_embeddings
            return LayerStatistics(outputs, outputs.new_full((rows,), 1 / rows))
        inputs = self.sums["inputs"].cpu()
        if "routed" not in self.sums:
            return LayerStatistics(inputs / float(self.sums["tokens"]), outputs[0])
        routed = self.sums["routed"].cpu()[:, None]

        def blended(sums: Tensor) -> Tensor:
            return (sums + _PRIOR_TOKENS * sums.sum(0) / routed.sum()) / (routed + _PRIOR_TOKENS)

        share = (routed + _PRIOR_TOKENS) / (routed + _PRIOR_TOKENS).sum()
        return LayerStatistics(blended(inputs), (blended(outputs) * share * routed.sum()).flatten())


def _summed_squares(weights: Tensor, values: Tensor) -> Tensor:
    with torch.autocast(values.device.type, enabled=False):
        return weights @ values.detach().reshape(-1, values.shape[-1]).float().square()
