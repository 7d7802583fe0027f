"""Per-channel second moments of each layer's inputs and output gradients."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.nn import QuantExperts

# An expert's own tokens are blended with this many tokens' worth of its bank's average.
_PRIOR_TOKENS = 8


@dataclass(frozen=True)
class LayerStatistics:
    """An error `ΔW` costs the loss about `Σ outputs[e·N + n] · inputs[e, k] · ΔW[e, n, k]²`."""

    inputs: Tensor  # [E, K]: E[x²]
    outputs: Tensor  # [E * N]: E[δ²]

    def merged(self, other: "LayerStatistics") -> "LayerStatistics":
        """For one matrix with two uses: the product of two factors that has the sum's row and column totals."""
        inputs = self.inputs * self.outputs.sum() + other.inputs * other.outputs.sum()
        outputs = self.outputs * self.inputs.sum() + other.outputs * other.inputs.sum()
        return LayerStatistics(inputs, outputs / outputs.sum())


class Recorder:
    """Sums one layer's squares over forward and backward passes."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.tokens = 0
        self.sums: dict[str, Tensor] = {}

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        """A forward hook."""
        if not args or not output.numel():
            return None
        if not output.requires_grad:  # nothing is trainable, so the graph starts here
            output = output.detach().requires_grad_().clone()
        x = args[0].detach()
        if isinstance(layer, QuantExperts):
            # Products with a one-hot matrix, because index_add is not deterministic on a GPU.
            route = (args[1][..., None] == torch.arange(layer.layout.experts, device=x.device)).float()
            self._add("routed", route.sum((0, 1)))
            self._add("inputs", route.sum(1).T @ x.float().square())
            output.register_hook(lambda grad: self._add("outputs", route.flatten(0, 1).T @ _squares(grad)))
        else:
            if not isinstance(layer, nn.Embedding):
                self._add("inputs", _squares(x).sum(0, keepdim=True))
            output.register_hook(lambda grad: self._add("outputs", _squares(grad).sum(0, keepdim=True)))
        self.tokens += output.numel() // output.shape[-1]
        return output

    def _add(self, name: str, value: Tensor) -> None:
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
            return LayerStatistics(inputs / self.tokens, outputs[0])
        routed = self.sums["routed"].cpu()[:, None]

        def blended(sums: Tensor) -> Tensor:
            return (sums + _PRIOR_TOKENS * sums.sum(0) / routed.sum()) / (routed + _PRIOR_TOKENS)

        share = (routed + _PRIOR_TOKENS) / (routed + _PRIOR_TOKENS).sum()
        return LayerStatistics(blended(inputs), (blended(outputs) * share * routed.sum()).flatten())


def _squares(values: Tensor) -> Tensor:
    return values.detach().reshape(-1, values.shape[-1]).float().square()
