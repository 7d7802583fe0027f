"""How far a model's predictions are from a reference's."""

import os
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from dynquant_hf.calibrate.data import names_file, token_sequences
from dynquant_hf.calibrate.running import kl_divergence
from dynquant_hf.checkpoint.decoded import load_decoded
from dynquant_hf.checkpoint.origin import Origin, origin_of
from dynquant_hf.checkpoint.reader import open_tensors
from dynquant_hf.checkpoint.rounded import as_floats
from dynquant_hf.checkpoint.rounded.settings import is_rounded
from dynquant_hf.checkpoint.source import key_mapping, source_name, weight_files
from dynquant_hf.format.manifest import manifest_of

_WINDOW = 384


@dataclass(frozen=True)
class Evaluation:
    #: KL(reference ‖ model) in nats, averaged over positions.
    kl: float
    perplexity: float
    reference_perplexity: float
    #: The share of positions at which both would choose the same token.
    top1_agreement: float
    tokens: int


@torch.no_grad()
def evaluate(model: Any, reference: Any, text: Any, *, tokenizer: Any = None, max_tokens: int = 4096) -> Evaluation:
    """Compare two causal language models on about `max_tokens` tokens drawn from all over `text`.

    Returns the KL divergence, both perplexities, and how often the two models choose the same token.

    Args:
        model: The model to judge, usually a quantized one.
        reference: A model, or the name of one to load.
        text: A string, or data in any form that `calibration` takes.
        tokenizer: For texts, if not the reference's own.
    """
    if type(max_tokens) is not int or max_tokens < 2:
        raise ValueError(f"max_tokens={max_tokens!r} must be an integer of at least 2.")
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder or _has_no_vocabulary(model):
        raise _not_causal(model)
    if any(type(module).__name__.endswith("ForMaskedLM") for module in model.modules()):
        warnings.warn(
            "A masked language model sees the tokens that follow, so its perplexity means nothing.", stacklevel=1
        )
    if isinstance(reference, str | os.PathLike):
        reference = _load_reference(reference, model)
    is_content = isinstance(text, str) and not (names_file(text) or os.path.isfile(text))
    data = [{"text": text}] if is_content else text
    # Only a model that we loaded knows the options with which its tokenizer is found.
    owner = model if getattr(model, "name_or_path", None) == reference.name_or_path else reference
    sequences = token_sequences(data, owner, max_tokens, min(_WINDOW, max_tokens), tokenizer)
    sums = torch.zeros(4, dtype=torch.float64)
    with ExitStack() as restore:
        for module in {*model.modules(), *reference.modules()}:
            restore.callback(setattr, module, "training", module.training)
        model.eval()
        reference.eval()
        for ids in sequences:
            ours = _logits(model, ids)
            theirs = _logits(reference, ids).to(ours.device)
            if ours.shape != theirs.shape:
                raise ValueError(
                    f"The model has {ours.shape[-1]} tokens and the reference {theirs.shape[-1]}; they must match."
                )
            labels = ids[1:].to(ours.device)
            sums[0] += len(ids) * kl_divergence([theirs], [ours])
            losses = [nn.functional.cross_entropy(each[:-1], labels, reduction="sum") for each in (ours, theirs)]
            sums[1:] += torch.stack([(ours.argmax(-1) == theirs.argmax(-1)).sum(), *losses]).cpu()
    tokens = sum(map(len, sequences))
    kl, agreement = (sums[:2] / tokens).tolist()
    perplexity, reference_perplexity = (sums[2:] / (tokens - len(sequences))).exp().tolist()
    return Evaluation(kl, perplexity, reference_perplexity, agreement, tokens)


def _load_reference(name: str | os.PathLike[str], model: Any) -> Any:
    """With the options that `model` was loaded with. Those that choose files apply only to its own original."""
    origin, manifest = origin_of(model), manifest_of(model.config)
    name = os.path.realpath(name) if os.path.exists(name) else os.fspath(name)
    source = manifest.source if manifest and name == source_name(manifest.source) else {}
    found = Origin(name, origin.access, source.get("revision"), source.get("subfolder", ""))
    options = {"variant": source.get("variant"), "key_mapping": key_mapping(source), **found.download}
    placing = {"dtype": model.dtype, "device_map": model.device}
    load = partial(AutoModelForCausalLM.from_pretrained, name, disable_mmap=origin.disable_mmap, **placing, **options)
    try:
        reference = load()
        if getattr(reference, "is_quantized", False):  # some kernels are imported only when they first run
            _logits(reference, torch.zeros(2, dtype=torch.int64))
    except (ImportError, NameError):  # the second is optimum's, without gptqmodel
        # We can read another tool's checkpoint without that tool.
        reference = None
        config = AutoConfig.from_pretrained(name, **found.download)
        holders = (config, config.get_text_config(decoder=True))
        settings = next(filter(None, (getattr(each, "quantization_config", None) for each in holders)), None)
        if settings is None:
            raise
        if is_rounded(settings):
            floats = as_floats(open_tensors(weight_files(name, source, origin), origin.disable_mmap), settings)
            reference = load_decoded(config, floats, key_mapping(source), **placing)
        else:  # its codes are kept as they are
            reference = load(quantization_config={"quant_method": "dynquant_hf"})
    found.attach(reference)
    return reference


def _has_no_vocabulary(model: Any) -> bool:
    """Whether it is one of transformers' own without a head for tokens. Remote code may just not declare its head."""
    return type(model).__module__.startswith("transformers.") and model.get_output_embeddings() is None


def _not_causal(model: Any) -> ValueError:
    return ValueError(f"evaluate compares causal language models, and {type(model).__name__} is not one.")


def _logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    logits = None if model.config.is_encoder_decoder else getattr(model(ids[None].to(model.device)), "logits", None)
    if logits is None or logits.shape[:-1] != (1, len(ids)):
        raise _not_causal(model)
    if logits.isnan().any():
        remedy = " Load it with dtype=torch.bfloat16 or torch.float32." if model.dtype == torch.float16 else ""
        raise ValueError(f"The logits of {type(model).__name__} in {model.dtype} hold NaN.{remedy}")
    return logits[0].float()
