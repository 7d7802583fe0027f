"""The private names of accelerate and transformers that the layers use still have their effect."""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

from dynquant_hf import QuantExperts, QuantLinear
from dynquant_hf.nn.experts import bank_names
from dynquant_hf.nn.surgery import install, route_experts
from tests.models import logits, tiny_model
from tests.weights import relative_error


def test_a_device_hook_follows_a_layer_that_changes_class():
    linear, x = nn.Linear(64, 8), torch.ones(1, 64, requires_grad=True)
    packed = QuantLinear.from_linear(linear)
    add_hook_to_module(linear, AlignDevicesHook("cpu"))
    QuantLinear.take_over(linear, packed.packed)
    assert type(linear(x).grad_fn) is type(packed(x).grad_fn)


def test_an_offloaded_layer_names_the_backend_of_its_execution_device():
    layer = QuantLinear.from_linear(nn.Linear(64, 8))
    add_hook_to_module(layer, AlignDevicesHook("cpu", offload=True))
    assert layer.codes.is_meta and layer.backend == "cpu"


def test_transformers_runs_packed_experts_through_our_implementation():
    model = tiny_model("mixtral").eval()
    expected = logits(model)
    for name, module in list(model.named_modules()):
        for bank in bank_names(module):
            install(model, f"{name}.{bank}", QuantExperts.from_weights(getattr(module, bank), bits=8).packed)
    with pytest.raises((TypeError, AttributeError)):
        logits(model)
    route_experts(model)
    assert 0 < relative_error(logits(model), expected) < 0.02
