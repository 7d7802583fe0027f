"""Adapters on packed experts are saved, opened, merged and exported."""

import copy

import pytest
import torch
from peft import AutoPeftModelForCausalLM, get_peft_model

from dynquant_hf import QuantExperts, export, init_lora_from_residual, merge_lora
from dynquant_hf.exporting.wanted import Wanted, inner_model
from dynquant_hf.lora.experts import bank_wrappers
from dynquant_hf.nn.surgery import packed_modules
from tests.lora.adapters import adapt, assert_near, gradients, lora, packed
from tests.lora.test_experts import BANKS, bases, exact, on_banks
from tests.models import load, logits, reload, token_ids
from tests.patches.test_adapters import ROUTES

TEXT = list(token_ids(4, 32, seed=1))
# Every expert is chosen, so that no rounding changes the routing.
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "num_experts_per_tok": 4}


@pytest.fixture(scope="module")
def source(checkpoint):
    return checkpoint("mixtral", **SMALL)


def banks(model):
    """All the experts' weights as one vector, with any adapter's update as PEFT computes it."""
    found = {name: each.dequantize() for name, each in model.named_modules() if isinstance(each, QuantExperts)}
    found |= {name: each for name, each in model.named_parameters() if name.endswith("_proj")}
    found = {name.rpartition(".")[2]: each for name, each in found.items()}
    for wrapper in bank_wrappers(model).values():
        found[wrapper.parameter_name] += wrapper.get_delta_weight("default")
    return torch.cat([each.detach().flatten() for _, each in sorted(found.items())])


def layouts(model):
    return {name: each.layout for name, each in packed_modules(model).items()}


# PEFT 0.21 complains of its own rank_pattern, on the float model too.
@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning", r"ignore:The following \w+_pattern")
def test_an_adapter_opens_by_every_route_and_on_the_float_model(source, tmp_path):
    base = load(source, options={"calibration": None})
    (model := adapt(copy.deepcopy(base), size=0.05)).save_pretrained(tmp_path / "packed")
    opened = [route(copy.deepcopy(base), tmp_path / "packed") for route in ROUTES]
    opened += [reload(tmp_path / "packed"), reload(tmp_path / "packed", AutoPeftModelForCausalLM)]
    for each in opened:
        assert len(bank_wrappers(each)) == 2
        assert_near(exact(each), exact(model))
    (stock := ROUTES[0](copy.deepcopy(base).dequantize(), tmp_path / "packed")).save_pretrained(tmp_path / "float")
    assert_near(exact(stock), exact(model))
    assert_near(exact(ROUTES[0](base, tmp_path / "float")), exact(model))


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_a_run_that_left_the_experts_out_resumes_without_them(source, tmp_path):
    """Earlier releases took "all-linear" to mean these."""
    earlier = adapt(packed(source), lora(target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate"]))
    earlier.save_pretrained(tmp_path)
    model = get_peft_model(packed(source), lora())
    with pytest.warns(UserWarning, match="now leaves out banks"):
        model.load_adapter(tmp_path, "default", is_trainable=True)
    assert list(gradients(model)) == list(gradients(earlier)) and torch.equal(exact(model), exact(earlier))
    assert model.peft_config["default"].target_parameters == {"gate.weight"}
    model = get_peft_model(packed(source), lora(target_parameters=BANKS))
    model.load_adapter(tmp_path, "default", is_trainable=True)
    assert_near(exact(model), exact(earlier))
    assert sum("experts" in name and each.requires_grad for name, each in model.named_parameters()) == 4


@pytest.mark.parametrize(
    ("options", "calibration", "base"),
    [
        ({}, TEXT, None),
        ({}, None, False),
        ({"encoding": "trellis", "backend": "auto"}, TEXT, None),
        ({"encoding": "trellis", "backend": "auto"}, None, False),
    ],
)
def test_an_update_below_one_step_survives_the_merge(source, monkeypatch, options, calibration, base):
    monkeypatch.setattr("dynquant_hf.solve.feedback._ENTRIES", 3 * 128 * 64)  # three experts in a turn
    model = packed(source, bits=4, **options)
    start, before, unadapted = layouts(model), banks(model if base is False else reload(source)), banks(model)
    model = adapt(model, on_banks(), size=0.01)
    update = banks(model) - unadapted
    merged = merge_lora(model, base=base, calibration=calibration)
    moved = banks(merged) - before
    assert layouts(merged) == start and update.norm() < moved.norm() < 0.2 * before.norm()
    assert float(moved @ update / (update @ update)) == pytest.approx(1, abs=0.2)


def test_a_transposed_bank_is_merged_beside_an_adapted_bias(tmp_path):
    bases("gpt_oss", chosen=4)[1].save_pretrained(tmp_path)
    config = on_banks(target_parameters=["gate_up_proj", "gate_up_proj_bias", "down_proj"])
    base = load(tmp_path, options={"bits": 8, "calibration": None})
    model = adapt(copy.deepcopy(base), config, size=0.05)
    model.merge_adapter()
    expected = exact(model)
    assert torch.dist(exact(merge_lora(model, calibration=None)), expected) < 0.2 * torch.dist(exact(base), expected)


@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed")
@pytest.mark.parametrize("to_floats", [False, True])
def test_a_merged_model_saves(checkpoint, tmp_path, to_floats):
    """One of its two blocks has no adapter."""
    base = packed(checkpoint("mixtral", **SMALL | {"num_hidden_layers": 2}), bits=8)
    model = adapt(copy.deepcopy(base), on_banks(target_parameters=["1.mlp.experts.down_proj"]), size=0.1)
    expected = exact(model)
    merged = model.merge_and_unload() if to_floats else merge_lora(model, calibration=None)
    assert len(layouts(base)) - len(layouts(merged)) == 2 * to_floats
    merged.save_pretrained(tmp_path)
    assert torch.dist(exact(reload(tmp_path)), expected) < 0.2 * torch.dist(exact(base), expected)


def test_a_changed_checkpoint_is_refused_and_the_adapter_stays(source, tmp_path):
    changed = reload(source)
    changed.model.layers[0].mlp.experts.down_proj.data *= 1.05
    changed.save_pretrained(tmp_path)
    model = adapt(packed(source), on_banks())
    expected = exact(model)
    with pytest.raises(ValueError, match=r"experts\.down_proj has other values"):
        merge_lora(model, base=tmp_path, calibration=None)
    assert torch.equal(exact(model), expected)
    for base, read in ((source, str(source)), (False, None)):
        assert merge_lora(copy.deepcopy(model), base=base, calibration=None).merge_report.base == read


@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed", "ignore:All adapters are already merged")
@pytest.mark.parametrize(
    "merge",
    [lambda model: merge_lora(model, calibration=None), lambda model: model.merge_and_unload(safe_merge=True)],
    ids=["merge_lora", "safe_merge"],
)
def test_an_earlier_checkpoint_replaces_an_adapter_that_diverged(source, tmp_path, merge):
    (model := adapt(packed(source, bits=8), on_banks(), size=0.05)).save_pretrained(tmp_path)
    expected = exact(model)
    [*bank_wrappers(model).values()][-1].lora_B["default"].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"NaN or infinity.*an earlier checkpoint"):
        merge(model)
    model.load_adapter(tmp_path, "default")
    assert torch.dist(exact(merge(model)), expected) < 0.1 * torch.dist(exact(packed(source, bits=8)), expected)


@pytest.mark.parametrize("calibration", [None, TEXT])
def test_the_residual_start_helps_and_is_not_merged_twice(source, calibration):
    original, model = banks(reload(source)), get_peft_model(packed(source, bits=3), on_banks(r=32))
    before = torch.dist(banks(model), original)
    assert torch.dist(banks(init_lora_from_residual(model, calibration=calibration)), original) < 0.7 * before
    aims = Wanted(inner_model(model))
    aims.find_original(None)
    aim = torch.cat([aims.tensors[name].read().flatten() for name in sorted(aims.adapters)])
    assert torch.dist(aim, original) < 0.4 * before


@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed")
@pytest.mark.parametrize("is_merged", [False, True])
def test_an_export_aims_at_the_original_plus_the_adapter(source, is_merged):
    model, expected = (adapt(each, lora(r=32), size=0.05) for each in (packed(source, bits=3), reload(source)))
    if is_merged:
        model.merge_adapter()
    aims = Wanted(inner_model(model))
    aims.find_original(None)
    with aims.as_floats():
        assert_near(logits(model), logits(expected))


@pytest.mark.parametrize("base", [None, False])
def test_an_export_holds_the_adapter(source, tmp_path, monkeypatch, base):
    monkeypatch.setattr("dynquant_hf.exporting.run.own_check_text", lambda _: TEXT)  # sampling is slow
    start = packed(source, bits=8)
    model = adapt(copy.deepcopy(start), lora(), size=0.05)
    found = export(model, tmp_path / "out", base=base, calibration=None)
    assert found.kept == pytest.approx(1, abs=0.1)
    assert_near(banks(load(tmp_path / "out")) - banks(start), banks(model) - banks(start), 0.2)
