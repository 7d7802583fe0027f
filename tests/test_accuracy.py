"""The default config is as accurate as it was. CI runs this with `make test-accuracy`."""

import difflib
import doctest
import hashlib
import socketserver

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dynquant_hf import DynQuantConfig, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These docstrings are the same in Python 3.10 to 3.15, apart from their indentation.
TEXT = " ".join(" ".join(each.__doc__ for each in (socketserver, difflib.Differ, doctest)).split())
TEXT_SHA256 = "70efeba4f71e14f2c5de6935275ca15152696a9a57b6df70bedb038a53ec14b7"
WINDOW = 384
#: What `divergence` gives for version 0.1.0, on one thread of an x86-64 CPU with AVX2.
RELEASED_KL = 0.0868


@torch.no_grad()
def divergence(device):
    """KL(original ‖ quantized) in nats per token, and the stored bits per weight."""
    options = {"dtype": torch.float32, "device_map": device}
    original = AutoModelForCausalLM.from_pretrained(MODEL, **options)
    model = AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=DynQuantConfig(), **options)
    ids, total = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids, 0.0
    for window in ids.to(device).split(WINDOW, dim=1):
        wanted, found = (each(window).logits.log_softmax(-1) for each in (original, model))
        total += float((wanted.exp() * (wanted - found)).sum())
    return total / ids.numel(), report(model).bits_per_weight


def test_the_text_is_the_one_that_was_measured():
    assert hashlib.sha256(TEXT.encode()).hexdigest() == TEXT_SHA256


@pytest.mark.real_model
@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())
def test_the_default_is_within_15_percent_of_the_release(device):
    kl, bits = divergence(device)
    print(f"KL {kl:.4f} at {bits:.3f} bits; version 0.1.0 scored {RELEASED_KL}.")
    assert bits <= 4.25
    assert 0 < kl < 1.15 * RELEASED_KL
