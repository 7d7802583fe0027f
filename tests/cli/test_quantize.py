import json
import os
import re
import shutil
import signal

import pytest
import torch
import typer
from huggingface_hub import metadata_load
from markdown_it import MarkdownIt
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from dynquant_hf.hf.config import OPTIONS
from dynquant_hf.quantize import suggest_trellis
from dynquant_hf_cli.app import app
from tests.models import load, logits, reload

QUICK = ("--bits", 4, "--calibration", "none", "--device", "cpu")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_saves_what_python_would_with_a_tokenizer_and_a_card(source, packed, tmp_path):
    assert torch.equal(logits(reload(packed)), logits(load(source, options={"target_bits": 5, "portable": True})))
    assert AutoTokenizer.from_pretrained(packed)("w7 w9").input_ids == [7, 9]
    assert metadata_load(packed / "README.md")["license"] == "mit"
    assert str(source) not in (packed / "README.md").read_text()
    (tmp_path / "plain").mkdir()
    assert packed.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_every_option_of_the_config_is_an_option_of_the_command():
    assert set(OPTIONS) <= {option.name for option in typer.main.get_command(app).commands["quantize"].params}


def test_options_reach_the_layers(dynquant, source, tmp_path):
    options = ("--group-size", -1, "--override", "v_proj=8", "--skip", "up_proj", "--quantize-embeddings")
    result = dynquant.json("quantize", source, "-o", tmp_path / "a" / "b", *QUICK, *options)
    schemes = {layer["name"].split(".")[-1]: (layer["bits"], layer["group_size"]) for layer in result["layers"]}
    assert (schemes["v_proj"], schemes["q_proj"]) == ((8, -1), (4, -1))
    assert "embed_tokens" in schemes
    assert "up_proj" not in schemes


def test_a_log_file_gets_the_steps_and_no_bar(dynquant, source, tmp_path, shown):
    log = dynquant("quantize", source, "-o", tmp_path / "a", *QUICK).stderr
    assert re.search(r"^dynquant-hf: step 1 of \d", log, re.MULTILINE)
    assert "\r" not in log and "%|" not in log


def test_the_trellis_is_suggested_by_its_flag_and_named_in_the_card(dynquant, source, tmp_path, shown):
    suggest_trellis.cache_clear()
    assert "--encoding trellis has" in dynquant("quantize", source, "-o", tmp_path / "a", *QUICK, "--bits", 3).stderr
    command = ("quantize", source, "-o", tmp_path / "b", *QUICK, "--encoding", "trellis")
    assert "--group-size 64 needs the affine encoding, because --encoding trellis has" in dynquant.error(
        *command, "--group-size", 64
    )
    assert "--bits 8 needs the affine encoding" in dynquant.error(*command, "--bits", 8)
    assert "14 packed layers (13 trellis)" in dynquant(*command, "--override", "0.mlp.up_proj=8").stdout
    assert "trellis in 13 layers and affine in 1 layer." in (tmp_path / "b/README.md").read_text()
    assert {layer["encoding"] for layer in dynquant.json("inspect", tmp_path / "b")["layers"]} == {"affine", "trellis"}


def test_a_classifier_keeps_its_head(dynquant, source, tmp_path):
    original = AutoModelForSequenceClassification.from_pretrained(source, num_labels=3)
    original.save_pretrained(tmp_path / "float")
    assert "no tokenizer" in dynquant("quantize", tmp_path / "float", "-o", tmp_path / "out", *QUICK).stderr
    assert torch.equal(reload(tmp_path / "out", AutoModelForSequenceClassification).score.weight, original.score.weight)


def test_a_model_is_replaced_only_when_told(dynquant, source, packed, tmp_path):
    out = shutil.copytree(packed, tmp_path / "out")
    (out / "stale.safetensors").touch()
    assert "--overwrite" in dynquant.error("quantize", source, "-o", out, *QUICK)
    dynquant("quantize", source, "-o", out, *QUICK, "--overwrite")
    assert not (out / "stale.safetensors").exists()
    assert reload(out).config.quantization_config.bits == 4
    assert os.listdir(tmp_path) == ["out"]


def test_overwrite_spares_the_source_and_folders_of_other_things(dynquant, source, tmp_path):
    own = shutil.copytree(source, tmp_path / "tiny")
    before = contents(tmp_path)
    for model, out in [(own, own), (source, tmp_path), (source, own / "config.json")]:
        assert "give -o" in dynquant.error("quantize", model, "-o", out, *QUICK, "--overwrite")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("ending", "code"), [("full", 1), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_failed_save_leaves_the_previous_state(dynquant, source, packed, tmp_path, monkeypatch, ending, code):
    def save(model, folder):
        (folder / "model.safetensors").write_text("half")
        if ending == "full":
            raise OSError("No space left on device")
        if ending == signal.SIGINT:
            raise KeyboardInterrupt
        signal.raise_signal(ending)

    shutil.copytree(packed, tmp_path / "old")
    before = contents(tmp_path)
    monkeypatch.setattr(PreTrainedModel, "save_pretrained", save)
    for name in ("old", "new"):
        dynquant("quantize", source, "-o", tmp_path / name, *QUICK, "--overwrite", code=code)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--bits", 7], "bits=7"),
        (["--bits", 4, "--target-bits", 4], "Give one of"),
        (["--max-size", "big"], "not a size"),
        (["--override", "v_proj"], "PATTERN=BITS"),
        (["--device", "tpu"], "torch sees cpu"),
        (["--backend", "fast"], "not installed"),
        (["--calibration", "absent.txt"], "absent.txt"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(dynquant, source, tmp_path, options, message):
    assert message in dynquant.error("quantize", source, "-o", tmp_path / "out", *options)
    assert not os.listdir(tmp_path)


def test_a_budget_that_is_too_small_is_answered_with_an_option(dynquant, source, tmp_path):
    arguments = ("quantize", source, "-o", tmp_path / "out", *QUICK[2:])
    said = dynquant.error(*arguments, "--max-size", "1kB")
    assert " --quantize-embeddings may" in said
    dynquant(*arguments, *re.search(r"smallest possible is (\S+) (\d+)", said).groups())


def test_a_folder_inside_the_working_directory_is_taken(dynquant, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "a folder inside it" in dynquant.error("quantize", source, "-o", ".", *QUICK)
    dynquant("quantize", source, "-o", "inside", *QUICK)


def test_a_models_own_code_runs_only_when_trusted(dynquant, source, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # which restores the path that transformers adds to
    own = shutil.copytree(source, tmp_path / "own")
    (own / "own.py").write_text("from transformers import LlamaModel\nclass Own(LlamaModel): pass\n")
    config = json.loads((own / "config.json").read_text())
    (own / "config.json").write_text(
        json.dumps(config | {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}})
    )
    monkeypatch.setattr("transformers.AutoModel.register", lambda *args, **kwargs: None)  # other tests want Llama's own
    arguments = ("quantize", own, "-o", tmp_path / "out", *QUICK)
    dynquant(*arguments, re.search(r"pass (--\S+) if you trust", dynquant.error(*arguments))[1])
    assert (tmp_path / "out/own.py").is_file()


def test_a_wrong_model_is_explained(dynquant, packed, tmp_path):
    assert "no config.json" in dynquant.error("quantize", tmp_path / "absent", "-o", tmp_path / "out")
    assert "already quantized" in dynquant.error("quantize", packed, "-o", tmp_path / "out")


def test_overwrite_leaves_a_project_with_a_config_of_its_own(dynquant, source, tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 1}')
    assert "no model" in dynquant.error("quantize", source, "-o", tmp_path, "--overwrite")
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize("name", ["<img src=x> [a](b)", "`a`\n# *b* _c_ &amp; $d$ :e: www.f.org", "Llama-3.2_1B é"])
def test_the_name_in_the_card_stays_text(dynquant, source, tmp_path, name):
    dynquant("quantize", shutil.copytree(source, tmp_path / name), "-o", tmp_path / "out", *QUICK)
    tokens = MarkdownIt().parse((tmp_path / "out/README.md").read_text(encoding="utf-8").split("\n---\n")[1])
    heading, paragraph = [token.children for token in tokens if token.type == "inline"][:2]
    shown = name.replace("\n", " ")
    assert [(each.type, each.content) for each in heading] == [("text", f"{shown}, quantized")]
    assert [each.type for each in paragraph] == ["text"] and shown in paragraph[0].content
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in (tmp_path / "out").iterdir())
