"""The main job, in its order: calibrate, plan, fit, refine.

The float model is never resident. Everything that needs the whole model runs before it loads, on a packed draft and
on weights that are read from the checkpoint one at a time.
"""

import gc
import warnings
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.calibration import Calibration, calibrate
from dynquant_hf.calibrate.draft import make_draft
from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.isolation import isolated
from dynquant_hf.calibrate.running import ProbeError, running_foreign_code
from dynquant_hf.calibrate.text import check_writes_text
from dynquant_hf.checkpoint.reader import Checkpoint, FloatWeights
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.planner import Plan, Planner
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.select import select
from dynquant_hf.refine.refinement import Refinement, tokens_wanted
from dynquant_hf.solve.fit import Fit


@dataclass
class Quantization:
    plan: Plan
    #: What refinement has fitted ahead of loading, on the CPU.
    refined: dict[str, Fit] = field(default_factory=dict)

    def fit(self, target: Target, stored: Tensor) -> Fit:
        """The packed form of a float parameter that has just been loaded, on its device."""
        with naming(target.key), isolated(stored.device):
            if done := self.refined.get(target.name):
                return replace(done, weight=done.weight.to(stored.device))
            return self.plan.fit(target, target.arrange(stored))


def quantize(
    skeleton: PreTrainedModel, checkpoint: Checkpoint | None, request: Request, device: torch.device
) -> Quantization:
    """With no checkpoint to read ahead in, widths follow from shapes alone."""
    weights = None if checkpoint is None else FloatWeights(checkpoint, device)
    planner = Planner(skeleton, checkpoint, request)  # refuses a budget that cannot be met, before any work
    # The draft packs the vocabulary as well, which makes it smaller and quicker to sample.
    drafted = select(skeleton, checkpoint, request.skip, embeddings=True).targets

    def draft(weights: FloatWeights) -> PreTrainedModel:
        return make_draft(skeleton, drafted, weights, 4 if planner.allows(bits=3.2) else 3)

    with isolated(device):
        if request.calibration is None:
            _say_not_refined(request, "it needs text, and calibration=None allows none")
        tokens = tokens_wanted(planner.targets, request)
        calibration = calibrate(request.calibration, skeleton, planner.targets, weights, draft, tokens)
        if request.calibration is not None:
            gc.collect()  # the draft's modules refer to each other
        result = Quantization(planner.plan(weights, calibration.statistics))
        if calibration.draft is not None and weights is not None:
            result.refined = _fit_and_refine(result.plan, calibration, drafted, weights)
            del calibration
            gc.collect()
    trim_heap()
    return result


def _fit_and_refine(plan: Plan, found: Calibration, drafted: list[Target], weights: FloatWeights) -> dict[str, Fit]:
    """Turn the draft into the planned model, and improve on that. Otherwise weights are fitted as they load."""
    model, targets = found.draft, list(plan.targets.values())
    assert model is not None
    floats = [target for target in drafted if target.key not in plan.targets]
    try:
        check_writes_text(model)
        with running_foreign_code():
            for target in tqdm(targets, desc="Fitting", leave=False):
                target.install(model, plan.fit(target, weights.read(target).to(model.device)).weight)
            refinement = Refinement(model, targets, weights.read, plan.request.portable, plan.statistics, floats)
            return refinement.run(found.sequences)
    except ProbeError as error:
        _say_not_refined(plan.request, error)
        return {}


def _say_not_refined(request: Request, cause: object) -> None:
    if request.effort == "best":
        warnings.warn(f'effort="best" does not apply to this model: {cause}. It gets effort="fast".', stacklevel=1)
