"""Adapters on a base with the trellis encoding."""

import copy
import warnings

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model

from dynquant_hf import init_lora_from_residual, merge_lora
from dynquant_hf.nn.surgery import packed_modules
from tests.hf.test_trellis import SMALL
from tests.lora.adapters import adapt, assert_near, gradients, lora, packed, twins
from tests.lora.test_merge import TEXT, weights
from tests.models import load, logits, reload
from tests.plan.test_recipe import packed_bytes

TRELLIS = {"encoding": "trellis", "backend": "auto", "bits": 4}


def layouts(model):
    return [layer.layout for layer in packed_modules(model).values()]


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", lora()), ("llama", lora(use_dora=True)), ("mixtral", lora(target_modules=["q_proj", "o_proj"]))],
    ids=["lora", "dora", "experts"],
)
def test_gradients_match_those_of_the_float_twin(checkpoint, family, config):
    assert_near(*map(gradients, twins(packed(checkpoint(family, **SMALL), **TRELLIS), config)))


@pytest.mark.parametrize("bits", [3, 4])
@pytest.mark.parametrize("calibration", [None, TEXT], ids=["weights only", "calibrated"])
def test_small_updates_survive_merge_after_merge(checkpoint, calibration, bits):
    """The first has the original to read. The later ones start from the packed weights, which a search could find."""
    model = packed(checkpoint(num_hidden_layers=1), **TRELLIS | {"bits": bits})
    start, before = layouts(model), weights(reload(checkpoint(num_hidden_layers=1)))
    for base in (None, False, False):
        unadapted, model = weights(model), adapt(model, size=0.008 * 2 ** ((4 - bits) / 2))
        update = weights(model) - unadapted
        model = merge_lora(model, base=base, calibration=calibration)
        moved, before = weights(model) - before, weights(model)
        assert update.norm() < 0.5 * moved.norm() < 2**-bits * before.norm()
        assert float(moved @ update / (update @ update)) == pytest.approx(1, abs=0.2)
        assert layouts(model) == start


def test_a_merged_model_saves_and_keeps_its_experts(checkpoint, tmp_path):
    start = packed(checkpoint("mixtral", **SMALL), **TRELLIS | {"bits": 6})
    model = adapt(copy.deepcopy(start), lora(target_modules=["q_proj", "o_proj"]), size=0.1).eval()
    merged = merge_lora(model, calibration=TEXT)
    assert layouts(merged) == layouts(start) and merged.merge_report.kept == pytest.approx(1, abs=0.1)
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(reload(tmp_path)), logits(merged))


def test_the_residual_start_helps_and_is_not_merged_twice(checkpoint):
    path = checkpoint(**SMALL)
    exact, model = logits(reload(path)), get_peft_model(packed(path, **TRELLIS), lora(r=32))
    before = torch.dist(logits(model.eval()), exact)
    assert torch.dist(logits(init_lora_from_residual(model, calibration=TEXT)), exact) < 0.7 * before
    assert torch.dist(logits(merge_lora(model, calibration=TEXT)), exact) < 1.15 * before


def test_an_adapter_reopens_on_its_rebuilt_base_and_notices_another(checkpoint, tmp_path):
    path = checkpoint(max_position_embeddings=8, **SMALL)
    (base := load(path, options={"encoding": "trellis"})).save_pretrained(tmp_path / "base")
    model = adapt(base).eval()
    model.save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="dynquant_hf")
        rebuilt = reload(tmp_path, AutoPeftModelForCausalLM)
        copied = PeftModel.from_pretrained(reload(tmp_path / "base"), tmp_path)
    for again in (rebuilt, copied):
        assert packed_bytes(again) == packed_bytes(model)
        assert torch.equal(logits(again), logits(model))
    with pytest.warns(UserWarning, match="not the packed base.*saved where the adapter was trained"):
        PeftModel.from_pretrained(load(path, options={"encoding": "trellis", "calibration": TEXT}), tmp_path)
