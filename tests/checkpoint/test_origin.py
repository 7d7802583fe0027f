"""The options of the first load reach every later read, and a file that cannot be read is named."""

import copy
import json
import pickle
import shutil
import warnings
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import transformers.utils.hub
from safetensors.torch import load_file, save_file

from dynquant_hf import evaluate, export, merge_lora
from dynquant_hf.checkpoint import reader
from dynquant_hf.checkpoint.folders import load_tokenizer
from dynquant_hf.checkpoint.origin import origin_of
from tests.lora.adapters import adapt
from tests.models import load, reload, tiny_model, word_tokenizer

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
PLAIN = {"calibration": None, "bits": 8}
TEXTS = [" ".join(f"w{3 + index * step % 200}" for index in range(32)) for step in range(1, 6)]
NAME, TOKEN, OLD, NEW = "example/tiny", "hf_madeUpForThisTest", "a" * 40, "b" * 40


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """A cache in which only the tag v1 has a tokenizer, and whose weights are in a subfolder."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "cache" / "models--example--tiny"
    (repo / "refs").mkdir(parents=True)
    for seed, (ref, commit) in enumerate({"v1": OLD, "main": NEW}.items()):
        (repo / "refs" / ref).write_text(commit)
        shutil.copytree(checkpoint(seed=seed, **SMALL), repo / "snapshots" / commit / "sub")
    word_tokenizer().save_pretrained(repo / "snapshots" / OLD / "sub")
    return {"cache_dir": tmp_path / "cache", "token": TOKEN, "revision": "v1", "subfolder": "sub"}


def test_hub_options_reach_the_tokenizer_the_original_and_the_reference(hub, tmp_path, monkeypatch):
    tokens, download = set(), transformers.utils.hub.hf_hub_download
    model = load(NAME, options={"calibration": TEXTS, "bits": 8}, **hub)
    (hub["cache_dir"] / "models--example--tiny/refs/v1").write_text(NEW)  # the tag moves on

    def watched(*args, **kwargs):
        tokens.add(kwargs["token"])
        return download(*args, **kwargs)

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", watched)
    assert merge_lora(adapt(copy.deepcopy(model)), calibration=TEXTS).merge_report.base == NAME
    model.save_pretrained(tmp_path / "out")
    again = reload(tmp_path / "out", cache_dir=hub["cache_dir"], token=TOKEN)
    for each in (model, again):
        assert evaluate(each, NAME, TEXTS).kl < 1e-3
    assert merge_lora(adapt(again), calibration=None).merge_report.base == NAME
    assert tokens == {TOKEN}


def test_credentials_are_never_stored(hub, tmp_path):
    model = load(NAME, options=PLAIN | {"portable": True}, **hub)
    model.save_pretrained(tmp_path / "out/saved")
    export(model, tmp_path / "out/exported")
    adapt(copy.deepcopy(model)).save_pretrained(tmp_path / "out/adapter", save_embedding_layers=False)
    for file in (tmp_path / "out").glob("*/*"):
        assert TOKEN.encode() not in file.read_bytes() and str(tmp_path).encode() not in file.read_bytes()
    assert TOKEN.encode() not in pickle.dumps(model)
    assert TOKEN not in repr(vars(model))


@pytest.mark.parametrize("place", ["", "sub"])
def test_the_tokenizer_is_found_from_another_working_directory(checkpoint, tmp_path, monkeypatch, place):
    shutil.copytree(checkpoint(**SMALL), tmp_path / "repo/sub")
    word_tokenizer().save_pretrained(tmp_path / "repo" / place)
    monkeypatch.chdir(tmp_path)
    model = load("repo", options=PLAIN, subfolder="sub")
    monkeypatch.chdir(tmp_path / "repo")
    assert load_tokenizer(origin_of(model))("w7 w9").input_ids == [7, 9]
    assert merge_lora(adapt(model), base=tmp_path / "repo", calibration=None).merge_report.base


@pytest.mark.parametrize("cause", ["disable_mmap", "mount"])
def test_no_file_is_mapped_where_transformers_would_not_map_it(checkpoint, tmp_path, monkeypatch, cause):
    backends, safe_open = set(), reader.safe_open
    monkeypatch.setattr(reader, "safe_open", lambda *a, **k: backends.add(k["backend"]) or safe_open(*a, **k))
    monkeypatch.setattr(reader, "_is_on_hf_mount", lambda file: cause == "mount")
    options = {"disable_mmap": True} if cause == "disable_mmap" else {}
    load(checkpoint(**SMALL), **options).save_pretrained(tmp_path)
    assert merge_lora(adapt(reload(tmp_path, **options)), calibration=None).merge_report.base
    assert backends == {"pread"}


@pytest.mark.parametrize("content", [0, 100, 30_000, -10, b"version https://git-lfs", pickle.dumps(print, 2)], ids=repr)
def test_a_damaged_bin_is_named(checkpoint, tmp_path, content):
    shutil.copy(checkpoint(**SMALL) / "config.json", tmp_path)
    torch.save(load_file(checkpoint(**SMALL) / "model.safetensors"), file := tmp_path / "pytorch_model.bin")
    model = adapt(load(tmp_path, options=PLAIN))
    damaged = content if isinstance(content, bytes) else file.read_bytes()[:content]
    file.unlink()
    file.write_bytes(damaged)
    for read in (lambda: load(tmp_path, options=PLAIN), lambda: merge_lora(model, calibration=None)):
        with pytest.raises(ValueError, match=r"pytorch_model\.bin is damaged"):
            read()


@pytest.mark.parametrize("content", [b"", b'{"weight_map": {', b"{}", b"\xff\xfe"])
@pytest.mark.parametrize("file", ["model.safetensors.index.json", "tokenizer.json"])
def test_a_damaged_json_file_is_named(tmp_path, file, content):
    tiny_model(**SMALL).save_pretrained(tmp_path, max_shard_size="100KB")
    word_tokenizer().save_pretrained(tmp_path)
    (tmp_path / file).write_bytes(content)
    with pytest.raises(ValueError, match=file):
        load(tmp_path, options={"calibration": TEXTS})


@pytest.mark.parametrize("key", ["mtp.fc.weight", "model.layers.1.eh_proj.weight", None])
def test_a_draft_head_that_is_not_saved_is_reported(checkpoint, tmp_path, key):
    folder = Path(shutil.copytree(checkpoint(**SMALL), tmp_path / "float"))
    tensors = load_file(checkpoint(**SMALL) / "model.safetensors") | ({key: torch.ones(64, 128)} if key else {})
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    model = load(folder, options=PLAIN | {"portable": True})
    for write in (lambda: model.save_pretrained(tmp_path / "saved"), lambda: export(model, tmp_path / "exported")):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            write()
        assert [key in str(each.message) for each in said if "MTP" in str(each.message)] == [True] * bool(key)
