"""One backward pass over a few inputs shows what a model's output depends on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.progress import track
from dynquant_hf.calibrate.recorder import JointRecorder
from dynquant_hf.calibrate.running import (
    Batch,
    NotFinite,
    as_batch,
    batches,
    quick_products,
    running_foreign_code,
)
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.calibrate.text import vocabulary_size
from dynquant_hf.kernels.eager import rounding_gradients
from dynquant_hf.nn import PackedModule
from dynquant_hf.nn.overriding import overriding

# The most tokens and logits in one backward pass of a decoder on a GPU. Costs are capped within a pass, so other
# values would give other bytes than those that users have trained adapters on.
_GPU_TOKENS, _GPU_LOGITS = 256, 2**25


class _Reading(Part):
    """A decoder whose batches are small enough for all of their positions to be scored."""

    def _scored(self, inputs: Batch) -> tuple[Tensor | None, int]:
        scored, _ = super()._scored(inputs)
        return None if scored is None else torch.ones_like(scored), 1


def reading(model: PreTrainedModel, sequences: list[Tensor]) -> Part:
    """A decoder with its text. A GPU gets larger passes, since one takes as long as Python needs to launch it."""
    part, tokens = Part.reading(model, sequences), min(_GPU_TOKENS, _GPU_LOGITS // vocabulary_size(model))
    if model.device.type == "cpu" or max(map(len, sequences)) > tokens:
        return part
    rows = [ids for batch in part.batches for ids in batch["input_ids"]]
    return _Reading(model, batches=[as_batch(ids) for ids in batches(rows, tokens)], writes=True)


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    """Blocks run again in the backward pass instead of keeping their activations; rounded products pay for that.

    transformers' own checkpointing works only in training mode, which would bring dropout with it.
    """
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                undo.enter_context(overriding(module, forward=partial(_checkpointed, module.forward)))
            elif isinstance(module, PackedModule):
                undo.enter_context(overriding(module, exact_for_gradients=False))
            elif isinstance(module, PreTrainedModel):  # a block's second run would add to a cache again
                undo.enter_context(overriding(module.config, use_cache=False))
        yield


def _checkpointed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def measure(part: Part, layers: dict[str, nn.Module], generator: torch.Generator, coupled: bool = False) -> Statistics:
    """Statistics of those `layers` that the outputs of `part` depend on.

    With `coupled`, relations between a layer's outputs are measured too. A stored recipe has those measured again,
    and error feedback magnifies their last bits, so that pass must compute what the released versions did.
    """
    model, head, tokens = part.model, part.model.get_output_embeddings(), 0
    recorders = {name: JointRecorder(layer, coupled and layer is not head) for name, layer in layers.items()}
    with ExitStack() as hooks, recomputing(model), torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(recorders[name]))
        for batch in track(part.batches, "running the samples"):
            for recorder in recorders.values():
                recorder.shape = batch["input_ids"].shape if part.writes else None
            tokens += batch["input_ids"].numel() if part.writes else 1
            trim_heap()
            with quick_products(model.device):
                loss = part.run(batch).sampled_loss(generator)
            with running_foreign_code(), nullcontext() if coupled else rounding_gradients():
                loss.backward()
            del loss  # its graph holds this batch's inputs
    found = {name: measured for name, recorder in recorders.items() if (measured := recorder.statistics(tokens))}
    for name, measured in found.items():
        if not (measured.inputs.isfinite().all() and measured.outputs.isfinite().all()):
            raise NotFinite(f"the activations of {name} are not finite; try dtype=torch.bfloat16 or torch.float32")
    return found
