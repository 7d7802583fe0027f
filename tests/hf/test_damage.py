"""A damaged checkpoint gives a correct model or a clear error, and nothing else."""

import copy
import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from dynquant_hf.format import ENCODINGS, TENSOR_NAMES, Layout, grid, trellis
from dynquant_hf.nn.surgery import install
from tests.models import load, logits, reload
from tests.weights import random_packed

IMPORTED = "model.layers.0.self_attn.q_proj"
TRELLIS = "model.layers.0.self_attn.o_proj"
JUNK = [None, -1, 0, 1, 2, 3, 8, 32, 64, 96, 127, 129, 2**31, 2**70, 4.0, "4", True, False, [], {}, *ENCODINGS]


def bfloat16(value):
    return grid.encode_bfloat16(torch.tensor([value]))[0]


class Saved:
    def __init__(self, model, folder):
        model.save_pretrained(folder)
        self.folder, self.logits = folder, logits(model)
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
        self.packed_keys = sorted(key for key in self.tensors if key.endswith(TENSOR_NAMES))

    def __repr__(self):
        return "Saved()"

    def load_with(self, tensors=None, change=lambda quantization: None):
        config = copy.deepcopy(self.config)
        change(config["quantization_config"])
        (self.folder / "config.json").write_text(json.dumps(config))
        (self.folder / "model.safetensors").unlink()
        kept = {key: value for key, value in (self.tensors | (tensors or {})).items() if value is not None}
        save_file(kept, self.folder / "model.safetensors", {"format": "pt"})
        return reload(self.folder)


@pytest.fixture(scope="module")
def saved(checkpoint, tmp_path_factory):
    model = load(checkpoint("mixtral", num_hidden_layers=1), options={"quantize_embeddings": True})
    install(model, IMPORTED, random_packed(Layout(128, 128, 3, 32, "wide", has_col_scale=True, has_perm=True)))
    install(model, TRELLIS, random_packed(trellis.layout_of(128, 128, 3)))
    install(model, "model.layers.0.mlp.experts.down_proj", random_packed(trellis.layout_of(128, 64, 5, experts=4)))
    return Saved(model, tmp_path_factory.mktemp("saved"))


def test_the_undamaged_checkpoint_loads(saved):
    assert torch.equal(logits(saved.load_with()), saved.logits)


@given(st.data())
def test_a_missing_or_misshapen_tensor_is_named(saved, data):
    key = data.draw(st.sampled_from(saved.packed_keys))
    damages = [lambda t: None, lambda t: t[:-1], lambda t: t[..., :-1], lambda t: t[None], lambda t: torch.cat([t, t])]
    damages += [lambda t: t.float(), lambda t: t.long(), lambda t: t.view(torch.int8), lambda t: t[:0]]
    damaged = data.draw(st.sampled_from(damages))(saved.tensors[key])
    with pytest.raises(ValueError, match=re.escape(key)):
        saved.load_with({key: None if damaged is None else damaged.contiguous()})


@settings(max_examples=100)
@given(st.data())
def test_a_changed_record_is_refused_or_harmless(saved, data):
    modules = saved.config["quantization_config"]["modules"]
    name = data.draw(st.sampled_from(sorted(modules)))
    field, value = data.draw(st.sampled_from(sorted(modules[name]))), data.draw(st.sampled_from(JUNK))
    try:
        model = saved.load_with(change=lambda quantization: quantization["modules"][name].update({field: value}))
    except ValueError as error:
        assert name in str(error)
    else:
        assert torch.equal(logits(model), saved.logits)


@given(st.data())
def test_a_changed_setting_is_refused_or_harmless(saved, data):
    key = data.draw(st.sampled_from(sorted(saved.config["quantization_config"].keys() - {"quant_method"})))
    value = data.draw(st.sampled_from(JUNK))
    try:
        model = saved.load_with(change=lambda quantization: quantization.update({key: value}))
    except (TypeError, ValueError) as error:
        assert key in str(error)
    else:
        assert torch.equal(logits(model), saved.logits)


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        (IMPORTED, "perm", torch.tensor(128, dtype=torch.int32)),
        (IMPORTED, "perm", torch.tensor(-1, dtype=torch.int32)),
        (IMPORTED, "row_scale", bfloat16(torch.nan)),
        (IMPORTED, "col_scale", bfloat16(1e9)),
        (IMPORTED, "col_scale", bfloat16(-0.5)),
        (IMPORTED, "groups", torch.tensor(0x7C, dtype=torch.uint8)),
        (TRELLIS, "row_scale", bfloat16(torch.inf)),
        *((TRELLIS, "col_scale", bfloat16(value)) for value in (0.0, -2.0, torch.nan)),
    ],
)
def test_a_value_out_of_range_is_named(saved, name, tensor, value):
    key = f"{name}.{tensor}"
    damaged = saved.tensors[key].clone()
    damaged[3] = value
    with pytest.raises(ValueError, match=key):
        saved.load_with({key: damaged})
    model = saved.load_with()
    with pytest.raises(ValueError, match=f"{name}: {tensor}"):
        model.load_state_dict(model.state_dict() | {key: damaged})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: q.update(format_version=3), "format_version=3.*upgrade"),
        (lambda q: q.update(format_version=1), "format_version=1.*need version 2"),
        (lambda q: q["modules"][TRELLIS].update(encoding="compact"), f"{TRELLIS}.groups"),
        (lambda q: q["modules"][TRELLIS].update(bits=8), f"{TRELLIS}.*trellis encoding, bits=8"),
        (lambda q: q["modules"][IMPORTED].update(q["modules"][TRELLIS]), f"{IMPORTED}.groups.*does not describe"),
        (lambda q: q.pop("modules"), "modules"),
        (lambda q: q["modules"].pop(IMPORTED), f"{IMPORTED}.*does not describe"),
        (lambda q: q["modules"].update({"model.norm": q["modules"][IMPORTED]}), "model.norm.*cannot hold"),
        (lambda q: q.update(rotation="hadamard"), "rotation"),
    ],
)
def test_a_config_for_other_weights_is_refused(saved, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        saved.load_with(change=change)


def test_a_missing_float_tensor_is_named(saved):
    with pytest.raises(ValueError, match=r"model\.norm\.weight"):
        saved.load_with({"model.norm.weight": None})


def test_a_truncated_file_is_named(saved):
    saved.load_with()
    path = saved.folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        reload(saved.folder)
