"""`dynquant merge`."""

import json
import re
import shlex
import shutil

import pytest
import torch
from huggingface_hub import metadata_load
from transformers import (
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    CLIPImageProcessor,
    LlavaProcessor,
)

from dynquant_hf import merge_lora
from dynquant_hf.lora.record import FILES
from tests.hf.test_architectures import config_for
from tests.lora.adapters import adapt, assert_near, lora
from tests.models import VOCABULARY, load, logits, reload, tiny_model, word_tokenizer

QUICK = ("--calibration", "none", "--device", "cpu")


@pytest.fixture(scope="module")
def base(source, tmp_path_factory):
    """Saved from Python, so it has no tokenizer and no card."""
    folder = tmp_path_factory.mktemp("merge") / "base"
    load(source, options={"calibration": None, "bits": 8}).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(base):
    adapt(reload(base)).save_pretrained(base.with_name("adapter"))
    return base.with_name("adapter")


def test_it_saves_what_python_would_with_a_tokenizer_and_a_card(dynquant, source, base, adapter, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{index * 7 % 250 + 3}" for index in range(200)))
    found = dynquant.json("merge", adapter, "-o", out := tmp_path / "out", "--calibration", text, "--device", "cpu")
    expected = merge_lora(adapt(reload(base)), calibration=str(text), tokenizer=AutoTokenizer.from_pretrained(source))
    torch.testing.assert_close(reload(out).state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert found["merge"]["base"] == str(source) and found["merge"]["kept"] > 0.9
    assert AutoTokenizer.from_pretrained(out)("w7 w9").input_ids == [7, 9]
    assert metadata_load(out / "README.md")["license"] == "mit"
    card = (out / "README.md").read_text()
    assert "The adapter adapter is merged" in card and "dynquant run -- " in card
    assert not [file for file in out.iterdir() if str(tmp_path.parent).encode() in file.read_bytes()]


@pytest.mark.parametrize("trained", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_added_tokens_and_a_new_end_token_are_kept(dynquant, source, base, tmp_path, trained):
    tokenizer, model = AutoTokenizer.from_pretrained(source), reload(base)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    model.resize_token_embeddings(VOCABULARY + 8)
    (model := adapt(model, lora(**trained))).save_pretrained(tmp_path / "adapter")
    assert "holds no tokenizer" in dynquant.error("merge", tmp_path / "adapter", "-o", tmp_path / "out", *QUICK)
    tokenizer.save_pretrained(tmp_path / "adapter")
    dynquant("export", tmp_path / "adapter", "-o", tmp_path / "served", *QUICK)
    assert_near(logits(load(tmp_path / "served")), logits(model), 0.05)
    dynquant("merge", tmp_path / "adapter", "-o", tmp_path / "out", *QUICK)
    assert_near(logits(merged := reload(tmp_path / "out")), logits(model), 0.05)
    assert merged.generation_config.eos_token_id == [VOCABULARY, 2]
    assert AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "<end>"


@pytest.mark.parametrize("recorded", [True, False])
def test_a_classifier_keeps_its_head(dynquant, base, tmp_path, recorded):
    labels = dict(enumerate("abcde"))
    model = adapt(reload(base, AutoModelForSequenceClassification, id2label=labels), lora(task_type="SEQ_CLS"))
    model.save_pretrained(tmp_path / "adapter")
    if not recorded:
        (tmp_path / "adapter/dynquant_base.json").unlink()
    dynquant("merge", tmp_path / "adapter", "-o", tmp_path / "out", *QUICK)
    assert_near(logits(merged := reload(tmp_path / "out", AutoModelForSequenceClassification)), logits(model), 0.05)
    assert (merged.config.id2label == labels) == recorded


def test_a_base_that_was_quantized_on_load_is_rebuilt(dynquant, source, tmp_path):
    model = adapt(load(source, options={"target_bits": 5}, dtype=torch.bfloat16))
    model.save_pretrained(tmp_path / "adapter")
    assert "Warning" not in dynquant("merge", tmp_path / "adapter", "-o", tmp_path / "out", *QUICK).stderr
    expected = merge_lora(model, calibration=None).state_dict()
    torch.testing.assert_close(reload(tmp_path / "out").state_dict(), expected, rtol=0, atol=0)


def test_a_named_adapter_on_a_base_that_has_moved(dynquant, base, adapter, tmp_path):
    named = shutil.copytree(adapter, tmp_path / "run/task")
    settings = json.loads((named / "adapter_config.json").read_text())
    (named / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": "/gone/base"}))
    arguments = ["merge", named.parent, "-o", tmp_path / "out", *QUICK]
    assert "hold adapters: task" in dynquant.error(*arguments)
    assert "name it with --model" in dynquant.error(*arguments, "--subfolder", "task")
    assert dynquant.json(*arguments, "--subfolder", "task", "--model", base, "--base", "none")["merge"]["base"] is None
    assert_near(logits(reload(tmp_path / "out")), logits(adapt(reload(base))), 0.05)


def test_an_adapter_from_a_float_base_is_told_how_to_get_a_packed_one(dynquant, source, base, tmp_path):
    adapt(reload(source)).save_pretrained(tmp_path / "adapter")
    arguments = ["merge", tmp_path / "adapter", "-o", tmp_path / "out", *QUICK]
    advice = re.search("`--model BASE`.* `dynquant (.*) BASE`", dynquant.error(*arguments))[1]
    dynquant(*shlex.split(advice), tmp_path / "made", "--bits", 8, *QUICK)
    for named in (base, tmp_path / "made"):
        dynquant(*arguments, "--model", named, "--overwrite")
        assert_near(logits(reload(tmp_path / "out")), logits(adapt(reload(source))), 0.05)


def test_an_adapter_that_names_the_wrong_base_takes_the_right_one(dynquant, checkpoint, base, adapter, tmp_path):
    load(checkpoint(num_hidden_layers=1), options={"calibration": None, "bits": 8}).save_pretrained(tmp_path / "other")
    own = shutil.copytree(adapter, tmp_path / "adapter", ignore=shutil.ignore_patterns(*FILES))
    settings = json.loads((own / "adapter_config.json").read_text())
    (own / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": str(tmp_path / "other")})
    )
    arguments = ["merge", own, "-o", tmp_path / "out", *QUICK]
    assert "name its base with --model" in dynquant.error(*arguments)
    dynquant(*arguments, "--model", base)
    assert_near(logits(reload(tmp_path / "out")), logits(adapt(reload(base))), 0.05)


@pytest.mark.parametrize("command", ["merge", "export"])
def test_advice_about_a_moved_original_names_options(dynquant, tmp_path, command):
    # No other folder has these weights, or it would be found in their place.
    tiny_model(seed=7, num_hidden_layers=1, max_position_embeddings=8).save_pretrained(old := tmp_path / "old")
    load(old, options={"calibration": None, "bits": 8}).save_pretrained(tmp_path / "base")
    adapt(reload(tmp_path / "base"), lora(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    old.rename(tmp_path / "new")
    arguments = [command, tmp_path / "adapter", "-o", tmp_path / "out", "--overwrite", *QUICK]
    named, without = re.search("checkpoint with (.*), or pass (.*) to ask", dynquant(*arguments).stderr).groups()
    for advice in ([named, tmp_path / "new"], without.split()):
        assert "no float checkpoint" not in dynquant(*arguments, *advice).stderr


def test_the_verdict_names_the_option_for_training_texts(dynquant, base, tmp_path, caplog):
    adapt(reload(base), lora(target_modules=["q_proj"]), size=0).save_pretrained(tmp_path / "adapter")
    (text := tmp_path / "text.txt").write_text("w3 w4 w5 " * 20)
    dynquant("merge", tmp_path / "adapter", "-o", tmp_path / "out", "--calibration", text, "--device", "cpu")
    assert "training texts as --calibration." in caplog.text


def test_advice_about_the_base_names_the_model_option(dynquant, source, base, tmp_path):
    model = load(source, options={"calibration": None, "bits": 4})
    model.save_pretrained(tmp_path / "copy")
    adapt(model, lora(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    arguments = ["merge", tmp_path / "adapter", "-o", tmp_path / "out", "--overwrite", *QUICK]
    assert "own base, leave out --model" in dynquant(*arguments, "--model", base).stderr
    assert "Warning" not in dynquant(*arguments).stderr
    (tmp_path / "adapter" / FILES[1]).unlink()
    assert "saved copy of that base with --model" in dynquant.error(*arguments)
    assert "Warning" not in dynquant(*arguments, "--model", tmp_path / "copy").stderr


def test_nothing_that_is_read_is_overwritten_and_a_failure_leaves_nothing(dynquant, source, base, adapter, tmp_path):
    for read in (adapter, base, source):
        assert "is being read" in dynquant.error("merge", adapter, "-o", read, "--overwrite", *QUICK)
        assert "is being read" in dynquant.error("export", adapter, "-o", read, "--overwrite")
    assert "is being read" in dynquant.error("export", base, "-o", source, "--overwrite")
    out = tmp_path / "out"
    assert "absent.txt" in dynquant.error("merge", adapter, "-o", out, "--calibration", tmp_path / "absent.txt")
    wrong = shutil.copytree(adapter, tmp_path / "wrong")
    adapt(reload(base), lora(target_modules=["q_proj"])).save_pretrained(wrong)
    shutil.copy(adapter / "adapter_config.json", wrong)
    assert "does not fit" in dynquant.error("merge", wrong, "-o", out, *QUICK)
    (wrong / "adapter_config.json").write_text("{")
    assert "adapter_config.json cannot be used" in dynquant.error("merge", wrong, "-o", out, *QUICK)
    assert list(tmp_path.iterdir()) == [wrong]


def test_a_vision_model_that_was_tuned_on_text_keeps_its_class_and_its_processor(dynquant, tmp_path):
    pytest.importorskip("PIL")
    AutoModelForImageTextToText.from_config(config_for("llava")).save_pretrained(tmp_path / "float")
    LlavaProcessor(CLIPImageProcessor(), tokenizer := word_tokenizer()).save_pretrained(tmp_path / "float")
    model = load(tmp_path / "float", AutoModelForImageTextToText, {"calibration": None, "bits": 8})
    (model := adapt(model, lora(target_modules=["q_proj"]))).save_pretrained(tmp_path / "adapter")
    tokenizer.add_special_tokens({"pad_token": "w7"})
    tokenizer.save_pretrained(tmp_path / "adapter")
    dynquant("merge", tmp_path / "adapter", "-o", tmp_path / "out", *QUICK)
    ids = torch.arange(3, 12)[None]
    assert_near(logits(reload(tmp_path / "out", AutoModelForImageTextToText), ids), logits(model, ids), 0.05)
    processor = AutoProcessor.from_pretrained(tmp_path / "out")
    assert isinstance(processor, LlavaProcessor) and processor.tokenizer.pad_token == "w7"
