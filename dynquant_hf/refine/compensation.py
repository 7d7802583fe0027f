"""GPTQ-style error feedback for any part of a model, from whole passes over its inputs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.progress import counting, track
from dynquant_hf.calibrate.running import Batch
from dynquant_hf.checkpoint.transfer import moved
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
# Rows for each input of a layer. Fewer show little of its correlations, while the work grows with the inputs cubed.
_FEWEST_ROWS = 0.4


def compensate(trial: Trial, plan: Plan, part: Part) -> dict[str, Fit]:
    """New fits, on the CPU, for the linear layers of `part`. Each is put into the draft as it is made."""
    own = [each for each in trial.targets if each.name in part.names]
    linears = [each for each in own if each.key != each.name and not each.is_vocabulary]
    if len(list(_passes(linears))) > _FAST_PASSES and plan.request.effort != "best":
        return {}
    rows = _rows(part, _layers(trial, linears))
    passes = list(_passes([each for each in linears if rows[each.name] >= _FEWEST_ROWS * each.shape[2]]))
    fits = {}
    with counting(sum(map(len, passes)), "refining the layers") as advance:
        for targets in passes:
            hessians = _hessians(part, _layers(trial, targets))
            for target in targets:
                if target.name in hessians:
                    fits[target.name] = _refit(trial, plan, target, *hessians.pop(target.name))
                advance()
    return fits


def _refit(trial: Trial, plan: Plan, target: Target, products: Tensor, rows: int) -> Fit:
    layout, weight = plan.layouts[target.name], moved(trial.weights.read(target), trial.weights.device)
    hessian = _with_diagonal(products, rows, plan.statistics[target.name].inputs[0])
    search = full_search(layout.bits, plan.request.portable)
    with naming(target.key):
        fit = fit_with_feedback(weight, hessian, layout, None, search, _SHRINK, backend=plan.request.backend)
    target.install(trial.model, fit.weight.to(trial.model.device))
    return replace(fit, weight=fit.weight.to("cpu"))


def _passes(targets: list[Target]) -> Iterator[list[Target]]:
    some: list[Target] = []
    for target in targets:
        if some and sum(4 * each.shape[2] ** 2 for each in (*some, target)) > _PASS_BYTES:
            yield some
            some = []
        some.append(target)
    if some:
        yield some


def _layers(trial: Trial, targets: list[Target]) -> dict[str, nn.Module]:
    return {target.name: trial.model.get_submodule(target.name) for target in targets}


def _watch(part: Part, batches: list[Batch], layers: dict[str, nn.Module], see: Callable[[str, Tensor], None]) -> None:
    """Run `batches`, and show `see` each layer's name and input `[rows, K]`."""

    def hook(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
        if args and args[0].numel():
            see(name, args[0].reshape(-1, args[0].shape[-1]))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(hook, name)))
        for batch in track(batches, "running the samples"):
            part.run(batch)


def _rows(part: Part, layers: dict[str, nn.Module]) -> dict[str, float]:
    """About how many rows each layer gets from all batches, going by the largest."""
    sizes = [sum(each.numel() for each in batch.values()) for batch in part.batches]
    rows = dict.fromkeys(layers, 0.0)

    def count(name: str, x: Tensor) -> None:
        rows[name] += len(x) * sum(sizes) / max(sizes)

    _watch(part, [part.batches[sizes.index(max(sizes))]], layers, count)
    return rows


def _hessians(part: Part, layers: dict[str, nn.Module]) -> dict[str, tuple[Tensor, int]]:
    """Each layer's `Σ x·xᵀ` and its number of rows. Rows are scaled to one length, so that no few of them dominate."""
    found: dict[str, tuple[Tensor, int]] = {}

    def add(name: str, x: Tensor) -> None:
        x = nn.functional.normalize(x.float())
        total, rows = found.get(name) or (x.new_zeros(x.shape[1], x.shape[1]), 0)
        found[name] = total.addmm_(x.T, x), rows + len(x)

    _watch(part, part.batches, layers, add)
    return found


def _with_diagonal(hessian: Tensor, rows: int, importance: Tensor) -> Tensor:
    """`[1, K, K]` with the correlations of `hessian`, as far as `rows` samples show them, and the probe's diagonal."""
    importance = importance.to(hessian)
    scale = (importance / hessian.diagonal().clamp(min=1e-20)).sqrt() * (rows / (rows + len(hessian) / 2)) ** 0.5
    hessian.mul_(scale).mul_(scale[:, None]).diagonal().copy_(importance)
    return hessian[None]
