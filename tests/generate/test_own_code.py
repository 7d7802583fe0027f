"""Models whose code is the user's own give the plain path's result, however little they differ from a known one."""

import functools

import pytest
import torch
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from dynquant_hf import report
from tests.generate.running import check, decoder, generate, prompt


def a_subclass(model, monkeypatch):
    class Biased(LlamaForCausalLM):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
            output = super().forward(input_ids, attention_mask, position_ids, **kwargs)
            output.logits[..., 7] += 1
            return output

    model.__class__ = Biased
    return "the forward method of its Biased does not call lm_head itself"


def a_wrapper(model, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", functools.wraps(forward)(lambda mlp, x: forward(mlp, x).clamp(-9, 9)))
    return f"LlamaMLP.forward is wrapped by code from {__name__}"


def a_missing_attribute(model, monkeypatch):
    del model.model.rotary_emb.config
    return "checking a fused step raised AttributeError"


def a_forward_that_is_no_function(model, monkeypatch):
    monkeypatch.setattr(LlamaMLP, "forward", functools.partial(torch.mul, 0.5))
    return "reading its structure raised AttributeError"


@pytest.mark.parametrize("change", [a_subclass, a_wrapper, a_missing_attribute, a_forward_that_is_no_function])
def test_own_code_is_run(change, monkeypatch):
    model = decoder()
    reason = change(model, monkeypatch)
    found, wanted = (generate(model, prompt(model), 3, disable_compile=off) for off in (False, True))
    assert all(map(torch.equal, found.logits, wanted.logits))
    assert report(model).generation.startswith(f"plain forward, because {reason}")


def test_a_kernel_from_the_hub_stands_for_the_module_that_it_replaces():
    """`use_kernels=True` gives each marked module a `forward` of its own."""
    model = decoder()
    norm = model.model.norm
    norm.kernel_layer_name, norm.forward = "RMSNorm", functools.partial(type(norm).forward, norm)
    assert "the forward method of model.norm was replaced" in report(model).generation
    model._use_kernels = True
    check(model)


def test_a_subclass_that_keeps_the_forward_pass_is_fused():
    model = decoder()
    model.__class__ = type("Named", (LlamaForCausalLM,), {"__module__": __name__})
    check(model)
