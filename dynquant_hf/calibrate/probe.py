"""One backward pass over a little text shows what a model's output depends on.

A token's input and its gradient are weighed by each other.
An error in one weight costs `E[δ²·x²]`, which `E[δ²]·E[x²]` can miss by a factor of fifty: a sequence's first token
has huge inputs and small gradients in some layers, and the reverse in others. The row and column totals of the true
cost are measured here. That keeps every input until its gradient arrives, which training could not afford.

Costs have a heavy tail: one token on the brink of becoming an attention sink can outweigh thousands. So the costliest
tokens are capped, and first tokens, which are rightly costly, are compared only with each other.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.running import ProbeError, batches, quick_products
from dynquant_hf.calibrate.statistics import LayerStatistics, Recorder
from dynquant_hf.calibrate.text import draw_tokens
from dynquant_hf.nn import PackedModule, QuantExperts
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.solve.coupling import RUN, couple_rows, gradient_products

# The quantiles of cost at which first tokens and later ones are capped.
_FIRST_CAP, _LATER_CAP = 0.7, 0.99
# How many first tokens are kept, to stand for all.
_FIRST_TOKENS = 32
# Tokens in one backward pass. Their logits are most of what the probe adds to peak memory.
_BATCH_TOKENS = 64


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
    #: Of the batch in progress: sequences, and tokens in each.
    shape: tuple[int, ...] = (0, 0)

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
        x = x.reshape(-1, x.shape[-1])
        grad = grad.reshape(len(x), -1, grad.shape[-1])
        parts = [x, grad, x.new_zeros(len(x), 1) if experts is None else experts]
        sequences, length = self.shape
        if length > 1 and not len(x) % (sequences * length):
            parts = [part.unflatten(0, (sequences, length, -1)) for part in parts]
            if self._kept < _FIRST_TOKENS:
                self._kept += sequences
                self._firsts.append([part[:, 0].flatten(0, 1).clone() for part in parts])
            parts = [part[:, 1:].flatten(0, 2) for part in parts]
            self._sequences += sequences
        self._later_tokens += len(parts[0])
        self.add(self._totals(_LATER_CAP, *parts))
        if self.coupled:
            with torch.autocast(x.device.type, enabled=False):
                self.add({"products": gradient_products(parts[1].flatten(0, 1))})

    def _totals(self, quantile: float, x: Tensor, grad: Tensor, experts: Tensor) -> dict[str, Tensor]:
        """For x `[rows, K]`, grad `[rows, slots, N]` and experts `[rows, slots]`."""
        x, grad = x.float().square(), grad.float().square()
        size, stake = x.mean(1), grad.sum(2)
        cost = size * stake.sum(1)
        cap = cost.sort().values[round(quantile * (len(cost) - 1))]
        share = torch.where((cost > cap) & (cap > 0), cap / cost, 1)
        # Products with a one-hot matrix, unlike index_add, are deterministic on a GPU.
        count = self.layer.layout.experts if isinstance(self.layer, QuantExperts) else 1
        route = experts[..., None] == torch.arange(count, device=x.device)
        stake, size = stake * share[:, None], size * share
        with torch.autocast(x.device.type, enabled=False):
            return {
                "inputs": (route * stake[..., None]).sum(1).T @ x,
                "outputs": (route * size[:, None, None]).flatten(0, 1).T @ grad.flatten(0, 1),
                "routed" if isinstance(self.layer, QuantExperts) else "tokens": route.sum((0, 1)).float(),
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


def _sampled_loss(model: PreTrainedModel, ids: Tensor, generator: torch.Generator) -> Tensor:
    """A model without logits is taken to predict its output vectors, with Gaussian noise."""
    inputs = {"attention_mask": torch.ones_like(ids)}
    inputs |= {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    output = model(input_ids=ids, return_dict=True, **inputs | ({"use_cache": False} if model.can_generate() else {}))
    if getattr(output, "logits", None) is None or output.logits.shape[-1] == 1:
        return (output[0] * torch.randn(output[0].shape, generator=generator, device="cpu").to(ids.device)).sum()
    logits = output.logits.flatten(0, -2)
    return nn.functional.cross_entropy(logits.float(), draw_tokens(logits, generator), reduction="sum")


@contextmanager
def _recomputing(model: nn.Module) -> Iterator[None]:
    """Blocks run again in the backward pass instead of keeping their activations; rounded products pay for that.

    transformers' own checkpointing works only in training mode, which would bring dropout with it.
    """
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                undo.enter_context(overriding(module, forward=partial(_checkpointed, module.forward)))
            elif isinstance(module, PackedModule):
                undo.enter_context(overriding(module, exact_for_gradients=False))
            elif isinstance(module, PreTrainedModel):  # a block's second run would add to a cache again
                undo.enter_context(overriding(module.config, use_cache=False))
        yield


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def measure(
    model: PreTrainedModel,
    layers: dict[str, nn.Module],
    sequences: Sequence[Tensor],
    generator: torch.Generator,
    coupled: bool = False,
) -> dict[str, LayerStatistics]:
    """Statistics of those `layers` that the model's output on `sequences` depends on.

    Labels are drawn from the model's own distribution, which makes E[δ²] the diagonal of the Fisher information:
    the curvature of the KL divergence from the model. With `coupled`, relations between outputs are measured too.
    """
    head = model.get_output_embeddings()
    recorders = {name: JointRecorder(layer, coupled and layer is not head) for name, layer in layers.items()}
    with ExitStack() as hooks, _recomputing(model), torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(recorders[name]))
        for ids in tqdm(batches(sequences, _BATCH_TOKENS), desc="Measuring sensitivity", leave=False):
            for recorder in recorders.values():
                recorder.shape = ids.shape
            trim_heap()
            with quick_products(model.device):
                loss = _sampled_loss(model, ids.to(model.device), generator)
            loss.backward()
            del loss  # its graph holds this batch's inputs
    total = sum(len(ids) for ids in sequences)
    found = {name: measured for name, recorder in recorders.items() if (measured := recorder.statistics(total))}
    for name, measured in found.items():
        if not (measured.inputs.isfinite().all() and measured.outputs.isfinite().all()):
            raise ProbeError(f"the activations of {name} are not finite; try dtype=torch.bfloat16 or torch.float32")
    return found
