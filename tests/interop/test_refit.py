"""Exports to compressed-tensors of models that it cannot hold as they are."""

import copy
import json
import math
import shutil
import warnings

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, PeftModel, PromptTuningConfig
from transformers import AutoModel

from dynquant_hf import export, merge_lora, report
from dynquant_hf.calibrate.running import kl_divergence
from dynquant_hf.exporting.verdict import judge
from dynquant_hf.exporting.wanted import Wanted, inner_model
from tests.interop.test_export import converted, schemes_in
from tests.lora.adapters import adapt, assert_near, lora, nudge, packed
from tests.models import load, logits, reload, token_ids, word_tokenizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning:dynquant_hf.(interop|exporting)")

IDS = token_ids(8, 24, seed=5)
SHALLOW = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}
UNEVEN = [ids[: 12 + 4 * (index % 6)] for index, ids in enumerate(token_ids(48, 32, seed=1))]


def kl(reference, other, batches=(IDS,)):
    return kl_divergence(*([logits(each, ids) for ids in batches] for each in (reference, other)))


def schemes(folder):
    return schemes_in(json.loads((folder / "config.json").read_text())["quantization_config"])


@pytest.fixture
def shallow(checkpoint, monkeypatch):
    """A checkpoint that is quick to export. It is judged on a fixed text, since sampling is slow."""
    monkeypatch.setattr("dynquant_hf.exporting.run.own_check_text", lambda _: list(token_ids(16, 32, seed=1)))
    return checkpoint(**SHALLOW)


def test_the_default_model_is_fitted_again_from_its_original(checkpoint, tmp_path, caplog, judged):
    model, original = load(checkpoint()), reload(checkpoint())
    found = export(model, tmp_path / "out", tokenizer=word_tokenizer())
    again = load(tmp_path / "out")
    assert not found.exact and found.base == str(checkpoint()) and str(found) in caplog.text
    assert found.nbytes == sum(file.stat().st_size for file in (tmp_path / "out").iterdir())
    assert (tmp_path / "out/tokenizer.json").is_file()
    assert kl(original, again) < 1.1 * kl(original, load(checkpoint(), options={"portable": True}))
    expected = kl(original, again, judged), kl(original, model, judged)
    assert (found.kl, found.model_kl) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("family", "base"), [("llama", None), ("llama", False), ("mixtral", None)])
def test_a_trellis_is_fitted_again_with_the_bits_that_affine_needs(checkpoint, tmp_path, family, base):
    path = checkpoint(family, num_hidden_layers=1)
    model = packed(path, encoding="trellis", backend="auto", bits=4)
    found = export(model, tmp_path / "out", base=base, calibration=None)
    assert not found.exact and found.base == (None if base is False else str(path))
    again = load(tmp_path / "out")
    assert kl(reload(path), again) < 1.5 * kl(reload(path), model)
    if family == "llama":  # the groups of a converted model take more room, so only the codes are counted
        bits = sum(each.bits * math.prod(each.shape) for each in report(again).layers)
        assert 0.4 < bits / sum(math.prod(each.shape) for each in report(again).layers) - 4 - (base is False) < 1


@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("llama", 8), ("mixtral", 4)])
def test_one_width_runs_on_every_engine(checkpoint, tmp_path, caplog, family, bits):
    model = load(checkpoint(family), options={"target_bits": 3.5, "quantize_embeddings": True, "calibration": None})
    found = export(model, tmp_path / "out", bits=bits, calibration=None)
    for name, scheme in schemes(tmp_path / "out").items():
        assert scheme == (bits, bits == 8 or "experts" in name)
    assert "lm_head" in schemes(tmp_path / "out") and "SGLang" not in caplog.text
    assert found.kl < found.model_kl * (0.01 if bits == 8 else 0.7)


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:Packed layers whose weights")
@pytest.mark.parametrize(
    ("config", "tied", "embeddings"),
    [
        (lora(bias="all", lora_bias=True, modules_to_save=["norm", "lm_head"]), True, False),
        (lora(use_dora=True), False, False),
        (lora(target_modules=["embed_tokens", "lm_head", "v_proj"]), True, False),
        (lora(target_modules=["embed_tokens", "lm_head", "v_proj"]), True, True),
        (lora(target_modules=["v_proj"], trainable_token_indices=list(range(3, 99))), True, False),
        (lora(target_modules=["v_proj"], trainable_token_indices=list(range(3, 99))), True, True),
        (lora(layer_replication=[[0, 2], [1, 2]]), False, False),
        (IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]), False, False),
    ],
)
def test_every_kind_of_adapter_is_merged_in(checkpoint, tmp_path, config, tied, embeddings):
    source = checkpoint(tie_word_embeddings=tied, attention_bias=True, mlp_bias=True)
    base = load(source, options={"bits": 8, "quantize_embeddings": embeddings, "calibration": None})
    model = adapt(copy.deepcopy(base), config, size=0.2 if isinstance(config, IA3Config) else 0.05).train()
    state = {name: (each.clone(), each.requires_grad) for name, each in model.named_parameters()}
    replicated = getattr(config, "layer_replication", None)
    if replicated:
        with pytest.raises(UserWarning, match=r"rounded twice\. Pass base=False"), warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            export(model, tmp_path / "out", calibration=None)
    export(model, tmp_path / "out", calibration=None, base=False if replicated else None)
    assert model.training
    for name, each in model.named_parameters():
        assert torch.equal(each, state[name][0]) and each.requires_grad == state[name][1]
    assert kl(model.eval(), load(tmp_path / "out")) < 0.02 * kl(model, base)


@pytest.mark.parametrize("how", ["peft", "add_adapter", "merge_adapter"])
@pytest.mark.filterwarnings("ignore:Packed layers whose weights")
def test_the_aim_is_the_original_plus_the_adapter(checkpoint, how):
    source = checkpoint("mixtral")
    config = lora(target_modules=["q_proj", "o_proj"])
    model, expected = packed(source, bits=3), adapt(reload(source), config)
    if how == "add_adapter":
        torch.manual_seed(0)
        model.add_adapter(config)
        nudge(model, adapter="default")
    else:
        model = adapt(model, config)
    if how == "merge_adapter":
        model.merge_adapter()
    wanted = Wanted(inner_model(model))
    wanted.find_original(None)
    with torch.no_grad(), wanted.as_floats():
        assert_near(logits(model), logits(expected), 1e-3)
    with torch.no_grad():
        found = {key: each.read() for key, each in wanted.tensors.items()}
    assert_near(found, expected.merge_and_unload().state_dict(), 1e-3)


@pytest.mark.filterwarnings("ignore:Packed layers whose weights")
@pytest.mark.parametrize("how", ["merge_lora", "merge_and_unload", "converted", "moved"])
def test_a_second_rounding_is_said_and_keeps_the_fine_tune(checkpoint, tmp_path, judged, how):
    source = shutil.copytree(checkpoint(), tmp_path / "float")
    base = converted(source, tmp_path) if how == "converted" else load(source, options={"calibration": None})
    model = adapt(copy.deepcopy(base), lora(target_modules=["q_proj", "v_proj", "down_proj"]), size=0.05)
    if how == "merge_lora":
        merge_lora(model, calibration=None).save_pretrained(tmp_path / "merged")
        model = reload(tmp_path / "merged")
    elif how == "merge_and_unload":
        model = model.merge_and_unload()
    if how == "moved":
        shutil.move(source, tmp_path / "moved")
    remedy = "export it unmerged|adapter unmerged" if "merge" in how else "with base="
    with pytest.warns(UserWarning, match=f"rounded twice.*({remedy})"):
        found = export(model, tmp_path / "out", calibration=UNEVEN)
    again = load(tmp_path / "out")
    assert (
        kl(model, again) < (0.6 if how == "merge_and_unload" else 0.25) * kl(model, base)
        and len(report(again).layers) == 14
    )
    if how != "merge_and_unload":  # whose other layers still have their original
        assert found.base is None and found.model_kl is None and "rounded twice" in str(found)
        assert found.kl == pytest.approx(kl(model, again, judged), rel=0.02)
    if how == "moved":
        assert export(model, tmp_path / "named", base=tmp_path / "moved", calibration=None).base
        assert export(model, tmp_path / "asked", base=False, calibration=None).kept > 0.9


def test_a_small_update_of_exact_weights_is_not_rounded_away(checkpoint, tmp_path):
    model = adapt(packed(checkpoint(), bits=4, portable=True), size=0.002)
    export(model, tmp_path / "out", bits=4, base=False, calibration=None)
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    update = layer.get_delta_weight("default")
    change = load(tmp_path / "out").model.layers[0].mlp.up_proj.dequantize() - layer.base_layer.dequantize()
    assert (change * update).sum() / update.square().sum() > 0.7


@torch.no_grad()
def test_texts_of_many_lengths_are_judged_as_each_alone(checkpoint):
    model, original, texts = packed(checkpoint(), bits=4), reload(checkpoint()), UNEVEN[:6]
    wanted = Wanted(model)
    wanted.find_original(None)
    found = judge(wanted, texts, lambda ids: 0.9 * logits(original, ids), nbytes=0)
    reference, ours = ([logits(each, ids[None]) for ids in texts] for each in (original, model))
    expected = kl_divergence(reference, [0.9 * each for each in reference]), kl_divergence(reference, ours)
    assert (found.kl, found.model_kl) == pytest.approx(expected, rel=1e-3)


def test_a_ruined_export_warns(checkpoint, tmp_path):
    model = packed(checkpoint(initializer_range=0.2, num_hidden_layers=1), bits=8)
    with pytest.warns(UserWarning) as said:
        export(model, tmp_path / "out", bits=2, calibration=None)
    assert any("export it with more bits" in str(each.message) for each in said)
    assert export(model, tmp_path / "more", bits=8, calibration=None).kl < 0.02


@pytest.mark.filterwarnings("ignore:The quantized model may be far")
def test_more_bits_or_the_float_checkpoint_keep_what_an_export_lost(shallow, tmp_path):
    model = adapt(packed(shallow, bits=2), size=0.01)
    with pytest.warns(UserWarning, match="lost part of the fine-tune; .* more bits, or with base=FLOAT_CHECKPOINT"):
        export(model, tmp_path / "lost", bits=3, base=False, calibration=None)
    assert export(model, tmp_path / "more", bits=8, base=False, calibration=None).kept > 0.9
    assert export(model, tmp_path / "named", bits=3, base=shallow, calibration=None).kept > 0.8


@pytest.mark.filterwarnings("ignore:Packed layers whose weights")
def test_an_adapter_that_peft_merged_is_reloaded_and_exported_unmerged(shallow, tmp_path):
    (model := adapt(load(shallow, options={"calibration": None}), size=0.05)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="reload the PEFT model and export it unmerged"):
        export(model.merge_and_unload(), tmp_path / "out")
    found = export(reload(tmp_path / "adapter", AutoPeftModelForCausalLM), tmp_path / "out", calibration=None)
    assert found.base == str(shallow) and found.kept > 0.9


def test_a_prompt_adapter_is_served_beside_the_export(shallow, tmp_path):
    prompt = PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    (model := adapt(packed(shallow, bits=8), prompt)).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="without the adapter and export that, then serve the adapter beside it"):
        export(model, tmp_path / "out")
    export(packed(shallow, bits=8), tmp_path / "out", calibration=None)
    served = PeftModel.from_pretrained(load(tmp_path / "out").dequantize(), tmp_path / "adapter")
    assert_near(logits(served), logits(model.eval()), 0.05)


def test_a_model_that_writes_no_text(checkpoint, tmp_path):
    model = load(checkpoint(), AutoModel, {"bits": 8, "calibration": None, "modules_to_not_convert": ["o_proj"]})
    found = export(model, tmp_path / "out")
    again = load(tmp_path / "out", AutoModel)
    assert found.kl is None and 0 < found.output_error < 0.05 and len(report(again).layers) == 12
    assert "No input" in str(export(model, tmp_path / "unmeasured", calibration=None))
    assert_near(again(IDS)[0], model(IDS)[0], 0.05)


def test_refusals_name_the_remedy(checkpoint, shallow, tmp_path):
    model, out = packed(shallow, bits=4), tmp_path / "out"
    with (
        (tuned := adapt(copy.deepcopy(model), size=0.05)).disable_adapter(),
        pytest.raises(ValueError, match="disabled"),
    ):
        export(tuned, out)
    assert export(tuned, tmp_path / "outside", calibration=None).kept > 0.8
    (injected := copy.deepcopy(model)).add_adapter(lora(target_modules=["q_proj"]))
    injected.disable_adapters()
    with pytest.raises(ValueError, match=r"after enable_adapters\(\)"):
        export(injected, out)
    injected.enable_adapters()
    assert export(injected, tmp_path / "enabled", calibration=None).base
    with pytest.raises(ValueError, match=r"not the checkpoint.*base=False to work"):
        export(model, out, base=checkpoint(seed=1, **SHALLOW))
    assert export(model, tmp_path / "packed", base=False, calibration=None).base is None
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"offloaded.*device_map='cpu'"):
        export(reload(tmp_path / "saved", device_map={"": "disk"}, offload_folder=tmp_path / "offload"), out)
    assert export(reload(tmp_path / "saved", device_map="cpu"), tmp_path / "whole", calibration=None).kl < 0.05
    model = packed(checkpoint(), bits=4)
    del model.model.layers[1]
    with pytest.raises(ValueError, match="no longer matches its config"):
        export(model, out)
    assert not out.exists()
    model.config.num_hidden_layers = 1
    assert export(model, out, calibration=None).kl < 0.05
