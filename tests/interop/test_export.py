import ast
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from dynquant_hf import QuantLinear, export
from dynquant_hf.interop import exporter
from dynquant_hf.nn.surgery import packed_modules
from tests.hf.test_architectures import small_config
from tests.interop import writers
from tests.interop.writers import Grid, gptq_config, write_model
from tests.lora.adapters import adapt, lora
from tests.models import load, logits, reload, token_ids

pytestmark = pytest.mark.filterwarnings("error::UserWarning:dynquant_hf.(interop|exporting)")

PORTABLE = {"portable": True, "calibration": None}


def converted(source, folder, rules=None, layers=r"_proj$|\.w[123]$", **options):
    """A model from a GPTQ checkpoint; `rules` changes the layers whose names end in its keys."""
    rules, folder = rules or {}, folder / "source"

    def write(name, shape, seed):
        grid = Grid.random(shape, seed=seed, **options | rules.get(name.rpartition(".")[2], {}))
        return writers.gptq(grid), grid.weight()

    config = gptq_config(options.get("bits", 4), dynamic={f".*{name}": rule for name, rule in rules.items()})
    return load(write_model(source, folder, config, write, layers)[0])


def schemes_in(config):
    groups = config["config_groups"].values()
    return {
        name: (each["weights"]["num_bits"], each["weights"]["symmetric"]) for each in groups for name in each["targets"]
    }


def assert_round_trip(model, folder, **options):
    assert export(model, folder, **options).exact
    again = packed_modules(load(folder))
    assert again
    for name, module in again.items():
        assert torch.equal(module.dequantize(), model.get_submodule(name).dequantize()), name
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.skipif(not importlib.util.find_spec("compressed_tensors"), reason="needs compressed-tensors")
def test_stock_transformers_agrees(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "_SHARD_BYTES", 100_000)
    tied, embeddings = checkpoint(tie_word_embeddings=True, attention_bias=True), {"quantize_embeddings": True}
    rules = {
        "o_proj": {"bits": 3, "group_size": -1},
        "k_proj": {"sym": True, "group_size": 64},
        "down_proj": {"bits": 2, "group_size": 128},
    }
    models = {
        "default": load(tied, options={"portable": True}),
        "five": load(checkpoint(), options=PORTABLE | embeddings | {"bits": 5}),
        "six": load(tied, options=PORTABLE | embeddings | {"bits": 6}, dtype=torch.bfloat16),
        "gptq": converted(checkpoint(), tmp_path / "a", rules),
        "experts": converted(checkpoint("mixtral"), tmp_path / "b", sym=True),
    }
    for name, model in models.items():
        assert_round_trip(model, tmp_path / name)
    with pytest.warns(UserWarning, match="experts are exported at 5 bits"):
        models["widened"] = load(checkpoint("mixtral"), options=PORTABLE | {"bits": 4})
        assert_round_trip(models["widened"], tmp_path / "widened")
    models["refitted"] = adapt(load(tied, options={"calibration": None, "bits": 8}), lora(modules_to_save=["lm_head"]))
    models["refitted_experts"] = load(checkpoint("mixtral"), options={"calibration": None, "bits": 8})
    for name in ("refitted", "refitted_experts"):
        assert not export(models[name], tmp_path / name, calibration=None).exact
    for name in models:
        torch.save(token_ids(), tmp_path / name / "ids.pt")
    command = [sys.executable, Path(__file__).with_name("stock.py"), *(tmp_path / name for name in models)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    for name, model in models.items():
        ours, theirs = logits(model).log_softmax(-1), torch.load(tmp_path / name / "logits.pt").log_softmax(-1)
        assert (ours.exp() * (ours - theirs)).sum(-1).mean() < 0.003, name


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_export_is_exact(checkpoint, tmp_path, bits):
    model = load(checkpoint(), options=PORTABLE | {"bits": bits}, dtype=torch.float16)
    before = json.dumps(model.config.to_dict()), logits(model)
    config = assert_round_trip(model, tmp_path / "new/export")
    assert {group["weights"]["num_bits"] for group in config["config_groups"].values()} == {bits}
    assert config["ignore"] == ["lm_head"]
    assert json.dumps(model.config.to_dict()) == before[0]
    assert torch.equal(logits(model), before[1])


def test_fused_layers_get_one_scheme(checkpoint, tmp_path):
    model = converted(checkpoint(), tmp_path, {"q_proj": {"sym": True, "group_size": -1}}, group_size=32)
    groups = assert_round_trip(model, tmp_path / "export")["config_groups"]
    assert [len(group["targets"]) for group in groups.values()] == [14]


def test_what_only_one_loader_takes_is_said(checkpoint, tmp_path):
    with pytest.warns(UserWarning, match="vLLM only"):
        model = converted(checkpoint("mixtral"), tmp_path / "a", {"w2": {"bits": 4}}, bits=8)
        assert_round_trip(model, tmp_path / "experts")
    with pytest.warns(UserWarning, match="vLLM will refuse .* k_proj"):
        assert_round_trip(converted(checkpoint(), tmp_path / "b", layers="[^k]_proj$"), tmp_path / "partial")


def test_offloaded_model(checkpoint, tmp_path):
    model = load(checkpoint(tie_word_embeddings=True), options=PORTABLE | {"bits": 4})
    model.save_pretrained(tmp_path / "ours")
    export(model, tmp_path / "a")
    export(reload(tmp_path / "ours", device_map={"": "disk"}, offload_folder=tmp_path / "offload"), tmp_path / "b")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_fused_layers_are_widened_to_one_width(checkpoint, tmp_path):
    model = converted(checkpoint(), tmp_path, {"v_proj": {"bits": 8}})
    schemes = schemes_in(assert_round_trip(model, tmp_path / "export"))
    assert {schemes[f"model.layers.0.self_attn.{name}_proj"][0] for name in "qkv"} == {8}


@pytest.mark.parametrize(("bits", "scheme"), [(4, (4, True)), (8, (8, True))])
def test_narrower_weights_reach_every_engine_exactly(checkpoint, tmp_path, caplog, bits, scheme):
    model = load(checkpoint(), options=PORTABLE | {"bits": 3})
    assert set(schemes_in(assert_round_trip(model, tmp_path / "wide", bits=bits)).values()) == {scheme}
    assert "SGLang" not in caplog.text
    export(model, tmp_path / "narrow")
    assert "3 bits" in caplog.text and "bits=4" in caplog.text


def test_olmo_hybrid_has_its_gate_fused(tmp_path):
    sizes = {
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
    }
    config = small_config("olmo_hybrid", **sizes, layer_types=["linear_attention", "full_attention"])
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "float")
    model = converted(tmp_path / "float", tmp_path, {"g_proj": {"bits": 8}}, layers=r"\.[qkvgo]_proj$")
    schemes = schemes_in(assert_round_trip(model, tmp_path / "export"))
    assert {schemes[f"model.layers.0.linear_attn.{name}_proj"][0] for name in "qkvg"} == {8}


@pytest.mark.parametrize("portable", [True, False])
def test_what_vllm_keeps_float_is_written_so(tmp_path, portable):
    parts = {"text_config": small_config("mistral"), "vision_config": small_config("pixtral")}
    AutoModelForImageTextToText.from_config(AutoConfig.for_model("mistral3", **parts)).save_pretrained(
        tmp_path / "float"
    )
    model = load(
        tmp_path / "float", AutoModelForImageTextToText, {"bits": 4, "calibration": None, "portable": portable}
    )
    assert isinstance(model.model.multi_modal_projector.patch_merger.merging_layer, QuantLinear)
    assert export(model, tmp_path / "export", calibration=None).exact == portable
    stored = load_file(tmp_path / "export/model.safetensors")
    assert [key.rpartition(".")[2] for key in stored if "patch_merger" in key] == ["weight"]
    ignored = json.loads((tmp_path / "export/config.json").read_text())["quantization_config"]["ignore"]
    assert any("patch_merger" in name for name in ignored) and any(
        key.endswith("linear_1.weight_packed") for key in stored
    )


def test_conv1d_is_refused_before_any_work(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr("dynquant_hf.exporting.run.refit")
    for portable in (True, False):
        with pytest.raises(ValueError, match=r"Conv1D.*save_pretrained writes\.$"):
            export(load(checkpoint("gpt2"), options=PORTABLE | {"portable": portable}), tmp_path / "out/export")
    with pytest.raises(ValueError, match="no packed layer"):
        export(reload(checkpoint()), tmp_path / "out/export")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:.* cannot be packed")
@pytest.mark.parametrize(
    ("family", "message"), [("nomic_bert", "fused"), ("granitemoe", "fused"), ("llama4_text", "at random")]
)
def test_layers_that_other_loaders_fuse_are_refused(tmp_path, family, message):
    AutoModel.from_config(small_config(family)).save_pretrained(tmp_path / "float")
    model = load(tmp_path / "float", AutoModel, PORTABLE | {"bits": 4})
    with pytest.raises(ValueError, match=message) as refused:
        export(model, tmp_path / "export")
    if message == "fused":
        skip = ast.literal_eval(str(refused.value).partition("modules_to_not_convert=")[2].rstrip("."))
        model = load(tmp_path / "float", AutoModel, PORTABLE | {"bits": 4, "modules_to_not_convert": skip})
        assert export(model, tmp_path / "export").exact


def test_failure_leaves_nothing_and_nothing_is_overwritten(checkpoint, tmp_path, monkeypatch):
    model, out = converted(checkpoint(), tmp_path), tmp_path / "out"
    out.mkdir()
    with pytest.raises(ValueError, match="format='onnx'"):
        export(model, out, format="onnx")
    with pytest.raises(ValueError, match="only to format='gguf'"):
        export(model, out, max_size="1GB")
    assert_round_trip(model, tmp_path / "sized", bits=8)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(exporter, "_write_configs", lambda *_: 1 / 0)
        export(model, out / "export")
    assert not list(out.iterdir())
    export(model, out)
    with pytest.raises(FileExistsError, match="new or empty folder"):
        export(model, out)
