"""From a float skeleton and its statistics to a layout for each weight: select, price, allocate."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.checkpoint.reader import FloatWeights
from dynquant_hf.format import Layout
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.budget import choose_layouts, packed_budget
from dynquant_hf.plan.price import balance_for, price, schemes_for
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.select import fused_sets, select, warn_about
from dynquant_hf.solve.balance import Profile, profile_weight
from dynquant_hf.solve.fit import Fit, fit_weight, full_search


@dataclass
class Plan:
    request: Request
    targets: dict[str, Target]  # by the name of the float parameter
    kept_float: dict[str, str]
    layouts: dict[str, Layout]  # these three by module name
    profiles: dict[str, Profile]
    statistics: Statistics

    def fit(self, target: Target, weight: Tensor) -> Fit:
        """Quantize `weight [E, N, K]` on its device, without error feedback."""
        layout, profile = self.layouts[target.name], self.profiles.get(target.name) or profile_weight(weight)
        balance = balance_for(target, self.request, profile, self.statistics.get(target.name))
        return fit_weight(weight, layout, balance, full_search(layout.bits, self.request.portable))


class Planner:
    def __init__(self, skeleton: PreTrainedModel, stored: Container[str] | None, request: Request) -> None:
        """Raises if there is nothing to pack, or if the request cannot be met."""
        selection = select(skeleton, stored, request.skip, request.quantize_embeddings)
        self.request, self.targets, self.kept_float = request, selection.targets, selection.kept_float
        if not self.targets:
            name, reasons = type(skeleton).__name__, "; ".join(sorted(set(self.kept_float.values())))
            raise ValueError(f"{name} has no weight to pack ({reasons}). Load it without quantization.")
        warn_about(skeleton, selection, request.skip)
        self.schemes = schemes_for(self.targets, request)
        self.budget = packed_budget(skeleton, self.targets, request, self.schemes)

    def allows(self, bits: float) -> bool:
        """Whether the budget exceeds that many bits for each weight."""
        return self.budget is None or self.budget * 8 > bits * sum(target.numel for target in self.targets)

    def plan(self, weights: FloatWeights | None, statistics: Statistics) -> Plan:
        """Without `weights`, Gaussian ones of the same shapes are priced."""
        request, targets, options = self.request, self.targets, {}
        for target in tqdm(targets, desc="Choosing widths", leave=False):
            if weights is None:
                weight = torch.randn(1, 16, target.shape[2], dtype=torch.float32, device="cpu")
            else:
                weight = weights.read(target)
            profile = weights.profile(target, weight) if weights else profile_weight(weight)
            schemes = self.schemes[target.name]
            options[target.name] = price(target, request, schemes, weight, profile, statistics.get(target.name))
        sets = fused_sets(targets) if request.portable else [[target] for target in targets]
        layouts = choose_layouts(options, [[each.name for each in set_] for set_ in sets], statistics, self.budget)
        by_key = {target.key: target for target in targets}
        return Plan(request, by_key, self.kept_float, layouts, weights.profiles if weights else {}, statistics)
