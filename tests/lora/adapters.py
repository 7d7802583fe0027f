"""Adapters on tiny packed models, and on their dequantized twins."""

import copy
from functools import cache

import torch
from peft import LoraConfig, get_peft_model

from tests.models import load, token_ids


@cache
def _loaded(path, dtype, options):
    # The reference backend never rounds activations, so outputs can be compared closely.
    return load(path, options={"calibration": None, "backend": "reference"} | dict(options), dtype=dtype)


def packed(path, dtype=torch.float32, **options):
    return copy.deepcopy(_loaded(path, dtype, tuple(options.items())))


def lora(**options):
    return LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)


@torch.no_grad()
def nudge(model, seed=0, size=0.02, adapter=""):
    """Move the trainable parameters, or else those of `adapter`, as training would."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        if f".{adapter}" in name if adapter else parameter.requires_grad:
            parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return model


def adapt(model, config=None, size=0.02):
    torch.manual_seed(0)
    return nudge(get_peft_model(model, copy.deepcopy(config or lora())), size=size)


def twins(model, config=None):
    """The same adapter on `model` and on its dequantized copy."""
    dense = copy.deepcopy(model).dequantize()
    return adapt(model, config), adapt(dense, config)


def gradients(model, ids=None):
    """The logits of a training step, and the gradient of each trainable parameter."""
    ids = (token_ids() if ids is None else ids).to(model.device)
    model.train().zero_grad()
    torch.manual_seed(0)
    output = model(input_ids=ids, labels=ids, use_cache=False)
    output.loss.backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert found and all(grad is not None and grad.any() for grad in found.values())
    model.eval()
    return {"logits": output.logits.detach(), **found}


def assert_near(actual, expected, tolerance=1e-4):
    """In relative norm, tensor by tensor."""
    if not isinstance(expected, dict):
        actual, expected = {"": actual}, {"": expected}
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        error = float((actual[name].float() - value.float()).norm() / value.float().norm())
        assert error <= tolerance, f"{name} is off by {error:.2g}"
