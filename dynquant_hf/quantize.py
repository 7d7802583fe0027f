"""The main job, in its order: calibrate, plan, try the plan, refine, review.

The float model is never resident. Everything that needs the whole model runs before it loads, on a packed draft and
on weights that are read from the checkpoint one at a time.
"""

import gc
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.calibration import Calibration, calibrate
from dynquant_hf.calibrate.draft import make_draft
from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.isolation import isolated
from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.running import ProbeError
from dynquant_hf.calibrate.text import writes_text
from dynquant_hf.checkpoint.reader import Checkpoint, FloatWeights
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.budget import Pool
from dynquant_hf.plan.planner import Plan, Planner
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.review import FAR_KL, Measurement, review
from dynquant_hf.plan.select import select
from dynquant_hf.refine.refinement import NoGain, Refinement, tokens_wanted
from dynquant_hf.refine.trial import Trial
from dynquant_hf.refine.widths import pools, try_widths
from dynquant_hf.solve.fit import Fit

# The probe's estimate of the KL divergence can be this many times too low.
_UNDERESTIMATE = 4


@dataclass
class Quantization:
    plan: Plan
    #: What has been fitted ahead of loading, on the CPU.
    fitted: dict[str, Fit] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)

    def fit(self, target: Target, stored: Tensor) -> Fit:
        """The packed form of a float parameter that has just been loaded, on its device."""
        with naming(target.key), isolated(stored.device):
            fit = self.fitted.pop(target.name, None) or self.plan.fit(target, target.arrange(stored))
        self.errors[target.name] = fit.error
        return replace(fit, weight=fit.weight.to(stored.device))

    def review(self) -> tuple[str, ...]:
        """When every weight is fitted, warn once if the model is far off. Returns the layers to flag."""
        if verdict := review(self.plan, self.measurements, self.errors):
            warnings.warn(verdict.message, stacklevel=1)
        return verdict.flagged if verdict else ()


def quantize(
    skeleton: PreTrainedModel, checkpoint: Checkpoint | None, request: Request, device: torch.device
) -> Quantization:
    """With no checkpoint to read ahead in, widths follow from shapes alone."""
    weights = None if checkpoint is None else FloatWeights(checkpoint, device)
    planner = Planner(skeleton, checkpoint, request)  # refuses a budget that cannot be met, before any work
    drafted = planner.targets
    if writes_text(skeleton):  # the draft packs the vocabulary as well, which makes it smaller and quicker to sample
        drafted = select(skeleton, checkpoint, request.skip, embeddings=True).targets

    def draft(weights: FloatWeights) -> PreTrainedModel:
        return make_draft(skeleton, drafted, weights, 4 if planner.allows(bits=3.2) else 3, request.backend)

    with isolated(device):
        tokens = tokens_wanted(planner.targets, request) if writes_text(skeleton) or request.effort == "best" else None
        found = calibrate(request.calibration, skeleton, planner.targets, weights, draft, tokens)
        options = planner.price(weights, found.statistics)

        def plan(shares: list[Pool]) -> Plan:
            return planner.plan(options, shares, weights, found.statistics)

        if found.draft is None or weights is None:
            result = Quantization(plan(pools(found)))
            cause = "calibration=None allows no text" if request.calibration is None else "it cannot be probed"
            _say_not_refined(request, cause)
        else:
            floats = [target for target in drafted if target not in planner.targets]
            result = _improve(
                Trial(found.draft, weights, planner.targets, floats),
                found,
                plan,
                bool(tokens) and writes_text(skeleton),
            )
            found = Calibration()
            gc.collect()  # the draft's modules refer to each other
    trim_heap()
    return result


def _improve(trial: Trial, found: Calibration, plan: Callable[[list[Pool]], Plan], refines: bool) -> Quantization:
    """The steps that run the draft with planned weights in it."""
    result = Quantization(*try_widths(trial, found, plan))
    score = _refine(result, trial, found) if refines else None
    for part in (each for each in found.parts if each.writes):
        distance = _check_decoder(result, trial, part) if score is None else score
        result.measurements.append(Measurement(part.names, distance, is_kl=True))
    return result


def _check_decoder(result: Quantization, trial: Trial, part: Part) -> float:
    """Its KL divergence. The probe's estimate costs nothing, and stands unless it leaves room for doubt."""
    estimate = result.plan.loss(part.names) / 2
    if estimate * _UNDERESTIMATE <= FAR_KL:
        return estimate
    trial.install(result.plan, part.names)
    result.fitted |= {name: trial.fits[name] for name in part.names}
    return trial.distance(part, trial.original(part))


def _refine(result: Quantization, trial: Trial, found: Calibration) -> float | None:
    """Turn the draft into the planned model, and improve on that. Returns the KL divergence if it did."""
    plan, request, device = result.plan, result.plan.request, trial.model.device
    try:
        if not found.sequences:
            raise ProbeError("it cannot be probed")
        trial.install(plan, plan.layouts)
        trial.fits.clear()  # refinement replaces them
        backend = request.backend if device == trial.weights.device else "auto"
        given = (trial.targets, trial.weights.read, request.portable, plan.statistics, trial.float_targets, backend)
        refinement = Refinement(trial.model, *given)
        result.fitted |= refinement.run(found.sequences)
        return refinement.score
    except ProbeError as error:
        trial.model.to(device)  # the sweep keeps idle blocks on the CPU
        _say_not_refined(request, error)
        if request.effort != "best" and not isinstance(error, NoGain):
            warnings.warn(f"The portable weights cannot be refined, and are less accurate: {error}.", stacklevel=1)
        return None


def _say_not_refined(request: Request, cause: object) -> None:
    if request.effort == "best":
        warnings.warn(f'effort="best" does not apply to this model: {cause}. It gets effort="fast".', stacklevel=1)
