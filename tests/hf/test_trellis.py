"""What a packed model can do, it can do with the trellis encoding."""

import copy
import json
import pickle
import re

import pytest
import torch

from dynquant_hf import report
from dynquant_hf.nn.surgery import packed_modules
from tests.models import load, logits, reload, token_ids
from tests.plan.test_recipe import count_work, packed_bytes
from tests.weights import decoded, relative_error

# An 8-bit layer is affine, so q, k and v mix the encodings.
OPTIONS = {"encoding": "trellis", "bits": 4, "overrides": {"v_proj": 8}, "calibration": None}
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96}


@pytest.fixture(scope="module", params=["llama", "mixtral"])
def source(request, checkpoint):
    return checkpoint(request.param, **SMALL)


@pytest.fixture(scope="module")
def model(source):
    return load(source, options=OPTIONS)


def saved_config(model, folder):
    model.save_pretrained(folder)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_saving_pickling_and_copying_keep_every_byte(model, tmp_path):
    config = saved_config(model, tmp_path)
    assert (config["format_version"], config["encoding"]) == (2, "trellis")
    blank = copy.deepcopy(model)
    for layer in packed_modules(blank).values():
        layer.codes.zero_()
    blank.load_state_dict(model.state_dict())
    for twin in (reload(tmp_path), pickle.loads(pickle.dumps(model)), blank):
        assert packed_bytes(twin) == packed_bytes(model)
        assert torch.equal(logits(twin), logits(model))
        assert set(report(twin).layers) == set(report(model).layers)


@pytest.mark.parametrize("source", ["llama"], indirect=True)
def test_a_saved_model_takes_only_the_encoding_that_it_has(source, model, tmp_path):
    model.save_pretrained(tmp_path / "trellis")
    for options in ({}, {"encoding": "trellis"}):
        assert load(tmp_path / "trellis", options=options).config.quantization_config.encoding == "trellis"
    config = saved_config(load(source, options={"calibration": None}), tmp_path / "affine")
    assert config["format_version"] == 1 and "encoding" not in config  # as earlier releases need it
    with pytest.raises(ValueError, match="encoding='trellis' cannot apply"):
        load(tmp_path / "affine", options={"encoding": "trellis"})


@pytest.mark.filterwarnings("ignore:.*offloaded")
def test_offload_gives_the_same_logits(source, model, tmp_path):
    names = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    placement = {"device_map": dict.fromkeys(names, "cpu") | {"model.layers.0": "disk"}}
    offloaded = load(source, options=OPTIONS, offload_folder=tmp_path / "a", **placement)
    assert offloaded.model.layers[0].self_attn.q_proj.codes.is_meta
    offloaded.save_pretrained(tmp_path / "saved")
    for each in (offloaded, reload(tmp_path / "saved", offload_folder=tmp_path / "b", **placement)):
        assert torch.equal(logits(each), logits(model))


def test_it_dequantizes_to_a_float_model(model, tmp_path):
    floats = copy.deepcopy(model).dequantize()
    assert not packed_modules(floats)
    name = "model.layers.0.self_attn.q_proj"
    assert relative_error(floats.get_submodule(name).weight, decoded(model.get_submodule(name).packed)) < 1e-6
    floats.save_pretrained(tmp_path)
    assert relative_error(logits(reload(tmp_path)), logits(model)) < 0.05


@pytest.mark.parametrize("source", ["mixtral"], indirect=True)  # it has both kinds of layer
def test_it_compiles_to_one_graph(model):
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(logits(compiled, token_ids(2, 5)), logits(model, token_ids(2, 5))) < 1e-5


def test_a_rescaled_weight_stays_packed(model):
    layer = copy.deepcopy(model.model.layers[0].self_attn.q_proj)
    expected = layer.dequantize() / 4
    with torch.no_grad():
        layer.weight.div_(4)
    assert layer.dense is None and torch.equal(layer.dequantize(), expected)


def test_the_encoding_is_shown(model):
    summary = report(model)
    assert {layer.name.split(".")[-1] for layer in summary.layers if layer.encoding == "affine"} == {"v_proj"}
    for text in (str(summary), summary._repr_html_()):
        assert f"trellis in {len(summary.layers) - 1} layers and affine in 1 layer" in text
    assert re.search(r"q_proj +64 x 64 +trellis +4 +[\d.]+ kB", str(summary))
    assert re.search(r"v_proj +32 x 64 +affine +8 +\w+ +[\d.]+ kB", str(summary))
    assert "bits=4, encoding=trellis" in str(model) and "bits=8, group_size=" in str(model)


@pytest.mark.filterwarnings("error:.*not rounded exactly")
def test_a_remembered_plan_gives_the_same_bytes_whichever_encoding_came_first(checkpoint, tmp_path, monkeypatch):
    path, work = checkpoint(max_position_embeddings=8, **SMALL), count_work(monkeypatch)
    first = {each: packed_bytes(load(path, options={"encoding": each})) for each in ("trellis", "affine")}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("DYNQUANT_CACHE")
    for each in ("affine", "trellis", "affine", "trellis"):
        work.clear()
        assert packed_bytes(load(path, options={"encoding": each})) == first[each]
    assert not work.keys() & {"own_text", "price"}
