"""`dynquant export` of models that must be fitted again."""

import json

import pytest

from dynquant_hf.calibrate.running import kl_divergence
from dynquant_hf.interop.gguf.library import logits_of
from tests.interop.test_gguf import IDS, needs_llama, packed, small
from tests.interop.vocabularies import tiny_tokenizer
from tests.lora.adapters import adapt
from tests.models import load, logits, reload


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An adapter's folder, whose tokenizer has its own end token, and a test of whether logits are the adapter's."""
    folder = tmp_path_factory.mktemp("export")
    model = packed(folder, small(max_position_embeddings=48), {"bits": 8, "calibration": None})[1]
    bare, model, tokenizer = logits(model, IDS), adapt(model, size=0.05), tiny_tokenizer()
    model.save_pretrained(folder / "adapter")
    tokenizer.eos_token = "<|over|>"
    tokenizer.save_pretrained(folder / "adapter")
    wanted = logits(model, IDS)
    return folder / "adapter", lambda found: kl_divergence([wanted], [found]) < 0.05 * kl_divergence([wanted], [bare])


def test_an_adapter_as_compressed_tensors(dynquant, tuned, tmp_path):
    (adapter, is_tuned), out = tuned, tmp_path / "out"
    assert "only to format='gguf'" in dynquant.error("export", adapter, "-o", out, "--max-size", "1GB")
    found = dynquant.json("export", adapter, "-o", out, "--calibration", "none")
    assert (found["format"], found["exact"], found["base"]) == (
        "compressed-tensors",
        False,
        str(adapter.with_name("float")),
    )
    assert is_tuned(logits(load(out), IDS)) and (out / "tokenizer.json").is_file()
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [5, 2]


def test_an_adapter_on_a_float_base_is_refused(dynquant, tuned, tmp_path):
    adapt(reload(tuned[0].with_name("float"))).save_pretrained(tmp_path / "adapter")
    assert "dynquant merge" in dynquant.error("export", tmp_path / "adapter", "-o", tmp_path / "out")


@needs_llama
def test_gguf(dynquant, tuned, tmp_path):
    (adapter, is_tuned), out = tuned, tmp_path / "model.gguf"
    assert dynquant.json("export", adapter, "-o", out)["nbytes"] == out.stat().st_size
    assert is_tuned(logits_of(out, IDS))
    assert "--overwrite" in dynquant.error("export", adapter, "-o", out)
    load(adapter.with_name("float"), options={"calibration": None}).save_pretrained(tmp_path / "saved")
    dynquant("export", tmp_path / "saved", "-o", out, "--overwrite", "--max-size", size := out.stat().st_size - 9000)
    assert out.stat().st_size <= size and not is_tuned(logits_of(out, IDS))
    assert "is a folder" in dynquant.error("export", adapter, "-o", tmp_path, "--format", "gguf")
    config = tmp_path / "saved/config.json"
    assert "not a GGUF" in dynquant.error("export", adapter, "-o", config, "--format", "gguf", "--overwrite")
