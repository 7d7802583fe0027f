from dataclasses import replace

import pytest
import torch

from dynquant_hf import report
from tests.models import load, logits, reload, token_ids
from tests.weights import relative_error

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EMBEDDINGS = {"quantize_embeddings": True}


def offloading(main, spare):
    names = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    return dict.fromkeys(names, main) | {"model.layers.1": spare}


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {"mlp_bias": True, "tie_word_embeddings": True}), ("mixtral", {})]
)
def test_disk_offload_gives_the_same_logits(checkpoint, tmp_path, family, changes):
    source, placement = checkpoint(family, **changes), {"device_map": offloading("cpu", "disk")}
    resident = load(source, options=EMBEDDINGS)
    offloaded = load(source, options=EMBEDDINGS, offload_folder=tmp_path / "a", **placement)
    assert offloaded.model.layers[1].self_attn.q_proj.codes.is_meta
    assert torch.equal(logits(offloaded), logits(resident))
    assert report(offloaded).generation.startswith("plain forward, because it is offloaded")
    assert replace(report(offloaded), generation="fused step") == report(resident)
    with pytest.raises(RuntimeError, match="without CPU or disk offload"):
        offloaded.model.layers[1].self_attn.q_proj.dequantize()
    assert resident.model.layers[1].self_attn.q_proj.dequantize().any()
    with pytest.warns(UserWarning, match="offloaded"):
        offloaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(reload(tmp_path / "saved", offload_folder=tmp_path / "b", **placement)), logits(resident))


def test_a_tied_table_on_disk(checkpoint, tmp_path):
    source, placement = checkpoint(tie_word_embeddings=True), {"device_map": offloading("disk", "cpu")}
    resident = load(source, options=EMBEDDINGS)
    resident.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(reload(tmp_path / "saved", offload_folder=tmp_path / "a", **placement)), logits(resident))
    assert torch.equal(
        logits(load(source, options=EMBEDDINGS, offload_folder=tmp_path / "b", **placement)), logits(resident)
    )


def test_an_automatic_map_budgets_packed_sizes(checkpoint, tmp_path):
    source = checkpoint(num_hidden_layers=6)
    room = int(report(load(source, options={"calibration": None})).nbytes * 1.3)
    assert room < (source / "model.safetensors").stat().st_size / 3
    model = load(
        source, options={"calibration": None}, device_map="auto", max_memory={"cpu": room}, offload_folder=tmp_path
    )
    assert not any(parameter.is_meta for parameter in model.parameters())


@gpu
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_one_line_runs_on_the_gpu_and_moves_freely(checkpoint, tmp_path, family):
    model = load(checkpoint(family), options=EMBEDDINGS, device_map=None, dtype=torch.bfloat16)
    again = load(checkpoint(family), options=EMBEDDINGS, device_map="auto", dtype=torch.bfloat16)
    assert {layer.backend for layer in report(model).layers} == {"cuda"}
    first = logits(model)
    assert torch.equal(logits(again), first)
    model.generate(token_ids(length=4).cuda(), max_new_tokens=3)
    model.save_pretrained(tmp_path / "gpu")
    for _ in range(2):
        assert relative_error(logits(model.cpu()), first) < 0.1
        assert {layer.backend for layer in report(model).layers} == {"cpu"}
        assert torch.equal(logits(model.cuda()), first)
    model.cpu().save_pretrained(tmp_path / "cpu")
    assert (tmp_path / "cpu/model.safetensors").read_bytes() == (tmp_path / "gpu/model.safetensors").read_bytes()
    assert torch.equal(logits(reload(tmp_path / "cpu", device_map=None)), first)


@gpu
@pytest.mark.parametrize("spare", ["cpu", "disk"])
def test_offload_from_the_gpu(checkpoint, tmp_path, spare):
    resident = load(checkpoint("mixtral"), device_map=0)
    resident.save_pretrained(tmp_path / "saved")
    placement = {"device_map": offloading(0, spare), "offload_folder": tmp_path / "offload"}
    assert torch.equal(logits(reload(tmp_path / "saved", **placement)), logits(resident))
    # Offloaded layers are fitted on the CPU, whose sums round differently.
    assert relative_error(logits(load(checkpoint("mixtral"), **placement)), logits(resident)) < 0.1
