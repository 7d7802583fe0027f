"""One backward pass over a few inputs shows what a model's output depends on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.recorder import JointRecorder
from dynquant_hf.calibrate.running import ProbeError, quick_products, running_foreign_code
from dynquant_hf.calibrate.statistics import Statistics
from dynquant_hf.nn import PackedModule
from dynquant_hf.nn.overriding import overriding


@contextmanager
def _recomputing(model: nn.Module) -> Iterator[None]:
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

    With `coupled`, relations between a layer's outputs are measured too.
    """
    model, head, tokens = part.model, part.model.get_output_embeddings(), 0
    recorders = {name: JointRecorder(layer, coupled and layer is not head) for name, layer in layers.items()}
    with ExitStack() as hooks, _recomputing(model), torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(recorders[name]))
        for batch in tqdm(part.batches, desc="Measuring sensitivity", leave=False):
            for recorder in recorders.values():
                recorder.shape = batch["input_ids"].shape if part.writes else None
            tokens += batch["input_ids"].numel() if part.writes else 1
            trim_heap()
            with quick_products(model.device):
                loss = part.run(batch).sampled_loss(generator)
            with running_foreign_code():
                loss.backward()
            del loss  # its graph holds this batch's inputs
    found = {name: measured for name, recorder in recorders.items() if (measured := recorder.statistics(tokens))}
    for name, measured in found.items():
        if not (measured.inputs.isfinite().all() and measured.outputs.isfinite().all()):
            raise ProbeError(f"the activations of {name} are not finite; try dtype=torch.bfloat16 or torch.float32")
    return found
