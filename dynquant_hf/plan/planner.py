"""From a float skeleton and its statistics to a layout for each weight: select, price, allocate."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.progress import track
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.checkpoint.reader import FloatWeights
from dynquant_hf.format import Layout
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.budget import SAFE_WIDTH, Pool, check_overrides, choose_layouts, packed_budget
from dynquant_hf.plan.price import Option, schemes_for
from dynquant_hf.plan.pricing import Sample, known_columns, price, sample_layer
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.select import fused_sets, select, warn_about
from dynquant_hf.solve.balance import profile_weight
from dynquant_hf.solve.feedback import SOLVERS, fit_uncorrelated
from dynquant_hf.solve.fit import Fit, full_search

# A head reads a few huge activations and nothing corrects its errors. At 6 bits, GPT-2's costs 0.5 nats.
_HEAD_WIDTH = 8


@dataclass
class Plan:
    request: Request
    targets: dict[str, Target]  # by the name of the float parameter
    kept_float: dict[str, str]
    chosen: dict[str, Option]  # these four by module name
    #: The widths that tables and heads need, where they were not measured.
    needs: dict[str, int]
    col_rms: dict[str, Tensor]
    statistics: Statistics

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        return {name: option.layout for name, option in self.chosen.items()}

    def loss(self, names: list[str]) -> float:
        """As priced, for layers of one part."""
        return sum(self.chosen[name].loss for name in names)

    def fit(self, target: Target, weight: Tensor) -> Fit:
        """Quantize `weight [E, N, K]` on its device, knowing only the sizes of its inputs."""
        layout, known = self.layouts[target.name], self.col_rms.get(target.name)
        col_rms = profile_weight(weight).col_rms if known is None else known.to(weight.device)
        balance = SOLVERS[layout.encoding].balance(*known_columns(col_rms, self.statistics.get(target.name)), layout)
        search = full_search(layout.bits, self.request.portable)
        return fit_uncorrelated(weight, layout, balance, search, self.request.backend)


class Planner:
    def __init__(self, skeleton: PreTrainedModel, stored: Container[str] | None, request: Request) -> None:
        """Raises if there is nothing to pack, or if the request cannot be met."""
        selection = select(skeleton, stored, request.skip, request.quantize_embeddings)
        self.request, self.targets, self.kept_float = request, selection.targets, selection.kept_float
        if not self.targets:
            name, reasons = type(skeleton).__name__, "; ".join(sorted(set(self.kept_float.values())))
            raise ValueError(f"{name} has no weight to pack ({reasons}). Load it without quantization.")
        warn_about(skeleton, selection, request.skip)
        check_overrides(self.targets, self.kept_float, request)
        self.schemes = schemes_for(self.targets, request)
        self.budget = packed_budget(skeleton, self.targets, request, self.schemes)
        self.needs = {}
        for target in (each for each in self.targets if each.is_vocabulary):
            uses = [skeleton.get_submodule(name) for name in (target.name, *target.tied)]
            self.needs[target.name] = SAFE_WIDTH if all(isinstance(use, nn.Embedding) for use in uses) else _HEAD_WIDTH

    def allows(self, bits: float) -> bool:
        """Whether the budget exceeds that many bits for each weight."""
        return self.budget is None or self.budget * 8 > bits * sum(target.numel for target in self.targets)

    def price(self, weights: FloatWeights | None, statistics: Statistics) -> dict[str, list[Option]]:
        """Without `weights`, Gaussian ones of the same shapes are priced."""
        generator = torch.Generator().manual_seed(0)

        def sample(target: Target) -> Sample:
            if weights is None:
                weight = torch.randn(1, 16, target.shape[2], generator=generator, dtype=torch.float32, device="cpu")
            else:
                weight = weights.read(target)
            profile = weights.profile(target, weight) if weights else profile_weight(weight)
            schemes = self.schemes[target.name]
            return sample_layer(target, self.request, schemes, weight, profile, statistics.get(target.name))

        return price(map(sample, track(self.targets, "trying each width")), self.request)

    def plan(
        self, options: dict[str, list[Option]], pools: list[Pool], col_rms: dict[str, Tensor], statistics: Statistics
    ) -> Plan:
        request, targets = self.request, self.targets
        sets = fused_sets(targets) if request.portable else [[target] for target in targets]
        needs = self._needs(statistics)
        layouts = choose_layouts(options, [[each.name for each in set_] for set_ in sets], pools, needs, self.budget)
        chosen = {name: next(each for each in options[name] if each.layout == layouts[name]) for name in layouts}
        return self.adopt(chosen, col_rms, statistics)

    def adopt(self, chosen: dict[str, Option], col_rms: dict[str, Tensor], statistics: Statistics) -> Plan:
        by_key = {target.key: target for target in self.targets}
        return Plan(self.request, by_key, self.kept_float, chosen, self._needs(statistics), col_rms, statistics)

    def check_layers(self, layouts: dict[str, Layout], dtype: str) -> None:
        """Raise unless a recipe, which was made in `dtype`, has `layouts` for exactly the layers to be packed."""
        theirs = {name: [each.experts, each.out_features, each.in_features] for name, each in layouts.items()}
        ours = {target.name: list(target.shape) for target in self.targets}
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                here, there = (f"is {each[name]}" if name in each else "is not packed" for each in (ours, theirs))
                raise ValueError(
                    f"The recipe is for another model: {name} {here} in this one, and {there} in the recipe. Load the "
                    f"checkpoint that was quantized then, with the same class and dtype={dtype!r}."
                )

    def _needs(self, statistics: Statistics) -> dict[str, int]:
        return {name: bits for name, bits in self.needs.items() if name not in statistics}
