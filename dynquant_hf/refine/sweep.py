"""Refines a decoder's layers in the order they run, each to give the original's outputs from the packed model's inputs.

Two streams of hidden states pass through the blocks: the original's, and that of the layers refined so far.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.nn import QuantExperts
from dynquant_hf.refine.hessians import Inputs, record_inputs
from dynquant_hf.refine.regression import Samples
from dynquant_hf.refine.stack import Batch, Enough, Stack


@contextmanager
def holding(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Makes a model its own teacher: inside, each named packed layer uses a float `[E, N, K]` on its device."""
    with ExitStack() as undo:
        for name, weight in weights.items():
            layer: Any = model.get_submodule(name)
            undo.enter_context(layer.computing_with(weight))
        yield


@dataclass
class Sweep:
    stack: Stack
    batches: Sequence[Batch]  # whose `hidden` is the packed stream
    original: list[Tensor]  # for each batch
    first_token: dict[str, float]  # as in `LayerStatistics`
    #: By a block's class and layers, which of those add to its hidden state.
    _writers: dict[Any, dict[str, float]] = field(default_factory=dict)

    def along_original(self, index: int, weights: dict[str, Tensor]) -> Iterator[tuple[str, Samples]]:
        """Like `through`, at a third of the cost: each layer is fitted to the original's inputs, so streams are one."""
        inputs, relative = self._advance_original(index, weights)
        for batch, hidden in zip(self.batches, self.original, strict=True):
            batch.hidden = hidden
        for name in list(inputs):
            seen = inputs.pop(name)
            yield name, Samples(seen, mass=self._mass(name, relative) if seen.follows(relative) else None)

    def through(self, index: int, weights: dict[str, Tensor]) -> Iterator[tuple[str, Samples]]:
        """Advance both streams through block `index`, whose original `weights` are given.

        It yields each layer with its samples. The caller puts the layer's new weight into the model before it goes on.
        """
        model = self.stack.model
        layers = {name: model.get_submodule(name) for name in weights}
        writers = self._find_writers(index, layers)
        # What the packed stream lacks, where layers add to it.
        pairs = zip(self.original, self.batches, strict=True)
        lacking = [(hidden - batch.hidden).flatten(0, -2) for hidden, batch in pairs] if writers else []
        wanted, relative = self._advance_original(index, weights)
        for names in _by_input(wanted):
            aim, *_ = [wanted.pop(name) for name in names]
            if not aim.follows(relative):  # such as one expert of many, whose tokens differ between the streams
                for name in names:
                    yield name, Samples(aim)
                continue
            given = self._inputs(index, names[0])
            for name in names:
                gain = writers.get(name)
                yield name, Samples(given, aim, self._mass(name, relative), lacking if gain else None, gain or 1.0)
                if gain:
                    layer: Any = layers[name]
                    weight = weights[name][0]
                    for part, a, b in zip(lacking, aim.rows, given.rows, strict=True):
                        bias = None if layer.bias is None else layer.bias.to(a.dtype)
                        part += gain * (nn.functional.linear(a, weight.to(a.dtype), bias) - layer(b))
        for batch in self.batches:
            batch.hidden = self.stack.run(index, batch, batch.hidden)

    def _advance_original(self, index: int, weights: dict[str, Tensor]) -> tuple[dict[str, Inputs], list[Tensor]]:
        """Gives each layer's inputs on the way, and how much each token then counts."""

        def run() -> None:
            for position, batch in enumerate(self.batches):
                self.original[position] = self.stack.run(index, batch, self.original[position])

        model = self.stack.model
        with holding(model, weights):
            inputs = record_inputs({name: model.get_submodule(name) for name in weights}, run)
        return inputs, [_relative_mass(hidden) for hidden in self.original]

    def _mass(self, name: str, relative: list[Tensor]) -> list[Tensor]:
        mass = [each.clone() for each in relative]
        for each, batch in zip(mass, self.batches, strict=True):
            each.view(len(batch.ids), -1)[:, 0] = self.first_token.get(name, 1.0)
        return mass

    def _inputs(self, index: int, name: str) -> Inputs:
        """What the packed stream now gives the layer `name`. The rest of the block does not run."""
        layer = self.stack.model.get_submodule(name)

        def stop(*_: Any) -> None:
            raise Enough

        def run() -> None:
            with layer.register_forward_pre_hook(stop):
                for batch in self.batches:
                    with suppress(Enough):
                        self.stack.run(index, batch, batch.hidden)

        return record_inputs({name: layer}, run)[name]

    def _find_writers(self, index: int, layers: dict[str, nn.Module]) -> dict[str, float]:
        """The layers whose outputs the block just adds to its hidden state, each with the factor that it applies."""
        prefix, block = list(self.stack.blocks.items())[index]
        key = (type(block), *(name.removeprefix(prefix) for name in layers))
        if key not in self._writers:
            hidden = torch.zeros_like(self.batches[0].hidden)
            signal = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(hidden)

            def response(speaker: str | None, size: float) -> Tensor:
                def replace(name: str, _: nn.Module, __: Any, output: Tensor) -> Tensor:
                    speaks = name == speaker and output.numel() == signal.numel()
                    return (size * signal).to(output).view(output.shape) if speaks else torch.zeros_like(output)

                with ExitStack() as hooks:
                    for name, layer in layers.items():
                        hooks.enter_context(layer.register_forward_hook(partial(replace, name)))
                    return self.stack.run(index, self.batches[0], hidden).float()

            silent, self._writers[key] = response(None, 0), {}
            for name, layer in layers.items():
                if not isinstance(layer, QuantExperts) and layer.out_features == hidden.shape[-1]:
                    moved = response(name, 1) - silent
                    gain = float((moved * signal).sum() / signal.float().square().sum())
                    # At another size, which tells a sum from a normalisation.
                    if torch.dist(response(name, 4) - silent, 4 * gain * signal) < 0.02 * 4 * gain * signal.norm():
                        self._writers[key][name.removeprefix(prefix)] = gain
        return {prefix + name: gain for name, gain in self._writers[key].items()}


def _relative_mass(hidden: Tensor) -> Tensor:
    """Later blocks normalise a hidden state, so errors count relative to it."""
    energy = hidden.flatten(0, -2).float().square().mean(1)
    return (energy.sort().values[len(energy) // 2] / energy).nan_to_num(1.0).clamp(max=2)


def _by_input(inputs: dict[str, Inputs]) -> list[list[str]]:
    """Layers that read the same tensor, in the order of their calls."""
    groups: dict[Any, list[str]] = {}
    for name, seen in inputs.items():
        key = (bool(seen.routes), *((rows.data_ptr(), rows.shape) for rows in seen.rows))
        groups.setdefault(key, []).append(name)
    return list(groups.values())
