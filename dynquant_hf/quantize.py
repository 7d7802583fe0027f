"""Everything that happens before weights are loaded: select, probe, price, allocate."""

import gc
import warnings
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.data import token_sequences
from dynquant_hf.calibrate.draft import Draft
from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.isolation import isolated
from dynquant_hf.calibrate.probe import ProbeError, check_writes_text
from dynquant_hf.calibrate.recorded import (
    USER_TOKENS,
    filled_in,
    is_auto,
    own_text,
    probe,
    recorded,
    running_foreign_code,
    statistics_folder,
)
from dynquant_hf.calibrate.statistics import LayerStatistics
from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.format import Layout
from dynquant_hf.nn.naming import naming
from dynquant_hf.plan.budget import choose_layouts, packed_budget
from dynquant_hf.plan.fused import fused_sets
from dynquant_hf.plan.price import balance_for, price, schemes_for
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.select import Target, select, warn_about
from dynquant_hf.refine.refinement import Refinement, hold_out, say_not_refined, tokens_wanted
from dynquant_hf.solve.balance import Profile, profile_weight
from dynquant_hf.solve.fit import Fit, fit_weight, full_search

_SEED = 0
_FEW_TOKENS = 128


@dataclass
class Plan:
    request: Request
    targets: dict[str, Target]  # by the name of the float parameter
    kept_float: dict[str, str]
    layouts: dict[str, Layout]  # these three by module name
    profiles: dict[str, Profile]
    statistics: dict[str, LayerStatistics]
    #: What refinement has fitted ahead of loading, on the CPU.
    refined: dict[str, Fit] = field(default_factory=dict)

    def fit(self, target: Target, stored: Tensor) -> Fit:
        """Quantize the float parameter on its device."""
        with naming(target.key), isolated(stored.device):
            if done := self.refined.get(target.name):
                return replace(done, weight=done.weight.to(stored.device))
            return self.plain_fit(target, target.arrange(stored))

    def plain_fit(self, target: Target, weight: Tensor) -> Fit:
        """Quantize `weight [E, N, K]` without error feedback."""
        with torch.autocast(weight.device.type, enabled=False):
            layout, profile = self.layouts[target.name], self.profiles.get(target.name) or profile_weight(weight)
            balance = balance_for(target, self.request, profile, self.statistics.get(target.name))
            return fit_weight(weight, layout, balance, full_search(layout.bits, self.request.portable))


@dataclass
class _Probed:
    """What refinement goes on with."""

    draft: PreTrainedModel
    drafted: list[Target]
    sequences: list[Tensor]


def make_plan(model: PreTrainedModel, checkpoint: Checkpoint | None, request: Request, device: torch.device) -> Plan:
    """`model` is the float skeleton. With no checkpoint to read ahead in, widths follow from shapes alone."""

    def is_stored(key: str) -> bool:
        return checkpoint is None or key in checkpoint

    selection = select(model, is_stored, request.skip, request.quantize_embeddings)
    targets = selection.targets
    if not targets:
        reasons = "; ".join(sorted(set(selection.kept_float.values())))
        raise ValueError(f"{type(model).__name__} has no weight to pack ({reasons}). Load it without quantization.")
    warn_about(model, selection, request.skip)
    schemes = schemes_for(targets, request)
    budget = packed_budget(model, targets, request, schemes)
    plan = Plan(request, {target.key: target for target in targets}, selection.kept_float, {}, {}, {})
    with isolated(device):
        probed = None
        if request.calibration is None and request.effort == "best":
            say_not_refined("it needs text, and calibration=None allows none")
        if request.calibration is not None:
            roomy = budget is None or budget * 8 > 3.2 * sum(target.numel for target in targets)
            probed = _calibrate(plan, model, checkpoint, 4 if roomy else 3, device)
            gc.collect()  # the draft's modules refer to each other
        options = {}
        for target in tqdm(targets, desc="Choosing widths", leave=False):
            if checkpoint is None:
                weight = torch.randn(1, 16, target.shape[2], dtype=torch.float32, device="cpu")
                profile = profile_weight(weight)
            else:
                weight = _read(checkpoint, target)
                profile = plan.profiles.get(target.name) or _profile(plan, target, weight.to(device))
            statistics = plan.statistics.get(target.name)
            options[target.name] = price(target, request, schemes[target.name], weight, profile, statistics)
        sets = fused_sets(targets) if request.portable else [[target] for target in targets]
        plan.layouts = choose_layouts(options, [[each.name for each in set_] for set_ in sets], plan.statistics, budget)
        if probed and checkpoint:
            _refine(plan, probed, checkpoint)
            del probed
            gc.collect()
    trim_heap()
    return plan


def _refine(plan: Plan, probed: _Probed, checkpoint: Checkpoint) -> None:
    targets, floats = list(plan.targets.values()), [each for each in probed.drafted if each.key not in plan.targets]
    read, portable = partial(_read, checkpoint), plan.request.portable
    try:
        check_writes_text(probed.draft)
        with running_foreign_code():
            refinement = Refinement(probed.draft, targets, floats, plan.statistics, read, plan.plain_fit, portable)
            plan.refined = refinement.run(probed.sequences)
    except ProbeError as error:
        if plan.request.effort == "best":
            say_not_refined(error)


def _read(checkpoint: Checkpoint, target: Target) -> Tensor:
    with naming(target.key):
        return target.arrange(checkpoint.read(target.key))


def _profile(plan: Plan, target: Target, weight: Tensor) -> Profile:
    with naming(target.key):
        plan.profiles[target.name] = profile_weight(weight)
    return plan.profiles[target.name]


def _calibrate(
    plan: Plan, skeleton: PreTrainedModel, checkpoint: Checkpoint | None, bits: int, device: torch.device
) -> _Probed | None:
    """Fill in `plan.statistics`. The user's own data either gets used or raises."""
    calibration, targets, given = plan.request.calibration, list(plan.targets.values()), None
    tokens = tokens_wanted(targets, plan.request)
    if folder := statistics_folder(calibration):
        plan.statistics = recorded(folder, skeleton, targets, partial(_read, checkpoint) if checkpoint else None)
        # A fine-tune does not see inside float expert banks, nor below its first trainable layer.
        unseen = sum(target.numel for target in targets if target.name not in plan.statistics)
        if unseen < 0.1 * sum(target.numel for target in targets) and not tokens:
            return None
    elif not is_auto(calibration):
        given = token_sequences(calibration, skeleton, max(USER_TOKENS, tokens or 0))
        if (count := sum(map(len, given))) < _FEW_TOKENS:
            warnings.warn(
                f"The calibration data has only {count} tokens, which is less accurate than calibration='auto'. "
                f"Give about {USER_TOKENS}.",
                stacklevel=1,
            )
    try:
        if checkpoint is None:
            raise ProbeError("it is loaded from a state_dict and not from files")
        if given is None:
            check_writes_text(skeleton)
        # The draft packs the vocabulary as well, which makes it smaller and quicker to sample.
        drafted = select(skeleton, checkpoint.__contains__, plan.request.skip, embeddings=True).targets
        draft, generator = (
            _draft(plan, skeleton, drafted, checkpoint, bits, device),
            torch.Generator().manual_seed(_SEED),
        )
        sequences = given or own_text(draft, generator, tokens)
        probed = probe(draft, targets, hold_out(sequences)[0] if tokens else sequences, generator, bool(tokens))
        plan.statistics = filled_in(plan.statistics, probed)
        return _Probed(draft, drafted, sequences) if tokens else None
    except ProbeError as error:
        if given is not None:
            raise ValueError(
                f"The calibration data cannot be used on this model: {error}. Pass calibration=None."
            ) from None
        which = "Layers without recorded statistics are" if folder else "It is"
        effort = ', and effort="best" does not apply' if plan.request.effort == "best" else ""
        remedy = "texts as calibration, or " if skeleton.main_input_name == "input_ids" and checkpoint else ""
        warnings.warn(
            f"The model cannot be probed: {error}. {which} quantized from weights alone, which is less "
            f"accurate{effort}. Pass {remedy}calibration=None to ask for this.",
            stacklevel=1,
        )
        return None


def _draft(
    plan: Plan,
    skeleton: PreTrainedModel,
    drafted: list[Target],
    checkpoint: Checkpoint,
    bits: int,
    device: torch.device,
) -> PreTrainedModel:
    draft = Draft.start(skeleton, drafted, bits, device)
    for target in tqdm(drafted, desc="Drafting", leave=False):
        weight = _read(checkpoint, target).to(device)
        draft.add(target, weight, _profile(plan, target, weight))
    return draft.finish(checkpoint)
