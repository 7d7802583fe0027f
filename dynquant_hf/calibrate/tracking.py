"""Records statistics from the forward and backward passes of a fine-tune."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dynquant_hf.calibrate.statistics import LayerStatistics, Recorder
from dynquant_hf.calibrate.store import FILE_NAME, SKETCH_COLUMNS, SKETCH_ROWS, StoredStatistics
from dynquant_hf.nn import PackedModule, QuantExperts

# One optimizer step in this many is recorded. During the others no hook is installed.
RECORDED_EVERY = 16


class Tracker:
    """Call `step` after each optimizer step, and `save` on every rank.

    A run that resumes after `earlier_steps` goes on from the statistics in `output_dir`.
    """

    def __init__(self, model: nn.Module, output_dir: str | os.PathLike[str], earlier_steps: int = 0) -> None:
        self.root = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
        if self.root is None:
            raise TypeError(f"Statistics are recorded on a transformers model, and {type(model).__name__} holds none.")
        os.makedirs(output_dir, exist_ok=True)  # fails now, and not after the training
        self.output_dir, self.model_type = output_dir, self.root.config.model_type
        self.layers = list(_layers(self.root, "", self.root))
        self.totals = {name: Recorder(layer) for name, _, layer, _ in self.layers}
        self.sketches = {name: corner for name, _, layer, _ in self.layers if (corner := _sketch(layer)) is not None}
        self.pending: dict[str, Recorder] = {}
        self.masks: dict[nn.Module, Tensor | None] = {}
        self.hooks = ExitStack()
        self.steps = self.steps_to_skip = 0
        resumes = earlier_steps and os.path.exists(os.path.join(output_dir, FILE_NAME))
        self.earlier, self.earlier_steps = StoredStatistics.load(output_dir).layers if resumes else {}, earlier_steps
        self._attach()

    def _attach(self) -> None:
        for stack in {stack for *_, stack in self.layers}:
            self.hooks.enter_context(stack.register_forward_pre_hook(self._see_mask, with_kwargs=True))
        for name, module, layer, stack in self.layers:
            self.pending[name] = Recorder(layer)
            self.hooks.enter_context(module.register_forward_hook(partial(self._record, name, stack)))

    def _see_mask(self, stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
        self.masks[stack] = mask != 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None

    @torch.compiler.disable
    def _record(self, name: str, stack: nn.Module, _: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            self.pending[name].record(args, output, self.masks.get(stack))

    def step(self) -> None:
        self.steps += 1
        if self.pending:
            self.steps_to_skip = RECORDED_EVERY - 1 if self._commit() else 0
        else:
            self.steps_to_skip -= 1
        if not self.steps_to_skip:
            self._attach()

    def _commit(self) -> bool:
        """Add the pending step, unless it overflowed or had no backward pass.

        Its squared gradients are first scaled to a fixed total for each token. That removes the loss scale and the
        division by the batch size, and keeps one step with a spike from outweighing the others.
        """
        pending = self.close()
        device = next(self.root.parameters()).device if self.root else torch.device("cpu")
        energy, tokens = total = torch.zeros(2, dtype=torch.float64, device=device)
        for recorder in pending.values():
            if recorder.sums:
                energy += (recorder.sums["outputs"].double().sum() + 0 * recorder.sums["inputs"].sum()).to(device)
                tokens += recorder.sums["tokens"].to(device)
        if _is_distributed():
            dist.all_reduce(total)
        if not 0 < float(energy) < torch.inf:
            return False
        for name, recorder in pending.items():
            self.totals[name].add(recorder.sums, output_scale=float(tokens / energy))
        return True

    def close(self) -> dict[str, Recorder]:
        """Remove the hooks, and return what they recorded since the last step."""
        self.hooks.close()
        self.masks.clear()
        pending, self.pending = self.pending, {}
        return pending

    def finish(self) -> None:
        if self.pending:
            self._commit()
        if not self.save():
            raise RuntimeError("No statistics were recorded: no backward pass with finite gradients reached a layer.")

    def save(self) -> bool:
        """Write what all ranks have recorded so far, if that is anything."""
        ranks: list[Any] = [{name: {k: v.cpu() for k, v in each.sums.items()} for name, each in self.totals.items()}]
        if _is_distributed():
            own, ranks = ranks[0], [None] * dist.get_world_size()
            dist.all_gather_object(ranks, own)
        merged = {name: Recorder(recorder.layer) for name, recorder in self.totals.items()}
        for sums in ranks:
            for name, recorder in merged.items():
                recorder.add(sums[name])
        # Banks see each token once for each slot.
        plain = [each for each in merged.values() if each.sums and not isinstance(each.layer, QuantExperts)]
        tokens = max((int(each.sums["tokens"]) for each in plain), default=1)
        layers = {name: found for name, recorder in merged.items() if (found := recorder.statistics(tokens))}
        share = self.steps / max(1, self.steps + self.earlier_steps)
        for name, old in self.earlier.items():
            new = layers.get(name, old)
            if name in merged and (old.inputs.shape, old.outputs.shape) == (new.inputs.shape, new.outputs.shape):
                layers[name] = LayerStatistics(old.inputs.lerp(new.inputs, share), old.outputs.lerp(new.outputs, share))
        if layers and (not _is_distributed() or dist.get_rank() == 0):
            sketches = {name: sketch for name, sketch in self.sketches.items() if name in layers}
            StoredStatistics(self.model_type, layers, sketches).save(self.output_dir)
        if _is_distributed():
            dist.barrier()
        return bool(layers)


@contextmanager
def track_statistics(model: nn.Module, output_dir: str | os.PathLike[str]) -> Iterator[None]:
    """Record statistics of the training loop inside the `with` block, for `DynQuantConfig(calibration=output_dir)`.

    A model quantized with them spends its bits on what the fine-tune's data needs. With a Trainer, use
    `DynQuantCallback` instead.

    Args:
        model: A transformers model, float or packed, with or without an adapter.
        output_dir: The folder that gets the statistics when the block ends.
    """
    tracker = Tracker(model, output_dir)
    try:
        with register_optimizer_step_post_hook(lambda *_: tracker.step()):
            yield
        tracker.finish()
    finally:
        tracker.close()


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _layers(module: nn.Module, name: str, stack: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module, nn.Module]]:
    """Each layer's name, the module that is called for it (its adapter, if any), the layer, and its enclosing model."""
    layer = module
    while isinstance(inner := layer._modules.get("base_layer", layer._modules.get("original_module")), nn.Module):
        layer = inner
    if isinstance(layer, nn.Linear | Conv1D | nn.Embedding | QuantExperts):
        yield name, module, layer, stack
        return
    for part, child in layer.named_children():
        inside = name if part.endswith("_wrapped_module") else f"{name}.{part}".lstrip(".")
        yield from _layers(child, inside, child if isinstance(child, PreTrainedModel) else stack)


def _sketch(layer: nn.Module) -> Tensor | None:
    """None where the weight is offloaded or sharded."""
    stored: Any = layer.packed.codes if isinstance(layer, PackedModule) else layer.weight
    if type(stored.data) is not Tensor or stored.is_meta or stored.dim() != 2:
        return None
    if isinstance(layer, PackedModule):
        rows = layer.packed.decode(torch.arange(min(SKETCH_ROWS, layer.layout.out_features), device=stored.device))
    else:
        rows = stored.T if isinstance(layer, Conv1D) else stored
    return rows.detach()[:SKETCH_ROWS, :SKETCH_COLUMNS].to("cpu", torch.float32, copy=True)
