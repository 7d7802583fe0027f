"""The probe's statistics, in which a token's input and its gradient are weighed by each other.

An error in one weight costs `E[δ²·x²]`, which `E[δ²]·E[x²]` can miss by a factor of fifty: a sequence's first token
has huge inputs and small gradients in some layers, and the reverse in others. The row and column totals of the true
cost are measured here. That keeps every input until its gradient arrives, which training could not afford.

Costs have a heavy tail: one token on the brink of becoming an attention sink can outweigh thousands. So the costliest
tokens are capped, and first tokens, which are rightly costly, are compared only with each other.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.calibrate.statistics import LayerStatistics, Recorder
from dynquant_hf.nn import QuantExperts
from dynquant_hf.solve.coupling import RUN, couple_rows, gradient_products

# The quantiles of cost at which first tokens and later ones are capped.
_FIRST_CAP, _LATER_CAP = 0.7, 0.99
# How many first tokens are kept, to stand for all.
_FIRST_TOKENS = 32


class _Tap(torch.autograd.Function):
    """Calls `count(grad, *inputs)` on the way back. Saved tensors, unlike a hook's, are dropped by checkpointing."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, count: Callable[..., None], *inputs: Tensor) -> Tensor:
        ctx.count = count
        ctx.save_for_backward(*(each.clone() for each in inputs))  # the model may change them in place
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.count(grad, *(inputs := ctx.saved_tensors))
        return grad, None, *(None for _ in inputs)


class JointRecorder(Recorder):
    #: Of the batch in progress: sequences, and tokens in each. With None, a layer's own input shows them.
    shape: tuple[int, ...] | None = None

    def __init__(self, layer: nn.Module, coupled: bool = False) -> None:
        super().__init__(layer)
        self.coupled = coupled and not isinstance(layer, QuantExperts)
        self._firsts: list[list[Tensor]] = []
        self._sequences = self._kept = self._later_tokens = 0

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        """A forward hook for a model with nothing to train: the graph starts at the first recorded layer."""
        if not args or not output.numel():
            return output
        if not output.requires_grad:
            output = output.detach().requires_grad_()
        if isinstance(layer, nn.Embedding):
            self.record(args, output := output.clone())
            return output
        return _Tap.apply(output, self._count, *args[: 2 if isinstance(layer, QuantExperts) else 1])

    def _count(self, grad: Tensor, x: Tensor, experts: Tensor | None = None) -> None:
        sequences, length = self.shape or (x.shape[:2] if x.dim() == 3 else (0, 0))
        x = x.reshape(-1, x.shape[-1])
        parts = [x, grad.reshape(len(x), -1, grad.shape[-1]), *(() if experts is None else (experts,))]
        if length > 1 and not len(x) % (sequences * length):
            parts = [part.unflatten(0, (sequences, length, -1)) for part in parts]
            if self._kept < _FIRST_TOKENS:
                self._kept += sequences
                self._firsts.append([part[:, 0].clone().flatten(0, 1) for part in parts])
            parts = [part[:, 1:] for part in parts]
            self._sequences += sequences
        # One pass both leaves out the first tokens and converts the others.
        copies = [part.to(torch.float32, copy=True, memory_format=torch.contiguous_format) for part in parts[:2]]
        x, grad = copies[0].flatten(0, -2), copies[1].flatten(0, -3)
        self._later_tokens += len(x)
        if self.coupled:
            with torch.autocast(x.device.type, enabled=False):
                self.add({"products": gradient_products(grad.flatten(0, 1))})
        self.add(self._totals(_LATER_CAP, x, grad, *(each.flatten(0, -2) for each in parts[2:])))

    def _totals(self, quantile: float, x: Tensor, grad: Tensor, experts: Tensor | None = None) -> dict[str, Tensor]:
        """For x `[rows, K]`, grad `[rows, slots, N]` and experts `[rows, slots]`. It may overwrite x and grad."""
        x, grad = x.float().square_(), grad.float().square_()
        size, stake = x.mean(1), grad.sum(2)
        cost = size * stake.sum(1)
        cap = cost.sort().values[round(quantile * (len(cost) - 1))]
        share = torch.where((cost > cap) & (cap > 0), cap / cost, 1)
        # A padding token's input can be zero. Its gradient is then huge, behind a norm, but no weight is at stake.
        stake, size = stake * (share * (size > 0))[:, None], size * share
        with torch.autocast(x.device.type, enabled=False):
            if experts is None:
                sums = {"inputs": stake.T @ x, "outputs": size[None] @ grad[:, 0], "tokens": x.new_full((1,), len(x))}
                return sums | {"stake": stake.sum()}
            # Products with a one-hot matrix, unlike index_add, are deterministic on a GPU.
            bank: Any = self.layer
            route = experts[..., None] == torch.arange(bank.layout.experts, device=x.device)
            return {
                "inputs": (route * stake[..., None]).sum(1).T @ x,
                "outputs": (route * size[:, None, None]).flatten(0, 1).T @ grad.flatten(0, 1),
                "routed": route.sum((0, 1)).float(),
                "stake": stake.sum(),
            }

    def statistics(self, total_tokens: int) -> LayerStatistics | None:
        whole, first_token = Recorder(self.layer), 1.0
        whole.add(self.sums)
        if self._firsts:
            parts = [torch.cat(each) for each in zip(*self._firsts, strict=True)]
            firsts, rows = self._totals(_FIRST_CAP, *parts), len(parts[0])
            if (later := float(self.sums["stake"]) / self._later_tokens) > 0:
                first_token = float(firsts["stake"]) / rows / later
            scale = self._sequences / self._kept
            whole.add({name: value * scale for name, value in firsts.items()})
        found = whole.statistics(total_tokens)
        if found is None or isinstance(self.layer, nn.Embedding):
            return found
        inputs = found.inputs / found.inputs.mean(1, keepdim=True).clamp(min=1e-38)
        enough = self.coupled and self._later_tokens >= 4 * RUN  # fewer tokens would show relations by chance
        coupling = couple_rows(self.sums["products"], len(found.outputs)) if enough else None
        return replace(found, inputs=inputs, first_token=first_token, coupling=coupling)
