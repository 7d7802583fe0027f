"""Refines any packed decoder toward float weights, which are read one block at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.running import ProbeError, batches, hold_out, kl_divergence, predict, quick_products
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.request import Request
from dynquant_hf.refine.hessians import record_inputs
from dynquant_hf.refine.regression import Samples
from dynquant_hf.refine.stack import Batch, Stack
from dynquant_hf.refine.sweep import Sweep, holding
from dynquant_hf.solve.feedback import STARTS
from dynquant_hf.solve.fit import Fit, full_search

_BATCH_TOKENS = 1024


def tokens_wanted(targets: list[Target], request: Request) -> int | None:
    """Several for each input of the widest layer, and more where experts share them out. None for no refinement.

    Portable weights have no column scale and coarse centres, which a short refinement makes up for.
    """
    widest = max(target.shape[2] * min(4, target.shape[0]) for target in targets)
    tokens = min(32768, 7 * widest)
    return tokens if request.effort == "best" else tokens // 4 if request.portable else None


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
    fits: dict[str, Fit] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.device = self.model.device

    def run(self, sequences: list[Tensor]) -> dict[str, Fit]:
        """The fits, on the CPU, that bring held-out text closer to the original than the present weights do."""
        fitting, judging = (
            [ids.to(self.device) for ids in batches(part, size)]
            for part, size in zip(hold_out(sequences), (_BATCH_TOKENS, 256), strict=True)
        )
        with quick_products(self.device):
            stack = Stack.find(self.model, [target.name for target in self.targets], fitting[0][:1, :16])
            plain = self._predict(judging)
            states, wanted = self._sweep(stack, fitting, judging)
            score, plain_score = kl_divergence(wanted, self._predict(judging)), kl_divergence(wanted, plain)
            if not score < plain_score:
                raise ProbeError(f"it made held-out text no better (KL {score:.4g} against {plain_score:.4g})")
            kept = dict(self.fits)
            if self._refine_head(stack, states) and kl_divergence(wanted, self._predict(judging)) < score:
                return self.fits
            return kept

    def _original(self, target: Target) -> Tensor:
        return self.read(target).to(self.device)

    def _holding(self, targets: list[Target]) -> AbstractContextManager[None]:
        weights = {target: self._original(target) for target in targets}
        return holding(self.model, {name: each for t, each in weights.items() for name in (t.name, *t.tied)})

    def _predict(self, texts: list[Tensor]) -> list[Tensor]:
        with self._holding(self.float_targets):
            return [predict(self.model, ids).cpu() for ids in texts]

    def _refine_layer(self, target: Target, weight: Tensor, samples: Samples) -> None:
        layout, measured = self.model.get_submodule(target.name).layout, self.statistics.get(target.name)
        try:
            fit = samples.fit(
                weight, layout, full_search(layout.bits, self.portable, STARTS), measured.coupling if measured else None
            )
        except ValueError as error:
            raise ProbeError(f"{target.name}: {error}".rstrip(".")) from None
        target.install(self.model, fit.weight)
        self.fits[target.name] = replace(fit, weight=fit.weight.to("cpu"))

    def _sweep(self, stack: Stack, fitting: list[Tensor], judging: list[Tensor]) -> tuple[list[Batch], list[Tensor]]:
        """Refine every block. Gives the packed model's last hidden states, and the original's held-out logits."""
        prefixes, by_name = tuple(f"{block}." for block in stack.blocks), {each.name: each for each in self.targets}
        outside = [each for each in self.targets if not each.name.startswith(prefixes)] + self.float_targets
        for block in stack.blocks.values():
            block.cpu()
        with self._holding(self.float_targets):
            states = [stack.enter(ids) for ids in fitting]
        with self._holding(outside):
            original, held_out = [stack.enter(ids).hidden for ids in fitting], [stack.enter(ids) for ids in judging]
        first_token = {name: measured.first_token for name, measured in self.statistics.items()}
        sweep = Sweep(stack, states, original, first_token)
        for index, block in enumerate(tqdm(stack.blocks.values(), desc="Refining", leave=False)):
            block.to(self.device)
            weights = {name: self._original(each) for name, each in by_name.items() if name.startswith(prefixes[index])}
            with holding(self.model, weights):
                for batch in held_out:
                    batch.hidden = stack.run(index, batch, batch.hidden)
            for name, samples in sweep.through(index, weights):
                self._refine_layer(by_name[name], weights[name], samples)
            block.cpu()
        with self._holding(outside):
            wanted = [stack.logits(batch, batch.hidden).cpu() for batch in held_out]
        self.model.to(self.device)
        return states, wanted

    def _refine_head(self, stack: Stack, states: list[Batch]) -> bool:
        head = self.model.get_output_embeddings()
        for target in self.targets:
            if any(self.model.get_submodule(name) is head for name in (target.name, *target.tied)):

                def run() -> None:
                    for batch in states:
                        stack.logits(batch, batch.hidden)

                if seen := record_inputs({"head": head}, run):
                    self._refine_layer(target, self._original(target), Samples(seen["head"]))
                    return True
        return False
