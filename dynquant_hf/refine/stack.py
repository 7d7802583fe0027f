"""Runs a decoder one block at a time. The blocks are found by watching the model run, never by their names."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.calibrate.running import ProbeError, predict, running_foreign_code
from dynquant_hf.nn.overriding import overriding


class Enough(Exception):
    """Raised by a hook to end a forward pass that has given what was wanted."""


@dataclass
class Batch:
    """Token ids, the first block's input, and the other arguments that the model passes to each block."""

    ids: Tensor
    hidden: Tensor
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]


@dataclass
class Stack:
    """Blocks that each take the output of the one before."""

    model: nn.Module
    blocks: dict[str, nn.Module]
    #: For each block, what it returns after its hidden state; None if it returns that alone.
    extras: list[tuple[Any, ...] | None]

    @classmethod
    @torch.no_grad()
    def find(cls, model: nn.Module, layers: Collection[str], ids: Tensor) -> "Stack":
        """The stack that holds `layers`, checked against the whole model on a few `ids [1, T]`."""
        names = {name for layer in layers if (name := _block_of(model, layer))}
        called: list[tuple[str, Any]] = []
        with ExitStack() as hooks:
            for owner in {name.rpartition(".")[0] for name in names}:
                for child, block in model.get_submodule(owner).named_children():
                    hook = partial(lambda name, _, __, output: called.append((name, output)), f"{owner}.{child}")
                    hooks.enter_context(block.register_forward_hook(hook))
            expected = predict(model, ids).float()
        blocks = {name: model.get_submodule(name) for name, _ in called}
        stack = cls(model, blocks, [None if isinstance(output, Tensor) else output[1:] for _, output in called])
        if not called or len(blocks) != len(called):
            raise ProbeError("it has no list of blocks that each run once")
        with running_foreign_code():  # which may not expect its blocks to be left out
            batch = stack.enter(ids)
            hidden = stack.run_all(batch)
            distance = torch.dist(stack.logits(ids, hidden).float().softmax(-1), expected.softmax(-1))
        if not distance <= 0.01 * expected.softmax(-1).norm():
            raise ProbeError("its blocks pass more than one hidden state to each other")
        return stack

    def enter(self, ids: Tensor) -> Batch:
        """Run what comes before the first block."""
        batch = Batch(ids, ids, [])

        def note(index: int, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            batch.calls.append((args, kwargs))
            batch.hidden = batch.hidden if index else hidden_states
            if index == len(self.blocks) - 1:
                raise Enough
            return hidden_states

        with self._standing_in(note), suppress(Enough):
            predict(self.model, ids)
        return batch

    def run(self, index: int, batch: Batch, hidden: Tensor) -> Tensor:
        args, kwargs = batch.calls[index]
        # A copy, because some blocks add to their input in place.
        output = list(self.blocks.values())[index](hidden.clone(), *args, **kwargs)
        return output if isinstance(output, Tensor) else output[0]

    def run_all(self, batch: Batch) -> Tensor:
        hidden = batch.hidden
        for index in range(len(self.blocks)):
            hidden = self.run(index, batch, hidden)
        return hidden

    def logits(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """Run what comes after the last block, whose output is `hidden`. Any run of positions will do."""
        with self._standing_in(lambda *_, **__: hidden):
            return predict(self.model, ids)

    @contextmanager
    def _standing_in(self, forward: Callable[..., Tensor]) -> Iterator[None]:
        def call(index: int, *args: Any, **kwargs: Any) -> Any:
            hidden, extra = forward(index, *args, **kwargs), self.extras[index]
            return hidden if extra is None else (hidden, *extra)

        with ExitStack() as undo:
            for index, block in enumerate(self.blocks.values()):
                undo.enter_context(overriding(block, forward=partial(call, index)))
            yield


def _block_of(model: nn.Module, layer: str) -> str | None:
    """The entry of the outermost `ModuleList` on the way to `layer`."""
    parts = layer.split(".")
    for depth in range(1, len(parts)):
        if isinstance(model.get_submodule(".".join(parts[:depth])), nn.ModuleList):
            return ".".join(parts[: depth + 1])
    return None
