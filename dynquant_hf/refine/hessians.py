"""The inputs of a model's layers, and their Hessians `Σ x·xᵀ`, collected a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.calibrate.running import ProbeError, batches, predict
from dynquant_hf.nn import QuantExperts
from dynquant_hf.refine.stack import Batch, Enough, Stack

# How many layers' inputs are held at once where they cannot be collected by blocks.
_LAYERS_PER_PASS = 8


@dataclass
class Inputs:
    """What one layer was called with. Layers that read the same tensor share its memory."""

    experts: int = 1
    rows: list[Tensor] = field(default_factory=list)  # each [T, K]
    routes: list[Tensor] = field(default_factory=list)  # each [T, S], for a bank

    def add(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        self.rows.append(args[0].detach().reshape(-1, args[0].shape[-1]))
        if isinstance(layer, QuantExperts):
            self.experts = layer.layout.experts
            self.routes.append(args[1])

    def follows(self, batches: Sequence[Tensor]) -> bool:
        """Whether there was one call for each of `batches [T]`, with the same number of rows for each token."""
        return len(self.rows) == len(batches) and all(
            len(rows) == len(tokens) or (self.routes and not len(rows) % len(tokens))
            for rows, tokens in zip(self.rows, batches, strict=True)
        )

    def picks(self, call: int, experts: range) -> Sequence[Tensor | slice]:
        """For each of `experts`, which rows of a call it got."""
        if not self.routes:
            return [slice(None)]
        routes = self.routes[call]
        counts = torch.bincount(routes.flatten(), minlength=self.experts).tolist()
        return (routes.flatten().argsort(stable=True) // routes.shape[1]).split(counts)[experts.start : experts.stop]

    def hessian(self) -> Tensor:
        """float32 `[E, K, K]`."""
        k = self.rows[0].shape[1]
        total = self.rows[0].new_zeros(self.experts, k, k, dtype=torch.float32)
        for call, rows in enumerate(self.rows):
            for expert, picked in enumerate(self.picks(call, range(self.experts))):
                x = rows[picked].float()
                total[expert].addmm_(x.T, x)
        return total


def record_inputs(layers: dict[str, nn.Module], run: Callable[[], object]) -> dict[str, Inputs]:
    """The inputs of those `layers` that `run` calls, in the order of their first calls."""
    inputs: dict[str, Inputs] = {}

    def record(name: str, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].numel():
            inputs.setdefault(name, Inputs()).add(layer, args)

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        run()
    return inputs


def up_to_head(model: Any, run: Callable[[], object]) -> None:
    """Call `run`, but stop at the output head's input: a large vocabulary's logits take gigabytes."""

    def stop(*_: Any) -> None:
        raise Enough

    head = model.get_output_embeddings()
    with nullcontext() if head is None else head.register_forward_pre_hook(stop), suppress(Enough):
        run()


def collect_hessians(
    model: nn.Module, layers: dict[str, nn.Module], sequences: Sequence[Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Each layer's name and float32 Hessian `[E, K, K]`, as `model` reads the token ids in `sequences`.

    `layers` are linear layers or expert banks, by their names in `model`, which is in eval mode. Those that the text
    never reaches are left out. The caller may replace a layer as soon as it has been given. Memory holds one block's
    inputs and one Hessian.
    """
    device = next(model.get_input_embeddings().parameters()).device  # type: ignore[operator]
    texts = [ids.to(device) for ids in batches(sequences, 1024)]
    waiting = dict(layers)

    def drain(names: list[str], run: Callable[[], object]) -> Iterator[tuple[str, Tensor]]:
        inputs = record_inputs({name: waiting.pop(name) for name in names}, run)
        for name in list(inputs):
            yield name, inputs.pop(name).hessian()

    def advance(index: int, states: list[Batch]) -> None:
        for batch in states:
            batch.hidden = stack.run(index, batch, batch.hidden)

    def run_whole() -> None:
        for ids in texts:
            up_to_head(model, partial(predict, model, ids))

    try:
        stack = Stack.find(model, layers, texts[0][:1, :16])
    except ProbeError:
        pass  # whole passes give the same Hessians
    else:
        with torch.no_grad():
            states = [stack.enter(ids) for ids in texts]
        for index, block in enumerate(stack.blocks):
            inside = [name for name in waiting if name.startswith(f"{block}.")]
            yield from drain(inside, partial(advance, index, states))
    while waiting:
        yield from drain(list(waiting)[:_LAYERS_PER_PASS], run_whole)
