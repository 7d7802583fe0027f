"""Refines any packed decoder toward float weights, which are read one block at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.progress import track
from dynquant_hf.calibrate.running import ProbeError, batches, hold_out, quick_products
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.format import Layout, trellis
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.request import Request
from dynquant_hf.refine.distillation import BATCHES, distil
from dynquant_hf.refine.hessians import record_inputs, up_to_head
from dynquant_hf.refine.regression import Samples
from dynquant_hf.refine.stack import Batch, Stack
from dynquant_hf.refine.sweep import Sweep, holding
from dynquant_hf.refine.teacher import Teacher
from dynquant_hf.solve.feedback import STARTS
from dynquant_hf.solve.fit import Fit, full_search

_MOST_TOKENS, _BATCH_TOKENS, _SMALL_BATCH_TOKENS = 32768, 1024, 256
# Columns that each trellis search settles in a thorough sweep. It looks twice as far ahead, for twice the work.
_SETTLED = 32


class NoGain(ProbeError):
    """The refined model is no closer to the original than the one before."""


def tokens_wanted(targets: list[Target], request: Request) -> int | None:
    """Several for each input of the widest layer, and more where experts share them out. None for no refinement.

    Portable weights have no column scale and coarse centres, which a short refinement makes up for. A trellis always
    needs its inputs' correlations, and at its best it gains a tenth from three times the text.
    """
    widest = max(target.shape[2] * min(4, target.shape[0]) for target in targets)
    tokens, is_trellis = min(_MOST_TOKENS, 7 * widest), request.encoding == trellis.NAME
    if request.effort == "best":
        return min(_MOST_TOKENS, 3 * tokens) if is_trellis else tokens
    return tokens // 4 if request.portable or is_trellis else None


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
    #: Whether a thorough sweep follows, which also corrects the errors of earlier layers.
    corrects: bool = True
    #: Whether the scales are distilled. After `run`, whether that was kept.
    distils: bool = False
    fits: dict[str, Fit] = field(default_factory=dict, init=False)
    #: The KL divergence on held-out text, with the fits that `run` returned.
    score: float = field(default=0.0, init=False)

    def run(self, sequences: list[Tensor]) -> dict[str, Fit]:
        """The fits, on the CPU, that bring held-out text closer to the original than the present weights do."""
        (text, held_out), device = hold_out(sequences), self.model.device

        def batched(part: list[Tensor], tokens: int) -> list[Tensor]:
            return [ids.to(device) for ids in batches(part, tokens)]

        fitting, judging = batched(text, _BATCH_TOKENS), batched(held_out, _SMALL_BATCH_TOKENS)
        taught = batched(text, max(_SMALL_BATCH_TOKENS, sum(map(len, text)) // BATCHES)) if self.distils else []
        with quick_products(device):
            stack = Stack.find(self.model, [target.name for target in self.targets], fitting[0][:1, :16])
            self._teacher = teacher = Teacher(self.model, stack, self.read, self.targets, self.float_targets)
            if self.pending:
                states, wanted = self._sweep(fitting, judging, thorough=False)
            if self.corrects:
                earlier, before = dict(self.fits), teacher.last_states(judging)
                states, ends = self._sweep(fitting, judging + taught, thorough=True)
                wanted, lessons = ends[: len(judging)], ends[len(judging) :]
                self.score = teacher.divergence(wanted, before)
                if not self._judge(wanted, earlier) and not earlier:
                    raise NoGain(f"it made held-out text no better than a KL divergence of {self.score:.4g}")
            else:
                self.score = teacher.divergence(wanted)
            blocks = [each for each in self.targets if each.name in self.fits]
            self._refine_head(states, wanted)
            self.distils = self.distils and self._distil(blocks, lessons, wanted)
            return self.fits

    def _judge(self, wanted: list[Batch], earlier: dict[str, Fit]) -> bool:
        """Keep the last stage if it improved held-out text, and otherwise go back to the `earlier` fits."""
        if (score := self._teacher.divergence(wanted)) < self.score:
            self.score = score
            return True
        self.fits = {}
        for target in (each for each in self.targets if each.name in earlier):
            self._install(target, earlier[target.name])
        return False

    def _install(self, target: Target, fit: Fit) -> None:
        target.install(self.model, fit.weight.to(self._teacher.device))
        self.fits[target.name] = replace(fit, weight=fit.weight.to("cpu"))

    def _refine_layer(self, target: Target, weight: Tensor, samples: Samples, thorough: bool = True) -> None:
        layout = self.pending.get(target.name) or self.model.get_submodule(target.name).layout
        search, measured = full_search(layout.bits, self.portable, STARTS), self.statistics.get(target.name)
        search = replace(search, settled=_SETTLED) if thorough else search
        trim_heap()
        with naming(target.name):
            fit = samples.fit(weight, layout, search, measured.coupling if measured else None, self.backend)
        self._install(target, fit)

    def _sweep(self, fitting: list[Tensor], others: list[Tensor], thorough: bool) -> tuple[list[Batch], list[Batch]]:
        """Refine every block. Gives the last hidden states: those for the head, and the original's of `others`."""
        teacher, stack, by_name = self._teacher, self._teacher.stack, {each.name: each for each in self.targets}
        for block in stack.blocks.values():
            block.cpu()
        trim_heap()
        with teacher.as_result():
            states = [stack.enter(ids) for ids in fitting]
        with teacher.with_original_ends():
            original, carried = [stack.enter(ids).hidden for ids in fitting], [stack.enter(ids) for ids in others]
        first_token = {name: measured.first_token for name, measured in self.statistics.items()}
        sweep = Sweep(stack, states, original, first_token)
        doing = "correcting rounding errors" if thorough else "coding the layers"
        for index, (prefix, block) in enumerate(track(stack.blocks.items(), doing)):
            block.to(teacher.device)
            own = [each for each in self.targets if each.name.startswith(f"{prefix}.")]
            weights = {name: each for name, each in teacher.weights(own).items() if name in by_name}
            with holding(self.model, weights):
                for batch in carried:
                    batch.hidden = stack.run(index, batch, batch.hidden)
            for name, samples in (sweep.through if thorough else sweep.along_original)(index, weights):
                self._refine_layer(by_name[name], weights[name], samples, thorough)
            block.cpu()
        self.model.to(teacher.device)
        return states, carried

    def _refine_head(self, states: list[Batch], wanted: list[Batch]) -> None:
        head, teacher = self.model.get_output_embeddings(), self._teacher

        def run() -> None:
            for batch in states:
                up_to_head(self.model, partial(teacher.stack.logits, batch.ids, batch.hidden))

        for target in self.targets:
            is_head = any(self.model.get_submodule(name) is head for name in (target.name, *target.tied))
            if is_head and (seen := record_inputs({"head": head}, run)):
                earlier, plain = dict(self.fits), head.packed
                self._refine_layer(target, teacher.weights([target])[target.name], Samples(seen["head"]))
                if not self._judge(wanted, earlier):
                    target.install(self.model, plain)

    def _distil(self, targets: list[Target], lessons: list[Batch], wanted: list[Batch]) -> bool:
        earlier = dict(self.fits)
        with self._teacher.teaching() as teach:
            weights = distil(self.model, {each.name: earlier[each.name].error for each in targets}, lessons, teach)
        del teach  # it holds the float head and table
        for target in targets:
            self._install(target, replace(earlier[target.name], weight=weights[target.name]))
        return self._judge(wanted, earlier)
