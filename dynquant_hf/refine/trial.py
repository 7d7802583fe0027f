"""Puts a plan into the draft, and measures how far its outputs then are from the original's."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.part import Outputs, Part, distance
from dynquant_hf.calibrate.progress import track
from dynquant_hf.checkpoint.reader import FloatWeights
from dynquant_hf.checkpoint.transfer import moved
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.planner import Plan
from dynquant_hf.solve.fit import Fit


@dataclass
class Trial:
    model: PreTrainedModel
    weights: FloatWeights
    targets: list[Target]
    #: What the draft packs but the result keeps float.
    float_targets: list[Target]
    #: What has been put into the draft, on the CPU.
    fits: dict[str, Fit] = field(default_factory=dict)

    def install(self, plan: Plan, names: Collection[str]) -> None:
        """A layer that already has its planned layout is not fitted again."""
        for target in track([each for each in self.targets if each.name in names], "trying the widths"):
            if target.name not in self.fits or self.fits[target.name].weight.layout != plan.layouts[target.name]:
                with naming(target.key):
                    fit = plan.fit(target, moved(self.weights.read(target), self.weights.device))
                target.install(self.model, fit.weight.to(self.model.device))
                self.fits[target.name] = replace(fit, weight=fit.weight.to("cpu"))

    def original(self, part: Part) -> list[Outputs]:
        return self._outputs(part, self.targets + self.float_targets)

    def distance(self, part: Part, original: list[Outputs]) -> float:
        return distance(original, self._outputs(part, self.float_targets))

    def _outputs(self, part: Part, floats: list[Target]) -> list[Outputs]:
        with self._streaming(floats):
            return [part.run(batch).on_cpu() for batch in track(part.held_out, "checking the outputs")]

    @contextmanager
    def _streaming(self, targets: list[Target]) -> Iterator[None]:
        """Inside, each of `targets` computes with its float weight, which is read for the length of one call."""
        with ExitStack() as hooks, ExitStack() as call:

            def begin(target: Target, layer: Any, _: Any) -> None:
                call.enter_context(layer.computing_with(moved(self.weights.read(target), self.model.device)))

            for target in targets:
                layers: set[nn.Module] = {self.model.get_submodule(name) for name in (target.name, *target.tied)}
                for layer in layers:
                    hooks.enter_context(layer.register_forward_pre_hook(partial(begin, target)))
                    hooks.enter_context(layer.register_forward_hook(lambda *_: call.close()))
            yield
