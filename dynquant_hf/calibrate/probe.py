"""A model writes a little text of its own, and one backward pass over it shows what its output depends on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig, GradientCheckpointingLayer, LogitsProcessorList, PreTrainedModel
from transformers.utils.logging import tqdm

from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.sensitivity import JointRecorder
from dynquant_hf.calibrate.statistics import LayerStatistics
from dynquant_hf.nn import PackedModule
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.refine.teacher import quick_products

SEQUENCES, LENGTH = 8, 64
_LEAD_IN = 2
# Tokens in one backward pass. Their logits are most of what the probe adds to peak memory.
_BATCH_TOKENS = 64


class ProbeError(Exception):
    """This model cannot be probed; the message says why."""


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One token for each row of logits, at temperature 1, from a private CPU generator."""
    cumulative = logits.detach().float().softmax(-1).cumsum(-1)
    if not cumulative[..., -1].isfinite().all():
        raise ProbeError("its logits are not finite; try dtype=torch.bfloat16 or torch.float32")
    points = torch.rand(*logits.shape[:-1], 1, generator=generator, device="cpu").to(logits.device)
    return torch.searchsorted(cumulative, points * cumulative[..., -1:])[..., 0]


def check_writes_text(model: PreTrainedModel) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise ProbeError(f"{type(model).__name__} does not write text unprompted")


def vocabulary_size(model: PreTrainedModel) -> int:
    """The rows of the input table, which an adapter may wrap."""
    return next(
        each.num_embeddings for each in model.get_input_embeddings().modules() if hasattr(each, "num_embeddings")
    )


def sample_text(
    model: PreTrainedModel, generator: torch.Generator, sequences: int = SEQUENCES, length: int = LENGTH
) -> Tensor:
    """Token ids `[sequences, length]` that the model writes, or shorter ones if its context is.

    Each begins after a random token. Most of a vocabulary is rare, and would make an unusual first token.
    """
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    length = min(length + _LEAD_IN, limit or length + _LEAD_IN)
    vocabulary = vocabulary_size(model)
    first = torch.randint(vocabulary, (sequences, 1), generator=generator, device="cpu").to(model.device)
    progress = tqdm(total=length - 1, desc="Sampling probe text", leave=False)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        progress.update(1)
        chosen = _draw(logits[:, :vocabulary], generator)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    # The model's own settings would fill in stop tokens and penalties.
    own, model.generation_config = model.generation_config, GenerationConfig(max_length=length, disable_compile=True)
    try:
        ids = model.generate(
            first, attention_mask=torch.ones_like(first), logits_processor=LogitsProcessorList([choose])
        )
    finally:
        model.generation_config = own
        progress.close()
    return ids[:, _LEAD_IN:]


def batches(sequences: Iterable[Tensor], tokens: int = _BATCH_TOKENS) -> list[Tensor]:
    """Sequences of equal length stacked, so that nothing is ever padded."""
    by_length: dict[int, list[Tensor]] = {}
    for ids in sequences:
        by_length.setdefault(len(ids), []).append(ids)
    return [part for length, same in by_length.items() for part in torch.stack(same).split(max(1, tokens // length))]


def predict(model: nn.Module, ids: Tensor) -> Tensor:
    """A decoder's logits. The mask says that padding tokens in `ids` are meant."""
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits


def _sampled_loss(model: PreTrainedModel, ids: Tensor, generator: torch.Generator) -> Tensor:
    """A model without logits is taken to predict its output vectors, with Gaussian noise."""
    inputs = {"attention_mask": torch.ones_like(ids)}
    inputs |= {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    output = model(input_ids=ids, return_dict=True, **inputs | ({"use_cache": False} if model.can_generate() else {}))
    if getattr(output, "logits", None) is None or output.logits.shape[-1] == 1:
        return (output[0] * torch.randn(output[0].shape, generator=generator, device="cpu").to(ids.device)).sum()
    logits = output.logits.flatten(0, -2)
    return nn.functional.cross_entropy(logits.float(), _draw(logits, generator), reduction="sum")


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
        for ids in tqdm(batches(sequences), desc="Measuring sensitivity", leave=False):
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
