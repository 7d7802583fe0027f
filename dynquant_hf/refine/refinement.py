"""Refines any packed decoder toward float weights, which are read one block at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.draft import moved
from dynquant_hf.calibrate.progress import track
from dynquant_hf.calibrate.running import LOGITS_AT_ONCE, ProbeError, batches, hold_out, kl_divergence, quick_products
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.calibrate.text import vocabulary_size
from dynquant_hf.format import Layout, trellis
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.request import Request
from dynquant_hf.refine.distillation import BATCHES, distil
from dynquant_hf.refine.hessians import record_inputs, up_to_head
from dynquant_hf.refine.regression import Samples
from dynquant_hf.refine.stack import Batch, Stack
from dynquant_hf.refine.sweep import Sweep, holding
from dynquant_hf.solve.feedback import STARTS
from dynquant_hf.solve.fit import Fit, full_search

_BATCH_TOKENS, _SMALL_BATCH_TOKENS = 1024, 256
# Columns that each trellis search settles in a thorough sweep. It looks twice as far ahead, for twice the work.
_SETTLED = 32


class NoGain(ProbeError):
    """The refined model is no closer to the original than the one before."""


def tokens_wanted(targets: list[Target], request: Request) -> int | None:
    """Several for each input of the widest layer, and more where experts share them out. None for no refinement.

    Portable weights have no column scale and coarse centres, which a short refinement makes up for. A trellis always
    needs its inputs' correlations.
    """
    widest = max(target.shape[2] * min(4, target.shape[0]) for target in targets)
    tokens = min(32768, 7 * widest)
    if request.effort == "best":
        return tokens
    return tokens // 4 if request.portable or request.encoding == trellis.NAME else None


@dataclass
class Refinement:
    """The layers of `model` are replaced as the work goes on, whether or not the result is then judged better."""

    model: PreTrainedModel
    targets: list[Target]
    read: Callable[[Target], Tensor]  # the float [E, N, K] to aim at
    portable: bool = False
    statistics: Statistics = field(default_factory=dict)
    #: What `model` packs but the result keeps float.
    float_targets: list[Target] = field(default_factory=list)
    backend: str = "auto"
    #: For layers that do not hold their planned layout yet. A quick sweep first fits every layer of the blocks.
    pending: dict[str, Layout] = field(default_factory=dict)
    #: Whether to go on to the thorough sweep and to distillation.
    thorough: bool = True
    fits: dict[str, Fit] = field(default_factory=dict, init=False)
    #: The KL divergence on held-out text, with the fits that `run` returned.
    score: float = field(default=0.0, init=False)

    def __post_init__(self) -> None:
        self.device = self.model.device

    def run(self, sequences: list[Tensor]) -> dict[str, Fit]:
        """The fits, on the CPU, that bring held-out text closer to the original than the present weights do."""
        text, held_out = hold_out(sequences)
        fitting, judging = self._batches(text, _BATCH_TOKENS), self._batches(held_out, _SMALL_BATCH_TOKENS)
        # Portable row scales must stay powers of two.
        size = max(_SMALL_BATCH_TOKENS, sum(map(len, text)) // BATCHES)
        taught = self._batches(text, size) if self.thorough and not self.portable else []
        with quick_products(self.device):
            stack = Stack.find(self.model, [target.name for target in self.targets], fitting[0][:1, :16])
            if self.pending:
                states, wanted = self._sweep(stack, fitting, judging, thorough=False)
                self.score = self._divergence(stack, wanted, self._last_states(stack, judging))
            if self.thorough:
                kept, before = dict(self.fits), self._last_states(stack, judging)
                states, wanted = self._sweep(stack, fitting, judging + taught, thorough=True)
                wanted, lessons = wanted[: len(judging)], wanted[len(judging) :]
                self.score = self._divergence(stack, wanted, before)
                if not self._judge(stack, wanted, kept) and not kept:
                    raise NoGain(f"it made held-out text no better than a KL divergence of {self.score:.4g}")
            blocks = list(self.fits)
            self._refine_head(stack, states, wanted)
            if taught:
                kept = dict(self.fits)
                self._distil(stack, blocks, lessons)
                self._judge(stack, wanted, kept)
            return self.fits

    def _batches(self, sequences: list[Tensor], tokens: int) -> list[Tensor]:
        return [ids.to(self.device) for ids in batches(sequences, tokens)]

    def _judge(self, stack: Stack, wanted: list[Batch], earlier: dict[str, Fit]) -> bool:
        """Keep the last stage if it improved held-out text, and otherwise go back to the `earlier` fits."""
        score = self._divergence(stack, wanted, self._last_states(stack, [batch.ids for batch in wanted]))
        if score < self.score:
            self.score = score
            return True
        self.fits = {}
        for target in (each for each in self.targets if each.name in earlier):
            self._install(target, earlier[target.name])
        return False

    def _install(self, target: Target, fit: Fit) -> None:
        target.install(self.model, fit.weight.to(self.device))
        self.fits[target.name] = replace(fit, weight=fit.weight.to("cpu"))

    def _original(self, target: Target) -> Tensor:
        return moved(self.read(target), self.device)

    def _weights(self, targets: list[Target]) -> dict[str, Tensor]:
        weights = {target: self._original(target) for target in targets}
        return {name: each for target, each in weights.items() for name in (target.name, *target.tied)}

    def _holding(self, targets: list[Target]) -> AbstractContextManager[None]:
        return holding(self.model, self._weights(targets))

    def _outside(self, stack: Stack) -> list[Target]:
        prefixes = tuple(f"{block}." for block in stack.blocks)
        return [each for each in self.targets if not each.name.startswith(prefixes)] + self.float_targets

    def _last_states(self, stack: Stack, texts: list[Tensor]) -> list[Tensor]:
        with self._holding(self.float_targets):
            return [stack.run_all(stack.enter(ids)) for ids in texts]

    def _ends(self, stack: Stack) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The float weights outside the blocks: all that the original has, and those that the result keeps."""
        original = self._weights(self._outside(stack))
        return original, {name: original[name] for each in self.float_targets for name in (each.name, *each.tied)}

    def _divergence(self, stack: Stack, wanted: list[Batch], found: list[Tensor]) -> float:
        """From the last hidden states of the original and of the model, a few positions' logits at a time."""
        original, floats = self._ends(stack)
        total, vocabulary = 0.0, vocabulary_size(self.model)
        for batch, hidden in zip(wanted, found, strict=True):
            step = max(1, LOGITS_AT_ONCE // (2 * vocabulary * len(batch.ids)))
            # Positions can be told apart only in the usual layout of a hidden state.
            step = step if hidden.shape[:2] == batch.ids.shape else max(*hidden.shape, *batch.ids.shape)
            for ids, theirs, ours in zip(
                *(each.split(step, 1) for each in (batch.ids, batch.hidden, hidden)), strict=True
            ):
                with holding(self.model, original):
                    reference = stack.logits(ids, theirs)
                with holding(self.model, floats):
                    total += ids.numel() * kl_divergence([reference], [stack.logits(ids, ours)])
        return total / sum(batch.ids.numel() for batch in wanted)

    def _distil(self, stack: Stack, names: list[str], lessons: list[Batch]) -> None:
        original, floats = self._ends(stack)

        def teach(batch: Batch) -> Tensor:
            with holding(self.model, original):
                return stack.logits(batch.ids, batch.hidden)

        with holding(self.model, floats):
            weights = distil(self.model, {name: self.fits[name].error for name in names}, lessons, teach)
        for target in (each for each in self.targets if each.name in weights):
            self._install(target, replace(self.fits[target.name], weight=weights[target.name]))

    def _refine_layer(self, target: Target, weight: Tensor, samples: Samples, thorough: bool = True) -> None:
        layout = self.pending.get(target.name) or self.model.get_submodule(target.name).layout
        search, measured = full_search(layout.bits, self.portable, STARTS), self.statistics.get(target.name)
        search = replace(search, settled=_SETTLED) if thorough else search
        with naming(target.name):
            fit = samples.fit(weight, layout, search, measured.coupling if measured else None, self.backend)
        self._install(target, fit)

    def _sweep(
        self, stack: Stack, fitting: list[Tensor], judging: list[Tensor], thorough: bool
    ) -> tuple[list[Batch], list[Batch]]:
        """Refine every block. Gives the last hidden states: those for the head, and the original's of `judging`."""
        prefixes, by_name = tuple(f"{block}." for block in stack.blocks), {each.name: each for each in self.targets}
        for block in stack.blocks.values():
            block.cpu()
        with self._holding(self.float_targets):
            states = [stack.enter(ids) for ids in fitting]
        with self._holding(self._outside(stack)):
            original, held_out = [stack.enter(ids).hidden for ids in fitting], [stack.enter(ids) for ids in judging]
        first_token = {name: measured.first_token for name, measured in self.statistics.items()}
        sweep = Sweep(stack, states, original, first_token)
        doing = "correcting rounding errors" if thorough else "coding the layers"
        for index, block in enumerate(track(stack.blocks.values(), doing)):
            block.to(self.device)
            weights = {name: self._original(each) for name, each in by_name.items() if name.startswith(prefixes[index])}
            with holding(self.model, weights):
                for batch in held_out:
                    batch.hidden = stack.run(index, batch, batch.hidden)
            for name, samples in (sweep.through if thorough else sweep.along_original)(index, weights):
                self._refine_layer(by_name[name], weights[name], samples, thorough)
            block.cpu()
        self.model.to(self.device)
        return states, held_out

    def _refine_head(self, stack: Stack, states: list[Batch], wanted: list[Batch]) -> None:
        head = self.model.get_output_embeddings()
        for target in self.targets:
            if any(self.model.get_submodule(name) is head for name in (target.name, *target.tied)):

                def run() -> None:
                    for batch in states:
                        up_to_head(self.model, partial(stack.logits, batch.ids, batch.hidden))

                if seen := record_inputs({"head": head}, run):
                    kept, plain = dict(self.fits), self.model.get_submodule(target.name).packed
                    self._refine_layer(target, self._original(target), Samples(seen["head"]))
                    if not self._judge(stack, wanted, kept):
                        target.install(self.model, plain)
