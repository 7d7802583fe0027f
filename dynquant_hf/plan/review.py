"""Whether a quantized model is far from its original, which layers are to blame, and what would cure it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from dynquant_hf.calibrate.findings import ProbedPart
from dynquant_hf.format import WIDTHS, trellis
from dynquant_hf.plan.budget import SAFE_WIDTH
from dynquant_hf.plan.planner import Plan
from dynquant_hf.plan.price import override_for

#: A model is far off beyond this KL divergence in nats, or this relative error of outputs that are not predictions.
FAR_KL, FAR_ERROR = 0.5, 0.5
# The same on made-up inputs. Real ones show up to 3.5 times their divergence (Whisper), and 1.3 times their error.
_MADE_UP_KL, _MADE_UP_ERROR = 0.2, 0.35
# A weight's relative error is about 0.09 at 4 bits, 0.18 at 3 and 0.33 at 2. Where no output was measured, the first
# of these limits is for one layer and the second for the mean of layers that hold a fair share of the weights.
_RUINED, _COARSE, _FAIR_SHARE = 0.25, 0.14, 0.05
_FLAGGED, _NAMED = 8, 3
# This budget has room for every layer at the largest width.
_AMPLE_BITS = 10


@dataclass(frozen=True)
class Measurement:
    """How far the outputs of a part of the model have moved."""

    names: list[str]  # of its layers
    distance: float
    is_kl: bool


@dataclass(frozen=True)
class Verdict:
    flagged: tuple[str, ...]
    message: str


def review(
    plan: Plan, parts: list[ProbedPart], measurements: list[Measurement], errors: dict[str, float]
) -> Verdict | None:
    """`errors` are those of the fitted weights. None if the model is sound."""
    made_up, decoders = ([part.names for part in parts if getattr(part, kind)] for kind in ("made_up", "writes"))
    far = [each for each in measurements if not each.distance <= _limit(each, each.names in made_up)]
    findings = list(_findings(plan, far, {name for each in measurements for name in each.names}, errors))
    if not findings:
        return None
    missing = math.inf
    if len(findings) == len(far) == 1 and far[0].names in decoders and not plan.request.overrides:
        missing = math.log(2 * far[0].distance / FAR_KL, 4)  # each bit quarters a divergence; aim at half the limit
    flagged = tuple(dict.fromkeys(name for _, names in findings for name in names))
    worst = ", ".join(f"{name} ({plan.layouts[name].bits} bits)" for name in flagged[:_NAMED])
    causes = "; ".join(dict.fromkeys(cause for cause, _ in findings))
    return Verdict(
        flagged,
        f"The quantized model may be far from the original: {causes}. The worst layers are {worst}, and "
        f"dynquant_hf.report(model) flags them. {_cure(plan, flagged, missing)}",
    )


def _limit(measurement: Measurement, is_made_up: bool) -> float:
    kl, error = (_MADE_UP_KL, _MADE_UP_ERROR) if is_made_up else (FAR_KL, FAR_ERROR)
    return kl if measurement.is_kl else error


def _findings(
    plan: Plan, far: list[Measurement], checked: set[str], errors: dict[str, float]
) -> Iterator[tuple[str, list[str]]]:
    for name, bits in plan.needs.items():
        if plan.layouts[name].bits < bits:
            yield f"an embedding table or output head that is not measured needs {bits} bits", [name]
    for each in far:
        size = f"a KL divergence of {each.distance:.2f}" if each.is_kl else f"an error of {each.distance:.0%}"
        yield f"on sample inputs its outputs have {size}", _costliest({n: plan.chosen[n].loss for n in each.names})
    recorded = {name: plan.chosen[name] for name in plan.statistics if name not in checked}
    stake = sum(each.stake for each in recorded.values())
    if stake and (error := (sum(each.loss for each in recorded.values()) / stake) ** 0.5) > _COARSE:
        losses = {name: each.loss for name, each in recorded.items()}
        yield f"the weights that matter have an error of {error:.0%}", _costliest(losses)
    blind = {name: error for name, error in errors.items() if name not in plan.statistics}
    squares = sum(error**2 * plan.layouts[name].numel for name, error in blind.items())
    is_coarse = squares > _COARSE**2 * _numel(plan, blind) > _COARSE**2 * _FAIR_SHARE * _numel(plan, errors)
    if is_coarse or max(blind.values(), default=0) > _RUINED:
        losses = {name: error**2 for name, error in blind.items()}
        yield f"weights that were not measured have errors of up to {max(blind.values()):.0%}", _costliest(losses)


def _numel(plan: Plan, layers: dict[str, float]) -> int:
    return sum(plan.layouts[name].numel for name in layers)


def _costliest(losses: dict[str, float]) -> list[str]:
    """Those that come near the worst."""
    ranked = sorted(losses, key=losses.__getitem__, reverse=True)[:_FLAGGED]
    return [name for name in ranked if not losses[name] < 0.25 * losses[ranked[0]]]


def _cure(plan: Plan, flagged: tuple[str, ...], missing: float) -> str:
    """The steps of one cure, and then each alternative that is enough by itself.

    `missing` bits for each weight should be enough, if that is finite.
    """
    request, layouts = plan.request, plan.layouts
    targets = [each for each in plan.targets.values() if each.name in flagged]
    fixed = {each.name: pattern for each in targets if (pattern := override_for(each, request))}
    cures = [" and ".join(steps)] if (steps := _steps(plan, flagged, fixed, missing)) else []
    # Floats would take their bytes from max_size, and would not help while the other layers are too coarse.
    narrowest = min((each.bits for name, each in layouts.items() if name not in flagged), default=0)
    if not cures or (request.max_bytes is None and narrowest >= SAFE_WIDTH and not fixed):
        if all(each.is_vocabulary for each in targets):
            cures.append("pass quantize_embeddings=False")
        cures.append("keep those layers float with modules_to_not_convert")
    hint = " calibration='auto' may also help." if request.calibration is None and not fixed else ""
    return f"To cure it, {', or '.join(cures)}.{hint}"


def _steps(plan: Plan, flagged: tuple[str, ...], fixed: dict[str, str], missing: float) -> list[str]:
    """What gives the flagged layers more bits. `fixed` has the pattern of each one that is overridden."""
    request, layouts = plan.request, plan.layouts
    short = {name: bits for name, bits in plan.needs.items() if layouts[name].bits < bits}
    wanted = {name: short.get(name, _wider(layouts[name].bits)) for name in flagged}
    wanted = {name: bits for name, bits in wanted.items() if bits > layouts[name].bits}
    if not wanted:
        return []
    overrides, steps = dict(request.overrides), []
    for name in wanted.keys() & fixed.keys():
        overrides[fixed[name]] = max(overrides[fixed[name]], wanted[name])
    is_coarse = bool(wanted.keys() - fixed.keys() - short.keys())
    if request.bits is not None:
        bits = _wider(request.bits) if is_coarse else request.bits
        overrides |= {name: need for name, need in short.items() if name not in fixed and need > bits}
        steps += [f"raise bits to {bits}"] if is_coarse else []
        steps += ["pass encoding='affine'"] if request.encoding == trellis.NAME and bits not in trellis.WIDTHS else []
    else:
        weights = sum(layout.numel for layout in layouts.values())
        if is_coarse and not short:
            more = max(weights, sum((SAFE_WIDTH - each.bits) * each.numel for each in layouts.values())) / 8
            more = min(more, missing * weights / 8)
        else:  # what the layers take at the widths that they need, with their present scales
            gains = {name: wanted.get(name, SAFE_WIDTH) - each.bits for name, each in layouts.items()}
            more = sum(max(0, gain) * layouts[name].numel for name, gain in gains.items()) / 8
        if request.max_bytes is not None:
            steps.append(f"raise max_size to {math.ceil(request.max_bytes + more)}")
        elif request.target_bits is not None and request.target_bits < _AMPLE_BITS:
            steps.append(f"raise target_bits to {math.ceil(20 * (request.target_bits + 8 * more / weights)) / 20}")
    return steps if overrides == request.overrides else [*steps, f"pass overrides={overrides}"]


def _wider(bits: int) -> int:
    return next((each for each in WIDTHS if each > bits and each >= SAFE_WIDTH), bits)
