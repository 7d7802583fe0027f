"""What the user gives to calibrate on, read once: a stream cannot be read twice, and the cache needs a digest first."""

import hashlib
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.data import token_sequences
from dynquant_hf.calibrate.inputs import classified, examples
from dynquant_hf.calibrate.running import Batch, as_batch
from dynquant_hf.calibrate.source import Batches, Recorded, Source, UserData
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.calibrate.store import recorded
from dynquant_hf.calibrate.text import vocabulary_size, writes_text
from dynquant_hf.checkpoint.reader import FloatWeights
from dynquant_hf.nn.target import Target

#: How much of the user's text is probed. More did not measure better.
USER_TOKENS = 2048
_FEW_TOKENS = 128
# Fewer different tokens than this are too uniform, unless the vocabulary is small, as one for proteins is.
_FEW_KINDS, _SMALL_VOCABULARY = 32, 4096
#: Layers that hold less than this share of the weights are not worth a pass of their own.
MINOR_SHARE = 0.1


@dataclass(frozen=True)
class Given:
    """With nothing in it, the model makes up its own inputs."""

    may_probe: bool = True
    #: From a fine-tune.
    statistics: Statistics = field(default_factory=dict)
    sequences: list[Tensor] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)

    def needs_probe(self, targets: list[Target], tokens: int | None) -> bool:
        """A fine-tune does not see inside float expert banks, below its first trainable layer, or a fused head."""
        unseen = [target for target in targets if target.name not in self.statistics]
        is_worth = share(unseen, targets) >= MINOR_SHARE or any(target.is_vocabulary for target in unseen)
        return self.may_probe and (is_worth or bool(tokens))

    def digest(self) -> str:
        """Of the tokens and not of the text, so it follows the tokenizer too."""
        named = [("", ids) for ids in self.sequences] + [pair for batch in self.batches for pair in batch.items()]
        named += [(name, values) for name, each in self.statistics.items() for values in (each.inputs, each.outputs)]
        digest = hashlib.sha256(repr((self.may_probe, [len(batch) for batch in self.batches])).encode())
        for name, values in named:
            digest.update(f"{name} {values.dtype} {list(values.shape)}".encode())
            flat = values.flatten().cpu().clone(memory_format=torch.contiguous_format)
            digest.update(flat.view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


def share(some: list[Target], targets: list[Target]) -> float:
    return sum(target.numel for target in some) / sum(target.numel for target in targets)


def read_given(
    source: Source, skeleton: PreTrainedModel, targets: list[Target], weights: FloatWeights | None, tokens: int | None
) -> Given:
    """`tokens` is how much text refinement wants, if it follows."""
    match classified(source, skeleton) if isinstance(source, UserData) else source:
        case Recorded(folder):
            return Given(statistics=recorded(folder, skeleton, targets, weights.read if weights else None))
        case Batches() as own:
            return Given(batches=examples(own, skeleton))
        case UserData(data):
            sequences = _read_text(data, skeleton, max(USER_TOKENS, tokens or 0))
            batches = [] if writes_text(skeleton) else [as_batch(ids[None]) for ids in sequences]
            return Given(sequences=sequences, batches=batches)
    return Given(may_probe=source is not None)


def _read_text(data: object, model: PreTrainedModel, tokens: int) -> list[Tensor]:
    sequences = token_sequences(data, model, tokens)
    if (count := sum(map(len, sequences))) < _FEW_TOKENS:
        warnings.warn(
            f"The calibration data has only {count} tokens, which is less accurate than calibration='auto'. "
            f"Give about {USER_TOKENS}.",
            stacklevel=1,
        )
    elif (kinds := len(torch.cat(sequences).unique())) < _FEW_KINDS and vocabulary_size(model) > _SMALL_VOCABULARY:
        warnings.warn(
            f"The calibration data has only {kinds} different tokens, so the model may be inaccurate on any other "
            "text. Give more varied data, or pass calibration='auto'.",
            stacklevel=1,
        )
    return sequences
