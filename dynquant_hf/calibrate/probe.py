"""One backward pass over a little text shows what a model's output depends on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.running import ProbeError, batches, quick_products
from dynquant_hf.calibrate.sensitivity import JointRecorder
from dynquant_hf.calibrate.statistics import LayerStatistics
from dynquant_hf.calibrate.text import draw_tokens
from dynquant_hf.nn import PackedModule
from dynquant_hf.nn.overriding import overriding

# Tokens in one backward pass. Their logits are most of what the probe adds to peak memory.
_BATCH_TOKENS = 64


def _sampled_loss(model: PreTrainedModel, ids: Tensor, generator: torch.Generator) -> Tensor:
    """A model without logits is taken to predict its output vectors, with Gaussian noise."""
    inputs = {"attention_mask": torch.ones_like(ids)}
    inputs |= {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    output = model(input_ids=ids, return_dict=True, **inputs | ({"use_cache": False} if model.can_generate() else {}))
    if getattr(output, "logits", None) is None or output.logits.shape[-1] == 1:
        return (output[0] * torch.randn(output[0].shape, generator=generator, device="cpu").to(ids.device)).sum()
    logits = output.logits.flatten(0, -2)
    return nn.functional.cross_entropy(logits.float(), draw_tokens(logits, generator), reduction="sum")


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


def measure(
    model: PreTrainedModel,
    layers: dict[str, nn.Module],
    sequences: Sequence[Tensor],
    generator: torch.Generator,
    coupled: bool = False,
) -> dict[str, LayerStatistics]:
    """Statistics of those `layers` that the model's output on `sequences` depends on.

    Labels are drawn from the model's own distribution, which makes E[δ²] the diagonal of the Fisher information:
    the curvature of the KL divergence from the model. With `coupled`, relations between outputs are measured too.
    """
    head = model.get_output_embeddings()
    recorders = {name: JointRecorder(layer, coupled and layer is not head) for name, layer in layers.items()}
    with ExitStack() as hooks, _recomputing(model), torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(recorders[name]))
        for ids in tqdm(batches(sequences, _BATCH_TOKENS), desc="Measuring sensitivity", leave=False):
            for recorder in recorders.values():
                recorder.shape = ids.shape
            trim_heap()
            with quick_products(model.device):
                loss = _sampled_loss(model, ids.to(model.device), generator)
            loss.backward()
            del loss  # its graph holds this batch's inputs
    total = sum(len(ids) for ids in sequences)
    found = {name: measured for name, recorder in recorders.items() if (measured := recorder.statistics(total))}
    for name, measured in found.items():
        if not (measured.inputs.isfinite().all() and measured.outputs.isfinite().all()):
            raise ProbeError(f"the activations of {name} are not finite; try dtype=torch.bfloat16 or torch.float32")
    return found
