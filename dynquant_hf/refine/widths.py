"""How far each part's measured losses are trusted, and the trial of those that write no text."""

from collections.abc import Callable, Collection

from dynquant_hf.calibrate.findings import Calibration
from dynquant_hf.calibrate.part import Part
from dynquant_hf.format import WIDTHS
from dynquant_hf.plan.budget import Pool
from dynquant_hf.plan.planner import Plan
from dynquant_hf.plan.review import Measurement
from dynquant_hf.refine.compensation import compensate
from dynquant_hf.refine.trial import Trial
from dynquant_hf.solve.fit import Fit

# Made-up inputs may miss what a layer does for real ones, so they take it at most this far below the even width.
_MADE_UP_LEEWAY = 1
# Only some of a gain on made-up inputs carries over, so their widths must cut the squared error to this share.
_MADE_UP_GAIN = 0.7


def pools(found: Calibration, even: Collection[Part] = ()) -> list[Pool]:
    """The layers that share out a budget. No layer of the parts in `even` goes below the even width."""
    result = [Pool(found.recorded, max(WIDTHS))]
    for part in found.parts:
        leeway = 0 if part in even else _MADE_UP_LEEWAY if part.made_up else max(WIDTHS)
        result += [Pool(part.encoder, leeway), Pool(set(part.names) - set(part.encoder), leeway)]
    return result


def try_widths(
    trial: Trial, found: Calibration, plan: Callable[[list[Pool]], Plan]
) -> tuple[Plan, dict[str, Fit], list[Measurement]]:
    """The plan for the whole model, and the fits and measurements of the parts that write no text.

    Each of those keeps its measured widths only if they beat the even width on its held-out inputs.
    """
    parts = [part for part in found.parts if not part.writes]
    names, originals = {name for part in parts for name in part.names}, [trial.original(part) for part in parts]

    def distances(candidate: Plan) -> list[float]:
        trial.install(candidate, names)
        return [trial.distance(part, original) for part, original in zip(parts, originals, strict=True)]

    even, measured = plan(pools(found, parts)), plan(pools(found))
    hopeless = [part for part in parts if not measured.loss(part.names) < _gain(part) * even.loss(part.names)]
    before = distances(even)
    after = before if hopeless == parts else distances(plan(pools(found, hopeless)))
    losers = [
        part
        for part, original, a, b in zip(parts, originals, after, before, strict=True)
        if part in hopeless or not a < b * _gain(part) ** (1 if original[0].predicts else 0.5)
    ]
    chosen = plan(pools(found, losers))
    trial.install(chosen, names)
    fitted, measurements = dict(trial.fits), []
    for part, original, a, b in zip(parts, originals, after, before, strict=True):
        distance, fits = b if part in losers else a, compensate(trial, chosen, part)
        if fits and (lower := trial.distance(part, original)) < distance:
            fitted, distance = fitted | fits, lower
        measurements.append(Measurement(part.names, distance, original[0].predicts))
    return chosen, fitted, measurements


def _gain(part: Part) -> float:
    return _MADE_UP_GAIN if part.made_up else 1.0
