"""The probe's statistics, in which a token's input and its gradient are weighed by each other.

An error in one weight costs `E[δ²·x²]`, which `E[δ²]·E[x²]` can miss by a factor of fifty: a sequence's first token
has huge inputs and small gradients in some layers, and the reverse in others. The row and column totals of the true
cost are measured here. That keeps every input until its gradient arrives, which training could not afford.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.calibrate.statistics import LayerStatistics, Recorder
from dynquant_hf.nn import QuantExperts


class JointRecorder(Recorder):
    #: Of the batch in progress: sequences, and tokens in each.
    shape: tuple[int, ...] = (0, 0)

    def record(self, args: tuple[Any, ...], output: Tensor, mask: Tensor | None = None) -> None:
        if isinstance(self.layer, nn.Embedding):
            super().record(args, output, mask)
        elif args and output.numel():
            output.register_hook(partial(self._count, args[0].detach(), args[1:]))

    def _count(self, x: Tensor, rest: tuple[Any, ...], grad: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1]).float().square()
        grad = grad.reshape(len(x), -1, grad.shape[-1]).float().square()  # [rows, slots, N]
        size, stake, sums = x.mean(1), grad.sum(2), {}
        route = x.new_ones(len(x), 1, 1)
        if isinstance(self.layer, QuantExperts):
            # Products with a one-hot matrix, unlike index_add, are deterministic on a GPU.
            route = (rest[0][..., None] == torch.arange(self.layer.layout.experts, device=x.device)).float()
            sums["routed"] = route.sum((0, 1))
        with torch.autocast(x.device.type, enabled=False):
            sums["inputs"] = (route * stake[..., None]).sum(1).T @ x
            sums["outputs"] = (route * size[:, None, None]).flatten(0, 1).T @ grad.flatten(0, 1)
        sums["tokens"] = x.new_ones(())
        if self.shape[1] > 1 and not stake.numel() % (self.shape[0] * self.shape[1]):
            by_position = stake.reshape(*self.shape, -1).sum((0, 2))
            sums["positions"] = torch.stack([by_position[0], by_position[1:].mean()])
        self.add(sums)

    def statistics(self, total_tokens: int) -> LayerStatistics | None:
        found = super().statistics(total_tokens)
        if found is None or isinstance(self.layer, nn.Embedding):
            return found
        first, later = self.sums["positions"].tolist() if "positions" in self.sums else (1, 1)
        inputs = found.inputs / found.inputs.mean(1, keepdim=True).clamp(min=1e-38)
        return replace(found, inputs=inputs, first_token=first / later if later > 0 else 1.0)
