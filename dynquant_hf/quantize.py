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
from dynquant_hf.format import WIDTHS
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.budget import Pool
from dynquant_hf.plan.planner import Plan, Planner
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.review import FAR_KL, Measurement, review
from dynquant_hf.plan.select import select
from dynquant_hf.refine.compensation import compensate
from dynquant_hf.refine.refinement import NoGain, Refinement, tokens_wanted
from dynquant_hf.refine.trial import Trial
from dynquant_hf.solve.fit import Fit

# Made-up inputs may miss what a layer does for real ones, so they take it at most this far below the even width.
_MADE_UP_LEEWAY = 1
# Only some of a gain on made-up inputs carries over, so their widths must cut the squared error to this share.
_MADE_UP_GAIN = 0.7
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

        def plan(even: list[Part]) -> Plan:
            return planner.plan(options, _pools(found, even), weights, found.statistics)

        if found.draft is None or weights is None:
            result = Quantization(plan([]))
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


def _pools(found: Calibration, even: list[Part]) -> list[Pool]:
    pools = [Pool(found.recorded, max(WIDTHS))]
    for part in found.parts:
        leeway = 0 if part in even else _MADE_UP_LEEWAY if part.made_up else max(WIDTHS)
        pools += [Pool(part.encoder, leeway), Pool(set(part.names) - set(part.encoder), leeway)]
    return pools


def _improve(trial: Trial, found: Calibration, plan: Callable[[list[Part]], Plan], refines: bool) -> Quantization:
    """The steps that run the draft with planned weights in it."""
    result = _try_widths(trial, [part for part in found.parts if not part.writes], plan)
    score = _refine(result, trial, found) if refines else None
    for part in (each for each in found.parts if each.writes):
        distance = _check_decoder(result, trial, part) if score is None else score
        result.measurements.append(Measurement(part.names, distance, is_kl=True))
    return result


def _try_widths(trial: Trial, parts: list[Part], plan: Callable[[list[Part]], Plan]) -> Quantization:
    """Each of `parts` keeps its measured widths only if they beat the even width on its held-out inputs."""
    names, originals = {name for part in parts for name in part.names}, [trial.original(part) for part in parts]

    def distances(candidate: Plan) -> list[float]:
        trial.install(candidate, names)
        return [trial.distance(part, original) for part, original in zip(parts, originals, strict=True)]

    even, measured = plan(parts), plan([])
    hopeless = [part for part in parts if not measured.loss(part.names) < _gain(part) * even.loss(part.names)]
    before = distances(even)
    after = before if hopeless == parts else distances(plan(hopeless))
    losers = [
        part
        for part, original, a, b in zip(parts, originals, after, before, strict=True)
        if part in hopeless or not a < b * _gain(part) ** (1 if original[0].predicts else 0.5)
    ]
    result = Quantization(plan(losers))
    trial.install(result.plan, names)
    result.fitted = dict(trial.fits)
    for part, original, a, b in zip(parts, originals, after, before, strict=True):
        distance, fits = b if part in losers else a, compensate(trial, result.plan, part)
        if fits and (lower := trial.distance(part, original)) < distance:
            result.fitted, distance = result.fitted | fits, lower
        result.measurements.append(Measurement(part.names, distance, original[0].predicts))
    return result


def _gain(part: Part) -> float:
    return _MADE_UP_GAIN if part.made_up else 1.0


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
