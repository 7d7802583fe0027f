"""GPTQ-style error feedback for any part of a model, from whole passes over its inputs."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.part import Part
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.planner import Plan
from dynquant_hf.refine.trial import Trial
from dynquant_hf.solve.feedback import fit_with_feedback
from dynquant_hf.solve.fit import Fit, full_search

# Hessians of this many bytes are collected in one pass. The default effort affords a few passes.
_PASS_BYTES, _FAST_PASSES = 2**28, 8
# Other inputs have other correlations, above all if these were made up.
_SHRINK = 0.3


def compensate(trial: Trial, plan: Plan, part: Part) -> dict[str, Fit]:
    """New fits, on the CPU, for the linear layers of `part`. Each is put into the draft as it is made."""
    linears = [each for each in trial.targets if each.name in part.names and each.key != each.name]
    passes = list(_passes([each for each in linears if not each.is_vocabulary]))
    if len(passes) > _FAST_PASSES and plan.request.effort != "best":
        return {}
    fits = {}
    for targets in tqdm(passes, desc="Refining", leave=False):
        hessians = _hessians(part, {target.name: trial.model.get_submodule(target.name) for target in targets})
        for target in (each for each in targets if each.name in hessians):
            layout, weight = plan.layouts[target.name], trial.weights.read(target).to(trial.weights.device)
            hessian = _with_diagonal(*hessians.pop(target.name), plan.statistics[target.name].inputs[0])
            search = full_search(layout.bits, plan.request.portable)
            with naming(target.key):
                fit = fit_with_feedback(weight, hessian, layout, None, search, _SHRINK, backend=plan.request.backend)
            target.install(trial.model, fit.weight.to(trial.model.device))
            fits[target.name] = replace(fit, weight=fit.weight.to("cpu"))
    return fits


def _passes(targets: list[Target]) -> Iterator[list[Target]]:
    some: list[Target] = []
    for target in targets:
        if some and sum(4 * each.shape[2] ** 2 for each in (*some, target)) > _PASS_BYTES:
            yield some
            some = []
        some.append(target)
    if some:
        yield some


def _hessians(part: Part, layers: dict[str, nn.Module]) -> dict[str, tuple[Tensor, int]]:
    """Each layer's `Σ x·xᵀ` and its number of rows. Rows are scaled to one length, so that no few of them dominate."""
    found: dict[str, tuple[Tensor, int]] = {}

    def add(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].numel():
            x = nn.functional.normalize(args[0].reshape(-1, args[0].shape[-1]).float())
            total, rows = found.get(name) or (x.new_zeros(x.shape[1], x.shape[1]), 0)
            found[name] = total.addmm_(x.T, x), rows + len(x)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(add, name)))
        for batch in part.batches:
            part.run(batch)
    return found


def _with_diagonal(hessian: Tensor, rows: int, importance: Tensor) -> Tensor:
    """`[1, K, K]` with the correlations of `hessian`, as far as `rows` samples show them, and the probe's diagonal."""
    importance = importance.to(hessian)
    scale = (importance / hessian.diagonal().clamp(min=1e-20)).sqrt() * (rows / (rows + len(hessian) / 2)) ** 0.5
    hessian.mul_(scale).mul_(scale[:, None]).diagonal().copy_(importance)
    return hessian[None]
