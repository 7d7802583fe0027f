"""`dynquant export` of models that must be fitted again."""

import json
import re
import shutil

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
    assert "`--model BASE`" in dynquant.error("export", tmp_path / "adapter", "-o", tmp_path / "out")


def test_a_base_that_has_moved_is_named_and_never_overwritten(dynquant, tuned, tmp_path):
    adapter, base = shutil.copytree(tuned[0], tmp_path / "adapter"), tuned[0].with_name("float")
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "/gone/base"}))
    assert "name it with --model" in dynquant.error("export", adapter, "-o", tmp_path / "out")
    assert "is being read" in dynquant.error("export", adapter, "-o", base, "--model", base, "--overwrite")
    dynquant("export", adapter, "-o", tmp_path / "out", "--model", base, "--calibration", "none")
    assert tuned[1](logits(load(tmp_path / "out"), IDS))


@needs_llama
def test_gguf(dynquant, tuned, tmp_path):
    (adapter, is_tuned), out = tuned, tmp_path / "model.gguf"
    said = dynquant.error("export", adapter, "-o", tmp_path, "--format", "gguf")
    named = re.search(r"is a folder; give -o a file, such as (.*)\.", said)[1]
    assert dynquant.json("export", adapter, "-o", named)["nbytes"] == out.stat().st_size
    assert is_tuned(logits_of(out, IDS))
    assert "--overwrite" in dynquant.error("export", adapter, "-o", out)
    load(adapter.with_name("float"), options={"calibration": None}).save_pretrained(tmp_path / "saved")
    dynquant("export", tmp_path / "saved", "-o", out, "--overwrite", "--max-size", size := out.stat().st_size - 9000)
    assert out.stat().st_size <= size and not is_tuned(logits_of(out, IDS))
    config = tmp_path / "saved/config.json"
    assert "not a GGUF" in dynquant.error("export", adapter, "-o", config, "--format", "gguf", "--overwrite")
