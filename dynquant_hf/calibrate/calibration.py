"""The first step of the main job: each target's statistics, from whatever the source of calibration is."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.data import token_sequences
from dynquant_hf.calibrate.probe import measure
from dynquant_hf.calibrate.running import ProbeError, hold_out, running_foreign_code
from dynquant_hf.calibrate.source import Recorded, Source, UserData
from dynquant_hf.calibrate.statistics import Statistics, by_target
from dynquant_hf.calibrate.store import filled_in, recorded
from dynquant_hf.calibrate.text import check_writes_text, own_text
from dynquant_hf.checkpoint.reader import FloatWeights
from dynquant_hf.nn.target import Target

#: How much of the user's data is probed. More did not measure better.
USER_TOKENS = 2048
_FEW_TOKENS = 128


@dataclass
class Calibration:
    statistics: Statistics = field(default_factory=dict)
    #: The model that was probed and its text, which are kept only for refinement.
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
    known: Statistics = {}
    given = None
    match source:
        case None:
            return Calibration()
        case Recorded(folder):
            known = recorded(folder, skeleton, targets, weights.read if weights else None)
            # A fine-tune does not see inside float expert banks, nor below its first trainable layer.
            unseen = sum(target.numel for target in targets if target.name not in known)
            if unseen < 0.1 * sum(target.numel for target in targets) and not tokens:
                return Calibration(known)
        case UserData(data):
            given = token_sequences(data, skeleton, max(USER_TOKENS, tokens or 0))
            if (count := sum(map(len, given))) < _FEW_TOKENS:
                warnings.warn(
                    f"The calibration data has only {count} tokens, which is less accurate than calibration='auto'. "
                    f"Give about {USER_TOKENS}.",
                    stacklevel=1,
                )
    try:
        if weights is None:
            raise ProbeError("it is loaded from a state_dict and not from files")
        if given is None:
            check_writes_text(skeleton)
        draft, generator = make_draft(weights), torch.Generator().manual_seed(0)
        sequences = given or own_text(draft, generator, tokens)
        probed = probe(draft, targets, hold_out(sequences)[0] if tokens else sequences, generator, bool(tokens))
        return Calibration(filled_in(known, probed), draft if tokens else None, sequences)
    except ProbeError as error:
        if given is not None:
            raise ValueError(
                f"The calibration data cannot be used on this model: {error}. Pass calibration=None."
            ) from None
        which = "Layers without recorded statistics are" if known else "It is"
        effort = ", and is not refined" if tokens else ""
        remedy = "texts as calibration, or " if skeleton.main_input_name == "input_ids" and weights else ""
        warnings.warn(
            f"The model cannot be probed: {error}. {which} quantized from weights alone, which is less "
            f"accurate{effort}. Pass {remedy}calibration=None to ask for this.",
            stacklevel=1,
        )
        return Calibration(known)


def probe(
    draft: PreTrainedModel, targets: list[Target], sequences: list[Tensor], generator: torch.Generator, coupled: bool
) -> Statistics:
    """Measure `draft` on the first `USER_TOKENS` or so of `sequences`."""
    layers = {name: draft.get_submodule(name) for target in targets for name in (target.name, *target.tied)}
    count = sum(total < USER_TOKENS for total in accumulate(map(len, sequences))) + 1
    with running_foreign_code():
        return by_target(measure(draft, layers, sequences[:count], generator, coupled), targets)
