"""A training step on a tiny packed decoder, compared with stock PEFT on its dequantized copy."""

import copy
from contextlib import nullcontext
from functools import cache

import torch
from peft import get_peft_model

from dynquant_hf import report
from dynquant_hf.nn.surgery import unpack_model
from tests.generate.running import decoder
from tests.generate.test_families import FAMILIES
from tests.lora.adapters import assert_near, lora
from tests.models import token_ids

FUSED = "fused blocks"
LINEAR = r".*\.(self_attn|mlp)\.\w+_proj"


@cache
def _packed(family, streams, attention):
    return decoder(family, streams=streams, **FAMILIES[family] | ({"attention": attention} if attention else {}))


def base(family="llama", streams=False, attention=None):
    return copy.deepcopy(_packed(family, streams, attention))


def with_adapter(model, **options):
    torch.manual_seed(1)
    config = lora(**{"target_modules": LINEAR, "init_lora_weights": False, "lora_alpha": 2} | options)
    return get_peft_model(model, config).train()


def pair(model=None, **options):
    model = base() if model is None else model
    unpack_model(dense := copy.deepcopy(model))
    return with_adapter(model, **options), with_adapter(dense, **options)


def batch(lengths=(12, 7, 3), left=False, device="cpu"):
    ids, mask = token_ids(len(lengths), 12), (torch.arange(12) < torch.tensor(lengths)[:, None]).long()
    ids, mask = ids.to(device), (mask.flip(1) if left else mask).to(device)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def step(model, inputs=None, autocast=None):
    """The loss, the logits of real tokens, and every gradient."""
    device = model.device
    inputs = {name: each.to(device) if torch.is_tensor(each) else each for name, each in (inputs or batch()).items()}
    model.zero_grad()
    torch.manual_seed(2)
    with torch.autocast(device.type, autocast) if autocast else nullcontext():
        output = model(**inputs)
    (output.loss * 256).backward()  # a loss scale, for float16
    real = inputs.get("attention_mask", inputs["input_ids"]) != 0
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    assert len(grads) == sum(each.requires_grad for each in model.parameters()) > 0
    return {"loss": output.loss.detach(), "logits": output.logits.detach()[real], **grads}


def check(models, inputs=None, tolerance=2e-4, path=FUSED, **options):
    """Our model takes two steps, since the first that has padding computes it."""
    expected = step(models[1], inputs, **options)
    for _ in range(2):
        assert_near(step(models[0], inputs, **options), expected, tolerance)
    found = report(models[0]).training
    assert found == path if path == FUSED else path in found, found


def checkpointed(models, reentrant=False):
    for each in models:
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return models
