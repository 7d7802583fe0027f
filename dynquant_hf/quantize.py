"""The main job, in its order: calibrate, plan, try the plan, refine. An earlier load's recipe saves most of that.

The float model is never resident. Everything that needs the whole model runs before it loads, on a packed draft and
on weights that are read from the checkpoint one at a time.
"""

import copy
import gc
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from weakref import WeakSet

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from dynquant_hf.calibrate.calibration import calibrate, resume
from dynquant_hf.calibrate.draft import make_draft
from dynquant_hf.calibrate.findings import Calibration
from dynquant_hf.calibrate.given import Given, read_given
from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.isolation import isolated
from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.progress import CHOOSE, DRAFT, MEASURE, QUANTIZE, REDRAFT, REPEAT, Steps, say
from dynquant_hf.calibrate.running import ProbeError
from dynquant_hf.calibrate.source import OwnText
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.calibrate.text import writes_text
from dynquant_hf.checkpoint.origin import origin_of
from dynquant_hf.checkpoint.original import Base, Original
from dynquant_hf.checkpoint.reader import Checkpoint, FloatWeights
from dynquant_hf.checkpoint.source import key_mapping, weight_files
from dynquant_hf.format import trellis
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.plan.budget import Pool
from dynquant_hf.plan.cache import Cache
from dynquant_hf.plan.planner import Plan, Planner
from dynquant_hf.plan.price import Option
from dynquant_hf.plan.quantization import Quantization
from dynquant_hf.plan.recipe import Recipe, recipe_of
from dynquant_hf.plan.request import DEFAULT_BITS, Request
from dynquant_hf.plan.review import FAR_KL, Measurement
from dynquant_hf.plan.select import select
from dynquant_hf.refine.compensation import compensate
from dynquant_hf.refine.refinement import NoGain, Refinement, tokens_wanted
from dynquant_hf.refine.trial import Trial
from dynquant_hf.refine.widths import pools, try_widths
from dynquant_hf.solve.fit import Fit

# The probe's estimate of the KL divergence can be this many times too low.
_UNDERESTIMATE = 4
# The options on which prices depend, beyond those that the probe does.
_PRICED = ("bits", "group_size", "overrides", "portable", "encoding")


def quantize(
    skeleton: PreTrainedModel,
    checkpoint: Checkpoint | None,
    files: Sequence[str],
    request: Request,
    device: torch.device,
    recipe: Recipe | None = None,
) -> Quantization:
    """With no checkpoint to read ahead in, widths follow from shapes alone. A `recipe` is followed as it is."""
    with isolated(device):
        job = _Job(skeleton, checkpoint, request, device)
        result = job.run(list(files)) if recipe is None else job.follow(recipe)
        leftovers = job.leftovers
        del job
        if leftovers:  # a full collection is slow, and only a reference cycle needs one
            gc.collect()
    trim_heap()
    return result


class _Job:
    def __init__(
        self, skeleton: PreTrainedModel, checkpoint: Checkpoint | None, request: Request, device: torch.device
    ) -> None:
        self.skeleton, self.request, self.device = skeleton, request, device
        self.weights = None if checkpoint is None else FloatWeights(checkpoint, device)
        self.planner = Planner(skeleton, checkpoint, request)  # refuses a budget that cannot be met, before any work
        self.targets = self.drafted = self.planner.targets
        if writes_text(skeleton):  # the draft packs the vocabulary as well, which makes it smaller and quicker
            self.drafted = select(skeleton, checkpoint, request.skip, embeddings=True).targets
        refines = writes_text(skeleton) or request.effort == "best"
        self.tokens = tokens_wanted(self.targets, request) if refines else None
        self.cache: Cache | None = None
        self.steps = Steps()
        #: What must be gone before the weights load, because it holds the draft's memory.
        self.leftovers = WeakSet[object]()

    def run(self, files: list[str]) -> Quantization:
        request, given = self.request, self._read()
        is_small = request.bits < 4 if request.bits else not self.planner.allows(bits=3.99)
        if is_small and request.encoding != trellis.NAME and not (request.portable or request.group_size):
            suggest_trellis()
        probed = [self.targets, self.drafted, self.tokens, given.digest()]
        self.cache = Cache.open(self.skeleton, files, self.request, self.device, probed)
        if known := self.cache and self.cache.find():
            with suppress(ProbeError):  # such as for want of memory, which a first load deals with
                is_same = known.options == self.request.options()
                return self._repeat(known, given) if is_same else self._plan_again(known, given)
        probing = (DRAFT, MEASURE) if self.weights and given.needs_probe(self.targets, self.tokens) else ()
        self.steps = Steps(*probing, CHOOSE, QUANTIZE)
        found = calibrate(given, self.skeleton, self.targets, self.weights, self._draft, self.tokens)
        self._read_for_cache()
        self.steps.begin(CHOOSE)
        return self._settle(found, self.planner.price(self.weights, found.statistics))

    def _settle(self, found: Calibration, prices: dict[str, list[Option]], known: Recipe | None = None) -> Quantization:
        """Choose the widths, and take the steps that run the draft with planned weights in it."""
        request, profiles = self.request, self.weights.profiles if self.weights else {}
        col_rms = known.col_rms if known else {name: each.col_rms.bfloat16().cpu() for name, each in profiles.items()}

        def planned(shares: list[Pool]) -> Plan:
            return self.planner.plan(prices, shares, col_rms, found.statistics)

        trial, score = self._trial(found), None
        if trial and not all(part.writes for part in found.parts):
            plan, fitted, measurements = try_widths(trial, found, planned)
        else:
            plan, fitted, measurements = planned(pools(found)), {}, []
        compensated = [name for name, fit in fitted.items() if trial and fit is not trial.fits.get(name)]
        refined: dict[str, Fit] = {}
        distilled = False
        self.steps.begin(QUANTIZE)
        if trial is None:
            self._say_not_refined("it cannot be probed" if request.calibration else "calibration=None allows no text")
        elif self.tokens and writes_text(self.skeleton):
            distils = request.effort == "best" and not request.portable  # portable row scales are powers of two
            if done := self._refine(plan, trial, found, distils):
                refined, score, distilled = done.fits, done.score, done.distils
        for part in (each for each in found.parts if each.writes):
            distance = _estimate(plan, part) if score is None else score
            if distance is None and trial:
                trial.install(plan, part.names)
                fitted |= {name: trial.fits[name] for name in part.names}
                distance = trial.distance(part, trial.original(part))
            measurements.append(Measurement(part.names, distance or 0.0, is_kl=True))
        findings = known.findings if known else found.findings()
        measured = (findings, col_rms, prices, plan.chosen, measurements)
        dtype = str(self.skeleton.dtype).removeprefix("torch.")
        recipe = Recipe(request.options(), dtype, *measured, compensated, list(refined), {}, distilled)
        return Quantization(plan, recipe, self.weights, fitted | refined, None if found.has_failed else self.cache)

    def _refine(self, plan: Plan, trial: Trial, found: Calibration, distils: bool) -> Refinement | None:
        """Turn the draft into the planned model, and improve on that. None if that failed."""
        request, device = self.request, trial.model.device
        try:
            if not found.sequences:
                raise ProbeError("it cannot be probed")
            # A trellis search takes too long to be done once more, just for comparison.
            pending = {name: layout for name, layout in plan.layouts.items() if layout.encoding == trellis.NAME}
            trial.install(plan, plan.layouts.keys() - pending.keys())
            trial.fits.clear()  # refinement replaces them
            backend = request.backend if device == trial.weights.device else "auto"
            given = (trial.targets, trial.weights.read, request.portable, plan.statistics, trial.float_targets, backend)
            corrects = request.effort == "best" or request.portable
            refinement = Refinement(trial.model, *given, pending, corrects, distils)
            refinement.run(found.sequences)
            return refinement
        except ProbeError as error:
            trial.model.to(device)  # the sweep keeps idle blocks on the CPU
            self._say_not_refined(error)
            if request.effort != "best" and not isinstance(error, NoGain):
                kind = "portable" if request.portable else request.encoding
                self._warn(f"The {kind} weights cannot be refined, and are less accurate: {error}.")
            return None

    # The shorter ways, for a load that has an earlier one's recipe.

    def follow(self, recipe: Recipe) -> Quantization:
        self.planner.check_layers({name: option.layout for name, option in recipe.chosen.items()}, recipe.dtype)
        try:
            return replace(self._repeat(recipe, self._read() if recipe.needs_data else Given()), is_given=True)
        except ProbeError as error:
            raise ValueError(
                f"The recipe's error feedback cannot be repeated: {error}. Quantize the model where it was quantized "
                "first, and save it there with save_pretrained."
            ) from None

    def _repeat(self, known: Recipe, given: Given) -> Quantization:
        """Only error feedback is done again, because its result is as large as the model."""
        self.steps = Steps(REDRAFT, REPEAT) if known.fed_back else Steps(REPEAT)
        self.steps.begin(REDRAFT)
        found = self._resume(known, given) if known.fed_back else Calibration.recalled(known.findings, self.skeleton)
        self.steps.begin(REPEAT)
        plan = self.planner.adopt(known.chosen, known.col_rms, found.statistics)
        fitted: dict[str, Fit] = {}
        if trial := self._trial(found):
            parts = [part for part in found.parts if not part.writes]
            trial.install(plan, {name for part in parts for name in part.names})
            for part in parts:  # one whose fits were not kept has still changed the draft for those after it
                fitted |= {
                    name: fit for name, fit in compensate(trial, plan, part).items() if name in known.compensated
                }
            if known.refined and (done := self._refine(plan, trial, found, known.distilled)):
                fitted |= done.fits
        return Quantization(plan, known, self.weights, fitted, self.cache)

    def _plan_again(self, known: Recipe, given: Given) -> Quantization:
        """For another budget. A draft is made only if the plan has to be run."""
        self.steps = Steps(CHOOSE, QUANTIZE)
        self.steps.begin(CHOOSE)
        found = Calibration.recalled(known.findings, self.skeleton)
        is_refined = self.tokens and (known.findings.text or given.sequences)
        if is_refined or not all(part.writes for part in found.parts):
            found = self._resume(known, given)
        is_priced = all(known.options.get(name) == self.request.options().get(name) for name in _PRICED)
        prices = known.prices if is_priced else self.planner.price(self.weights, found.statistics)
        if found.draft is None and found.parts:
            plan = self.planner.plan(prices, pools(found), known.col_rms, found.statistics)
            if any(_estimate(plan, part) is None for part in found.parts):
                found = self._resume(known, given)
        return self._settle(found, prices, known)

    def _resume(self, known: Recipe, given: Given) -> Calibration:
        if self.weights is None:
            raise ProbeError("its weights cannot be read ahead of loading")
        return resume(known.findings, given, self._draft(self.weights), self.targets, self.tokens)

    # What both ways use.

    def _read(self) -> Given:
        return read_given(self.request.calibration, self.skeleton, self.targets, self.weights, self.tokens)

    def _draft(self, weights: FloatWeights) -> PreTrainedModel:
        """Its width follows the budget only where memory is short, so that one probe serves every budget."""
        widths = (4,) if self.planner.allows(bits=3.2) else (4, 3)
        self.steps.begin(DRAFT)
        self.leftovers.add(self)  # an error's traceback would hold both this and an unfinished draft
        draft = make_draft(self.skeleton, self.drafted, weights, widths, self.request.backend)
        self.leftovers.update(draft.modules())
        self._read_for_cache()
        self.steps.begin(MEASURE)
        return draft

    def _read_for_cache(self) -> None:
        """Not before the draft is made: its copies to a GPU need every core, and what follows them only one."""
        if self.cache:
            self.cache.read_weights()

    def _trial(self, found: Calibration) -> Trial | None:
        floats = [target for target in self.drafted if target not in self.targets]
        return Trial(found.draft, self.weights, self.targets, floats) if self.weights and found.draft else None

    def _say_not_refined(self, cause: object) -> None:
        if self.request.effort == "best":
            self._warn(f'effort="best" does not apply to this model: {cause}. It gets effort="fast".')

    def _warn(self, message: str) -> None:
        """A load in which a step failed is not remembered, so the next one tries again, and warns again."""
        self.cache = None
        warnings.warn(message, stacklevel=1)


@cache
def suggest_trellis() -> None:
    say('below 4 bits, encoding="trellis" has about half the KL divergence at the same size, but loads more slowly')


def _estimate(plan: Plan, part: Part) -> float | None:
    """A decoder's KL divergence by the probe, which costs nothing. None if that leaves room for doubt."""
    estimate = plan.loss(part.names) / 2
    return estimate if estimate * _UNDERESTIMATE <= FAR_KL else None


def statistics_of(model: PreTrainedModel, base: Base = None) -> Statistics:
    """What a probe finds for each layer of a packed model, in float32 on the CPU, by the names without adapters.

    `inputs [E, K]` weighs the columns' squared errors, `outputs` the rows', and `cost` is the whole layer's
    sensitivity. They come from the model's own load, else from the cache, else from a new probe of the float
    checkpoint `base`, for which this raises `Unavailable` as `Original` does. Layers that stay float have none.
    """
    recipe, manifest, origin = recipe_of(model), manifest_of(model.config), origin_of(model)
    if recipe is None or not recipe.findings.statistics:
        source, config = manifest.source if manifest else {}, copy.deepcopy(model.config)
        files = weight_files(Original(model, {}, base).name, source, origin)
        options = getattr(config, "quantization_config", None)
        with suppress(AttributeError):
            del config.quantization_config
        with torch.device("meta"):
            skeleton = type(model)._from_config(config, dtype=model.dtype)
        origin.attach(skeleton)
        checkpoint = Checkpoint(skeleton, files, get_model_conversion_mapping(skeleton, key_mapping(source)))
        skip = tuple(getattr(options, "modules_to_not_convert", None) or ())
        embeddings = getattr(options, "quantize_embeddings", False)
        request = Request(DEFAULT_BITS, calibration=OwnText(), quantize_embeddings=embeddings, skip=skip)
        device = model.device if model.device.type == "cuda" else torch.device("cpu")
        result = quantize(skeleton, checkpoint, files, request, device)
        recipe = result.recipe
        if result.cache and not recipe.proofs:
            result.cache.keep(recipe)
    return {name: each.rounded() for name, each in recipe.findings.statistics.items()}
