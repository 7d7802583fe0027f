"""Refits the packed draft against the float checkpoint, which is read one block at a time."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.draft import place
from dynquant_hf.calibrate.probe import ProbeError, batches, predict
from dynquant_hf.calibrate.statistics import LayerStatistics
from dynquant_hf.plan.request import Request
from dynquant_hf.plan.select import Target
from dynquant_hf.refine.hessians import record_inputs
from dynquant_hf.refine.regression import Samples
from dynquant_hf.refine.stack import Batch, Stack
from dynquant_hf.refine.sweep import Sweep
from dynquant_hf.refine.teacher import holding, quick_products
from dynquant_hf.solve.feedback import STARTS
from dynquant_hf.solve.fit import Fit, full_search

_BATCH_TOKENS = 1024
_HELD_OUT_TOKENS = 1024


def tokens_wanted(targets: list[Target], request: Request) -> int | None:
    """Several for each input of the widest layer, and more where experts share them out. None for no refinement.

    Portable weights have no column scale and coarse centres, which a short refinement makes up for.
    """
    widest = max(target.shape[2] * min(4, target.shape[0]) for target in targets)
    tokens = min(32768, 7 * widest)
    return tokens if request.effort == "best" else tokens // 4 if request.portable else None


def hold_out(sequences: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Text to fit to, and up to an eighth of it to judge the result by."""
    if len(sequences) == 1:
        return [sequences[0][: len(sequences[0]) * 7 // 8]], [sequences[0][len(sequences[0]) * 7 // 8 :]]
    room, count = min(_HELD_OUT_TOKENS, sum(map(len, sequences)) // 8) - len(sequences[-1]), 1
    while (room := room - len(sequences[-1 - count])) >= 0:
        count += 1
    return sequences[:-count], sequences[-count:]


@dataclass
class Refinement:
    model: PreTrainedModel  # the draft, which is used up
    targets: list[Target]
    #: What the draft packs but the result does not.
    float_targets: list[Target]
    statistics: dict[str, LayerStatistics]
    read: Callable[[Target], Tensor]  # the original [E, N, K]
    plain_fit: Callable[[Target, Tensor], Fit]
    portable: bool
    fits: dict[str, Fit] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.device = self.model.device

    def run(self, sequences: list[Tensor]) -> dict[str, Fit]:
        """The fits, on the CPU, that bring held-out text closer to the original than the plain ones do."""
        fitting, judging = (
            [ids.to(self.device) for ids in batches(part, size)]
            for part, size in zip(hold_out(sequences), (_BATCH_TOKENS, 256), strict=True)
        )
        with quick_products(self.device):
            stack = Stack.find(self.model, [target.name for target in self.targets], fitting[0][:1, :16])
            for target in tqdm(self.targets, desc="Fitting", leave=False):
                place(self.model, target, self.plain_fit(target, self._original(target)).weight)
            plain = self._predict(judging)
            states, wanted = self._sweep(stack, fitting, judging)
            score, plain_score = _divergence(wanted, self._predict(judging)), _divergence(wanted, plain)
            if not score < plain_score:
                raise ProbeError(f"it made held-out text no better (KL {score:.4g} against {plain_score:.4g})")
            kept = dict(self.fits)
            if self._refit_head(stack, states) and _divergence(wanted, self._predict(judging)) < score:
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

    def _refit(self, target: Target, weight: Tensor, samples: Samples) -> None:
        layout, measured = self.model.get_submodule(target.name).layout, self.statistics.get(target.name)
        try:
            fit = samples.fit(
                weight, layout, full_search(layout.bits, self.portable, STARTS), measured.coupling if measured else None
            )
        except ValueError as error:
            raise ProbeError(f"{target.name}: {error}".rstrip(".")) from None
        place(self.model, target, fit.weight)
        self.fits[target.name] = replace(fit, weight=fit.weight.to("cpu"))

    def _sweep(self, stack: Stack, fitting: list[Tensor], judging: list[Tensor]) -> tuple[list[Batch], list[Tensor]]:
        """Refit every block. Gives the packed model's last hidden states, and the original's held-out logits."""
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
            sweep.through(index, weights, lambda name, weight, samples: self._refit(by_name[name], weight, samples))
            block.cpu()
        with self._holding(outside):
            wanted = [stack.logits(batch, batch.hidden).cpu() for batch in held_out]
        self.model.to(self.device)
        return states, wanted

    def _refit_head(self, stack: Stack, states: list[Batch]) -> bool:
        head = self.model.get_output_embeddings()
        for target in self.targets:
            if any(self.model.get_submodule(name) is head for name in (target.name, *target.tied)):

                def run() -> None:
                    for batch in states:
                        stack.logits(batch, batch.hidden)

                if seen := record_inputs({"head": head}, run):
                    self._refit(target, self._original(target), Samples(seen["head"]))
                    return True
        return False


def _divergence(wanted: list[Tensor], found: list[Tensor]) -> float:
    """The mean KL divergence between two lists of logits."""
    total = sum(
        torch.nn.functional.kl_div(b.float().log_softmax(-1), a.float().softmax(-1), reduction="sum")
        for a, b in zip(wanted, found, strict=True)
    )
    return float(total) / sum(logits.shape[:-1].numel() for logits in wanted)


def say_not_refined(cause: object) -> None:
    warnings.warn(f'effort="best" does not apply to this model: {cause}. It gets effort="fast".', stacklevel=1)
