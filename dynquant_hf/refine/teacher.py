"""Makes a packed decoder stand in for its original, with float weights that are read only while they are needed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.running import LOGITS_AT_ONCE, kl_divergence
from dynquant_hf.calibrate.text import vocabulary_size
from dynquant_hf.checkpoint.transfer import moved
from dynquant_hf.nn.target import Target
from dynquant_hf.refine.stack import Batch, Stack
from dynquant_hf.refine.sweep import holding


@dataclass
class Teacher:
    model: PreTrainedModel
    stack: Stack
    read: Callable[[Target], Tensor]  # the float [E, N, K]
    targets: list[Target]
    #: What `model` packs but the result keeps float.
    float_targets: list[Target]

    def __post_init__(self) -> None:
        prefixes = tuple(f"{block}." for block in self.stack.blocks)
        self.device = self.model.device
        self._ends = [each for each in self.targets if not each.name.startswith(prefixes)] + self.float_targets

    def weights(self, targets: list[Target]) -> dict[str, Tensor]:
        weights = {target: moved(self.read(target), self.device) for target in targets}
        return {name: each for target, each in weights.items() for name in (target.name, *target.tied)}

    def as_result(self) -> AbstractContextManager[None]:
        """Inside, the model is the one that the user will get."""
        return holding(self.model, self.weights(self.float_targets))

    def with_original_ends(self) -> AbstractContextManager[None]:
        """Inside, all that lies before and after the blocks is the original's."""
        return holding(self.model, self.weights(self._ends))

    @contextmanager
    def teaching(self) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
        """Like `as_result`, with a function from token ids and the original's last hidden states to its logits."""
        original = self.weights(self._ends)

        def logits(ids: Tensor, hidden: Tensor) -> Tensor:
            with holding(self.model, original):
                return self.stack.logits(ids, hidden)

        floats = {name: original[name] for each in self.float_targets for name in (each.name, *each.tied)}
        with holding(self.model, floats):
            yield logits

    def last_states(self, texts: list[Tensor]) -> list[Tensor]:
        """Those of the packed model."""
        with self.as_result():
            return [self.stack.run_all(self.stack.enter(ids)) for ids in texts]

    def divergence(self, wanted: list[Batch], found: list[Tensor] | None = None) -> float:
        """From the last hidden states of the original and of the model, a few positions' logits at a time."""
        total, vocabulary, stack = 0.0, vocabulary_size(self.model), self.stack
        with self.teaching() as original:
            found = found or [stack.run_all(stack.enter(batch.ids)) for batch in wanted]
            for batch, hidden in zip(wanted, found, strict=True):
                step = max(1, LOGITS_AT_ONCE // (2 * vocabulary * len(batch.ids)))
                # Positions can be told apart only in the usual layout of a hidden state.
                step = step if hidden.shape[:2] == batch.ids.shape else max(*hidden.shape, *batch.ids.shape)
                parts = (each.split(step, 1) for each in (batch.ids, batch.hidden, hidden))
                for ids, theirs, ours in zip(*parts, strict=True):
                    total += ids.numel() * kl_divergence([original(ids, theirs)], [stack.logits(ids, ours)])
        return total / sum(batch.ids.numel() for batch in wanted)
