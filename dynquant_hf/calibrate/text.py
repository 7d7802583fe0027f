"""A model writes text of its own."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, PreTrainedModel

from dynquant_hf.blocks.paths import FUSED, describe_path
from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.calibrate.isolation import PrivateRandomness
from dynquant_hf.calibrate.progress import counting
from dynquant_hf.calibrate.running import Batch, NotFinite, ProbeError, as_batch, running_foreign_code

SEQUENCES, LENGTH = 8, 64
_LEAD_IN = 2
_MOST_AT_ONCE, _LONG_LENGTH = 80, 128
# The keys and values of the sequences in progress may take this share of the model's size, or else this many bytes.
_CACHE_SHARE, _CACHE_BYTES = 0.3, 2**27
# At temperature 1, a decoder soon loses the thread of an input that makes no sense.
_ANSWER_SHARPNESS = 2.0


def draw_tokens(logits: Tensor, generator: torch.Generator) -> Tensor:
    """One token for each row of logits, at temperature 1, from a private CPU generator."""
    cumulative = logits.detach().float().softmax(-1).cumsum(-1)
    if not cumulative[..., -1].isfinite().all():
        raise NotFinite("its logits are not finite; try dtype=torch.bfloat16 or torch.float32")
    points = torch.rand(*logits.shape[:-1], 1, generator=generator, device="cpu").to(logits.device)
    return torch.searchsorted(cumulative, points * cumulative[..., -1:])[..., 0]


def writes_text(model: PreTrainedModel) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder and model.main_input_name == "input_ids"


def check_writes_text(model: PreTrainedModel) -> None:
    if not writes_text(model):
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
    inputs = {"input_ids": first, "attention_mask": torch.ones_like(first)}
    return _sample(model, model.generate, inputs, generator, length, vocabulary)[:, _LEAD_IN:]


def start_token(model: PreTrainedModel) -> int:
    """What the decoder of an encoder-decoder reads first."""
    configs = (model.config, getattr(model, "generation_config", None), model.config.get_text_config(decoder=True))
    tokens = (getattr(config, name, None) for name in ("decoder_start_token_id", "bos_token_id") for config in configs)
    return next((token for token in tokens if isinstance(token, int)), 0)


def sample_answers(model: PreTrainedModel, inputs: Batch, generator: torch.Generator, length: int) -> Tensor:
    """Token ids `[B, length]` that an encoder-decoder writes for `inputs`. It is not allowed to stop."""
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    ends = model.generation_config.eos_token_id
    # A model's own `generate` may add steps of its own, as Whisper's does.
    generate = partial(GenerationMixin.generate, model, decoder_start_token_id=start_token(model))
    with PrivateRandomness():
        return _sample(model, generate, inputs, generator, min(length, limit or length), None, ends, _ANSWER_SHARPNESS)


def _sample(
    model: PreTrainedModel,
    generate: Callable[..., Tensor],
    inputs: Batch,
    generator: torch.Generator,
    length: int,
    vocabulary: int | None,
    banned: int | list[int] | None = None,
    sharpness: float = 1.0,
) -> Tensor:
    def choose(_: Tensor, logits: Tensor) -> Tensor:
        advance()
        if banned is not None:
            ids = torch.arange(logits.shape[1], device=logits.device)
            logits = logits.masked_fill(torch.isin(ids, ids.new_tensor(banned)), -torch.inf)
        chosen = draw_tokens(logits[:, :vocabulary] * sharpness, generator)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    # Our fused step needs no compiler, but the same switch turns it off.
    settings = GenerationConfig(max_length=length, disable_compile=not describe_path(model).startswith(FUSED))
    own, model.generation_config = model.generation_config, settings  # its own would add stop tokens and penalties
    try:
        with counting(length - 1, "writing sample text") as advance, running_foreign_code():
            return generate(**inputs, logits_processor=LogitsProcessorList([choose]))
    finally:
        model.generation_config = own


def own_text(model: PreTrainedModel, generator: torch.Generator, tokens: int | None = None) -> list[Tensor]:
    """Sequences that the draft `model` writes: at least `tokens` tokens, or else those of a quick probe."""
    if tokens is None:
        return list(sample_text(model, generator))
    sequences: list[Tensor] = []
    tokens, most = tokens + 7 * _LONG_LENGTH, _sequences_at_once(model)  # some will be held out
    while (left := tokens - sum(map(len, sequences))) > 0:
        count = -(-left // _LONG_LENGTH)
        rounds = -(-count // most)
        sequences += sample_text(model, generator, -(-count // rounds), _LONG_LENGTH)
        trim_heap()
    return sequences


def _sequences_at_once(model: PreTrainedModel) -> int:
    """Where heads share no keys, the cache of a large batch would be several times the size of a packed model."""
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with running_foreign_code():
        outputs = model(**as_batch(token), use_cache=True, return_dict=True)
    layers = (layer for each in outputs.values() for layer in getattr(each, "layers", ()))
    held = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
    each = (_LONG_LENGTH + _LEAD_IN) * sum(tensor.nbytes for tensor in held if tensor is not None)
    room = max(_CACHE_BYTES, _CACHE_SHARE * model.get_memory_footprint())
    return min(_MOST_AT_ONCE, max(SEQUENCES, int(room / max(1, each))))
