"""The first step of the main job: each target's statistics, from whatever the source of calibration is."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.discovery import TOWERS, entries, fill_given, fill_made_up
from dynquant_hf.calibrate.findings import Calibration, Findings, ProbedPart
from dynquant_hf.calibrate.given import MINOR_SHARE, USER_TOKENS, Given, share
from dynquant_hf.calibrate.inputs import SIGNALS
from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.probe import measure, reading
from dynquant_hf.calibrate.running import Batch, NotFinite, ProbeError, as_batch, batches, hold_out
from dynquant_hf.calibrate.statistics import Statistics, by_target
from dynquant_hf.calibrate.store import filled_in
from dynquant_hf.calibrate.text import own_text, writes_text
from dynquant_hf.checkpoint.reader import FloatWeights
from dynquant_hf.nn.target import Target

# A decoder's result is checked on this many.
_CHECKED_TOKENS = 256
# The seeds of a part's inputs and of its labels. Each part starts afresh, so that its inputs can be made again.
_INPUTS, _LABELS = 0, 1


def calibrate(
    given: Given,
    skeleton: PreTrainedModel,
    targets: list[Target],
    weights: FloatWeights | None,
    make_draft: Callable[[FloatWeights], PreTrainedModel],
    tokens: int | None,
) -> Calibration:
    """`tokens` is how much text refinement wants, if it follows. The user's own data either gets used or raises."""
    found = Calibration(given.statistics, list(given.statistics), sequences=given.sequences)
    if given.needs_probe(targets, tokens):
        _probe(found, given, targets, weights, make_draft, tokens)
    found.statistics = {name: each.rounded() for name, each in found.statistics.items()}
    return found


def _probe(
    found: Calibration,
    given: Given,
    targets: list[Target],
    weights: FloatWeights | None,
    make_draft: Callable[[FloatWeights], PreTrainedModel],
    tokens: int | None,
) -> None:
    try:
        if weights is None:
            raise ProbeError("its weights cannot be read ahead of loading")
        found.draft = make_draft(weights)
        prober = _Prober(found, found.draft, targets, tokens)
        if given.batches:
            prober.on_given(given.batches)
        elif given.sequences:
            prober.on_text()
    except ProbeError as error:
        _refuse_nan(found.draft, [error])
        if given.batches or given.sequences:
            instead = "None" if found.draft is None else "'auto' or None"
            raise ValueError(
                f"The calibration data cannot be used on this model: {error}. Pass calibration={instead}."
            ) from None
        _say_not_probed(error, found, "")
        return
    errors = prober.on_own_inputs()
    _refuse_nan(found.draft, errors)
    if errors and share(prober.waiting(), targets) > 0.5:
        helps = _data_helps(prober.draft, errors[0])
        _say_not_probed(errors[0], found, "some of its inputs as calibration, or " if helps else "")


def resume(
    known: Findings, given: Given, draft: PreTrainedModel, targets: list[Target], tokens: int | None
) -> Calibration:
    """What `calibrate` gave when it found `known`. Each part gets the same inputs again, but is not measured."""
    found = replace(Calibration.recalled(known, draft), parts=[], draft=draft, sequences=known.text or given.sequences)
    prober = _Prober(found, draft, targets, tokens, known)
    if given.batches:
        prober.on_given(given.batches)
    if found.sequences and writes_text(draft):
        prober.on_text()
    for part in (each.within(draft) for each in known.parts if each.made_up):
        fill_made_up(part, _seeded(_INPUTS), prober.scale)
        found.parts.append(part)
    return found


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


@dataclass
class _Prober:
    """Adds one part after another to `found`. A layer keeps the statistics of the first part that reaches it."""

    found: Calibration
    draft: PreTrainedModel
    targets: list[Target]
    tokens: int | None
    #: Stands in for measuring.
    known: Findings | None = None

    @property
    def scale(self) -> int:
        """Refinement wants more inputs of every kind."""
        return 4 if self.tokens else 1

    def waiting(self, among: Collection[nn.Module] | None = None) -> list[Target]:
        """The targets that have no statistics yet."""
        return [each for each in self._within(among) if each.name not in self.found.statistics]

    def on_text(self) -> None:
        """Measure a decoder on the first `USER_TOKENS` or so of the user's text or of its own."""
        sequences = self.found.sequences or own_text(self.draft, _seeded(_INPUTS), self.tokens)
        probed = hold_out(sequences)[0] if self.tokens else sequences
        part = reading(self.draft, _first(probed, USER_TOKENS))
        part.held_out = [as_batch(ids) for ids in batches(_first(probed, _CHECKED_TOKENS), _CHECKED_TOKENS)]
        self._measure(part)
        self.found.sequences, self.found.is_own_text = sequences, not self.found.sequences

    def on_given(self, given: list[Batch]) -> None:
        """Every kind of input in `given` must find a use."""
        kinds = {name for each in given for name in each} & {*SIGNALS, "input_ids", self.draft.main_input_name}
        towers = [part for part in entries(self.draft) if part.method in TOWERS]
        whole, errors = Part(self.draft), []
        # A model that generates runs its towers on the way. Another may compare them, and need all of its inputs.
        for part in [whole, *towers] if self.draft.can_generate() else [*towers, whole]:
            needed = {TOWERS[part.method]} if part.method in TOWERS else kinds & part.arguments.keys()
            if usable := [each for each in given if kinds & needed & each.keys()]:
                try:
                    fill_given(part, usable, _seeded(_INPUTS), self.scale)
                    self._measure(part)
                    kinds -= needed
                except ProbeError as error:
                    errors.append(error)
        if kinds:
            raise errors[0] if errors else ProbeError(f"it takes no {min(kinds)}")

    def on_own_inputs(self) -> list[ProbeError]:
        """Measure what is left on the model's own text and on made-up inputs. Returns what went wrong."""
        errors = []
        if writes_text(self.draft) and not self.found.sequences and (self.tokens or self._is_worth(None)):
            try:
                self.on_text()
            except ProbeError as error:
                errors.append(error)
        for part in entries(self.draft):
            inside = set(part.model.modules())
            if part.method in TOWERS:
                is_due = bool(self.waiting(inside))
            elif part.model is self.draft:
                is_due = self._is_worth(inside) and not any(
                    each.model is self.draft and each.method == "forward" for each in self.found.parts
                )
            else:
                is_due = bool(self.waiting(inside)) and self.waiting(inside) == self._within(inside)
            try:
                if is_due and self.waiting(fill_made_up(part, _seeded(_INPUTS), self.scale)):
                    self._measure(part)
            except ProbeError as error:
                errors.append(error)
        return errors

    def _within(self, modules: Collection[nn.Module] | None) -> list[Target]:
        return [each for each in self.targets if modules is None or self.draft.get_submodule(each.name) in modules]

    def _is_worth(self, modules: Collection[nn.Module] | None) -> bool:
        waiting = self.waiting(modules)
        return share(waiting, self.targets) >= MINOR_SHARE or any(each.is_vocabulary for each in waiting)

    def _statistics(self, part: Part) -> Statistics:
        layers = {name: self.draft.get_submodule(name) for each in self.targets for name in (each.name, *each.tied)}
        return by_target(measure(part, layers, _seeded(_LABELS), bool(self.tokens and part.writes)), self.targets)

    def _recall(self, part: Part, known: Findings) -> None:
        place, statistics = ProbedPart.of(part, self.draft).place, self.found.statistics
        for each in known.parts:
            if each.place == place:
                part.names, part.encoder = each.names, each.encoder
                self.found.parts.append(part)
        if self.tokens and part.writes:  # couplings are too large to be kept
            measured = self._statistics(part)
            for name in measured.keys() & {*part.names, *known.recorded}:
                statistics[name] = replace(statistics[name], coupling=measured[name].coupling)

    def _measure(self, part: Part) -> None:
        if self.known is not None:
            return self._recall(part, self.known)
        found, measured = self.found, self._statistics(part)
        measured = {
            name: each for name, each in measured.items() if name in found.recorded or name not in found.statistics
        }
        if measured.keys() & set(found.recorded):
            known = filled_in({name: found.statistics[name] for name in found.recorded}, measured)
            found.statistics, found.recorded = found.statistics | known, list(known)
        elif measured:
            found.statistics, part.names = found.statistics | measured, list(measured)
            if part.made_up and part.method == "forward" and part.model.config.is_encoder_decoder:
                inside = self._within(set(part.model.get_encoder().modules()))
                part.encoder = [each.name for each in inside if each.name in measured and not each.is_vocabulary]
            found.parts.append(part)


def _first(sequences: list[Tensor], tokens: int) -> list[Tensor]:
    return sequences[: sum(total < tokens for total in accumulate(map(len, sequences))) + 1]


def _refuse_nan(draft: PreTrainedModel | None, errors: list[ProbeError]) -> None:
    """It looks like an overflow, but no dtype or data would cure it. Packed weights were checked as they were read."""
    if draft is not None and any(isinstance(error, NotFinite) for error in errors):
        for key, parameter in draft.named_parameters():
            if parameter.is_floating_point() and parameter.isnan().any():
                raise ValueError(f"{key} holds NaN, and so do the model's outputs; repair the checkpoint.") from None


def _data_helps(model: PreTrainedModel, error: ProbeError) -> bool:
    """An encoder of text is given only the token ids of the user's data, so it would fail as on made-up ones."""
    if isinstance(error, NotFinite) and writes_text(model):  # what overflows on its own text does so on the user's
        return False
    takes_signals = model.main_input_name != "input_ids" or not SIGNALS.keys().isdisjoint(Part(model).arguments)
    return takes_signals or model.can_generate()


def _say_not_probed(error: ProbeError, found: Calibration, remedy: str) -> None:
    found.has_failed = True
    which = "Layers without statistics are" if found.statistics else "It is"
    warnings.warn(
        f"The model cannot be probed: {error}. {which} quantized from weights alone, which is less accurate. "
        f"Pass {remedy}calibration=None to ask for this.",
        stacklevel=1,
    )
