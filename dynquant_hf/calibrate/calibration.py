"""The first step of the main job: each target's statistics, from whatever the source of calibration is."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.data import token_sequences
from dynquant_hf.calibrate.discovery import TOWERS, entries, fill_given, fill_made_up
from dynquant_hf.calibrate.inputs import SIGNALS, classified, examples
from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.probe import measure
from dynquant_hf.calibrate.running import Batch, ProbeError, as_batch, batches, hold_out
from dynquant_hf.calibrate.source import Batches, Recorded, Source, UserData
from dynquant_hf.calibrate.statistics import Statistics, by_target
from dynquant_hf.calibrate.store import filled_in, recorded
from dynquant_hf.calibrate.text import own_text, writes_text
from dynquant_hf.checkpoint.reader import FloatWeights
from dynquant_hf.nn.target import Target

#: How much of the user's text is probed. More did not measure better.
USER_TOKENS = 2048
_FEW_TOKENS = 128
# A decoder's result is checked on this many.
_CHECKED_TOKENS = 256
# Layers that hold less than this share of the weights are not worth a pass of their own.
_MINOR_SHARE = 0.1


@dataclass
class Calibration:
    statistics: Statistics = field(default_factory=dict)
    #: The layers whose statistics are in the unit of a fine-tune's loss. The others belong to one of `parts`.
    recorded: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    #: The model that was probed, and a decoder's text.
    draft: PreTrainedModel | None = None
    sequences: list[Tensor] = field(default_factory=list)


def calibrate(
    source: Source,
    skeleton: PreTrainedModel,
    targets: list[Target],
    weights: FloatWeights | None,
    make_draft: Callable[[FloatWeights], PreTrainedModel],
    tokens: int | None,
) -> Calibration:
    """`tokens` is how much text refinement wants, if it follows. The user's own data either gets used or raises."""
    found = Calibration()
    given: list[Batch] = []
    match classified(source, skeleton) if isinstance(source, UserData) else source:
        case None:
            return found
        case Recorded(folder):
            known = recorded(folder, skeleton, targets, weights.read if weights else None)
            found = Calibration(known, list(known))
            # A fine-tune does not see inside float expert banks, below its first trainable layer, or a fused head.
            unseen = [target for target in targets if target.name not in known]
            if _share(unseen, targets) < _MINOR_SHARE and not tokens and not any(t.is_vocabulary for t in unseen):
                return found
        case Batches() as own:
            given = examples(own, skeleton)
        case UserData(data):
            found.sequences = _read_text(data, skeleton, max(USER_TOKENS, tokens or 0))
            if not writes_text(skeleton):
                given = [as_batch(ids[None]) for ids in found.sequences]
    is_users = bool(given or found.sequences)
    try:
        if weights is None:
            raise ProbeError("its weights cannot be read ahead of loading")
        found.draft = make_draft(weights)
        prober = _Prober(found, found.draft, targets, tokens)
        if given:
            prober.on_given(given)
        elif found.sequences:
            prober.on_text()
    except ProbeError as error:
        if is_users:
            raise ValueError(
                f"The calibration data cannot be used on this model: {error}. Pass calibration='auto' or None."
            ) from None
        _say_not_probed(error, found, "" if weights is None else "some of its inputs as calibration, or ")
        return found
    errors = prober.on_own_inputs()
    if errors and _share(prober.waiting(), targets) > 0.5:
        _say_not_probed(errors[0], found, "some of its inputs as calibration, or ")
    return found


@dataclass
class _Prober:
    """Adds one part after another to `found`. A layer keeps the statistics of the first part that reaches it."""

    found: Calibration
    draft: PreTrainedModel
    targets: list[Target]
    tokens: int | None
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def scale(self) -> int:
        """Refinement wants more inputs of every kind."""
        return 4 if self.tokens else 1

    def waiting(self, among: Collection[nn.Module] | None = None) -> list[Target]:
        """The targets that have no statistics yet."""
        return [each for each in self._within(among) if each.name not in self.found.statistics]

    def on_text(self) -> None:
        """Measure a decoder on the first `USER_TOKENS` or so of the user's text or of its own."""
        sequences = self.found.sequences or own_text(self.draft, self.generator, self.tokens)
        probed = hold_out(sequences)[0] if self.tokens else sequences
        part = Part.reading(self.draft, _first(probed, USER_TOKENS))
        part.held_out = [as_batch(ids) for ids in batches(_first(probed, _CHECKED_TOKENS), _CHECKED_TOKENS)]
        self._measure(part)
        self.found.sequences = sequences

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
                    fill_given(part, usable, self.generator, self.scale)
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
                if is_due and self.waiting(fill_made_up(part, self.generator, self.scale)):
                    self._measure(part)
            except ProbeError as error:
                errors.append(error)
        return errors

    def _within(self, modules: Collection[nn.Module] | None) -> list[Target]:
        return [each for each in self.targets if modules is None or self.draft.get_submodule(each.name) in modules]

    def _is_worth(self, modules: Collection[nn.Module] | None) -> bool:
        waiting = self.waiting(modules)
        return _share(waiting, self.targets) >= _MINOR_SHARE or any(each.is_vocabulary for each in waiting)

    def _measure(self, part: Part) -> None:
        found, names = self.found, [name for target in self.targets for name in (target.name, *target.tied)]
        layers = {name: self.draft.get_submodule(name) for name in names}
        measured = by_target(measure(part, layers, self.generator, bool(self.tokens and part.writes)), self.targets)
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


def _read_text(data: object, model: PreTrainedModel, tokens: int) -> list[Tensor]:
    sequences = token_sequences(data, model, tokens)
    if (count := sum(map(len, sequences))) < _FEW_TOKENS:
        warnings.warn(
            f"The calibration data has only {count} tokens, which is less accurate than calibration='auto'. "
            f"Give about {USER_TOKENS}.",
            stacklevel=1,
        )
    return sequences


def _first(sequences: list[Tensor], tokens: int) -> list[Tensor]:
    return sequences[: sum(total < tokens for total in accumulate(map(len, sequences))) + 1]


def _share(some: list[Target], targets: list[Target]) -> float:
    return sum(target.numel for target in some) / sum(target.numel for target in targets)


def _say_not_probed(error: ProbeError, found: Calibration, remedy: str) -> None:
    which = "Layers without statistics are" if found.statistics else "It is"
    warnings.warn(
        f"The model cannot be probed: {error}. {which} quantized from weights alone, which is less accurate. "
        f"Pass {remedy}calibration=None to ask for this.",
        stacklevel=1,
    )
