import re
import warnings
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from transformers import BertConfig, BertForMaskedLM, BertForTokenClassification, pipeline

from dynquant_hf import DynQuantConfig, QuantLinear, evaluate, report
from tests.models import amplify_mlp, load, logits, reload, tiny_model, token_ids, word_tokenizer


@pytest.fixture(scope="module")
def model(checkpoint):
    return load(checkpoint())


def test_the_report_counts_real_bytes_and_survives_saving(model, tmp_path):
    summary = report(model)
    assert summary.nbytes == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert len(summary.layers) == 14
    assert all(0 < layer.error < 0.5 for layer in summary.layers)
    assert "model.layers.1.mlp.down_proj" in str(summary)
    assert "quantize_embeddings=True" in str(summary)
    model.save_pretrained(tmp_path)
    assert str(report(reload(tmp_path))) == str(summary)


def test_the_summary_comes_first_and_says_what_is_suspicious(checkpoint):
    model = load(checkpoint(), options={"bits": 4, "calibration": None})
    original = tiny_model()
    assert report(model).float_nbytes == sum(each.nbytes for each in (*original.parameters(), *original.buffers()))

    def summary():
        return dict(re.split(r"  +", line, maxsplit=1) for line in str(report(model)).split("\n\n")[0].splitlines())

    assert list(summary()) == ["Size", "Bits", "Backend", "Generation", "Training", "Warnings", "Still float"]
    assert summary()["Bits"].endswith("14 layers: 14 at 4 bits")
    assert "quantize_embeddings=True" in summary()["Still float"]
    model.model.layers[0].mlp.up_proj.backend_choice = "reference"
    assert "reference backend" in summary()["Warning"] and "Warnings" not in summary()
    model = load(checkpoint(), options={"bits": 8, "calibration": None, "quantize_embeddings": True})
    assert summary()["Warnings"] == "none"
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.model.layers[1].mlp.up_proj.weight.mul_(3)
    assert "model.layers.1.mlp.up_proj" in summary()["Still float"]


def test_jupyter_shows_the_summary_and_the_map_and_folds_the_tables(model):
    facts, widths, *tables = ElementTree.fromstring(f"<html>{report(model)._repr_html_()}</html>")
    assert facts[0][0].text == "Size"
    shown = {cell.get("title"): int(cell.text) for cell in widths.iter("td") if cell.get("title")}
    assert shown == {layer.name: layer.bits for layer in report(model).layers}
    assert [(each.tag, each.get("open"), each[0].text) for each in tables] == [
        ("details", None, "Packed layers (14)"),
        ("details", None, "Float layers (2)"),
    ]


def test_the_advice_for_a_pipeline_that_stayed_float_works(checkpoint):
    given, argument = ("text-generation", str(checkpoint())), {"quantization_config": DynQuantConfig(calibration=None)}
    with pytest.raises(ValueError, match="in model_kwargs"):
        report(pipeline(*given, tokenizer=word_tokenizer(), device="cpu", **argument).model)
    assert report(pipeline(*given, tokenizer=word_tokenizer(), device="cpu", model_kwargs=argument).model).layers


def test_the_map_explains_a_red_frame(checkpoint, model):
    with pytest.warns(UserWarning, match="far from the original"):
        coarse = load(checkpoint(), options={"bits": 2, "calibration": None})
    assert "A red frame" in report(coarse)._repr_html_() and "A red frame" not in report(model)._repr_html_()
    assert "Load it with more bits" in str(report(coarse))
    assert "more bits" not in str(report(load(checkpoint(), options={"bits": 4, "calibration": None})))


def test_names_are_escaped():
    summary = report(nn.ModuleDict({"<script>\x1b": QuantLinear.from_linear(nn.Linear(32, 8))}))
    assert "<script>" not in summary._repr_html_()
    assert "&lt;script&gt;" in summary._repr_html_()
    assert "\x1b" not in str(summary)
    with pytest.raises(ValueError, match="no packed layer"):
        report(nn.Linear(2, 2))


def test_the_map_has_each_layers_width(model):
    pytest.importorskip("matplotlib").use("agg")
    axes = report(model).plot().axes[0]
    rows = [label.get_text() for label in axes.get_yticklabels()]
    cells = {(int(x), rows[int(y)]): int(text.get_text()) for text in axes.texts for x, y in [text.get_position()]}
    assert cells == {
        (index, row): model.model.layers[index].get_submodule(row).bits for index in (0, 1) for row in rows
    }


def test_evaluate_gives_the_textbook_figures(model):
    reference, ids = tiny_model().train(), token_ids(1, 30)
    result = evaluate(model, reference, ids)
    assert reference.training
    ours, theirs = logits(model, ids)[0].log_softmax(-1), logits(reference, ids)[0].log_softmax(-1)
    assert result.kl == pytest.approx(
        float(nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)), 1e-3
    )
    assert result.perplexity == pytest.approx(float(nn.functional.nll_loss(ours[:-1], ids[0, 1:]).exp()), 1e-4)
    assert result.top1_agreement == pytest.approx(float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()))
    text = " ".join(f"w{token}" for token in ids[0].tolist())
    assert evaluate(model, reference, text, tokenizer=word_tokenizer()) == result
    assert evaluate(reference, reference, ids).kl == 0


def test_a_mistyped_file_is_not_taken_for_text(model):
    with pytest.raises(ValueError, match=r"'wiki\.txt' is not a file"):
        evaluate(model, model, "wiki.txt")
    with pytest.raises(ValueError, match="must match"):
        evaluate(model, tiny_model(vocab_size=300), torch.arange(9))


def test_logits_that_overflow_name_a_dtype_in_which_they_do_not():
    model = tiny_model(num_hidden_layers=1)
    amplify_mlp(model, 1e4)
    with pytest.raises(ValueError, match=r"float16 hold NaN\. Load it with dtype=torch\.bfloat16"):
        evaluate(model.half(), model, token_ids())
    assert evaluate(model.bfloat16(), model, token_ids()).kl == 0


def test_a_model_that_is_not_causal_is_not_passed_off_as_one():
    config = BertConfig(
        vocab_size=256, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    with pytest.raises(ValueError, match="BertForTokenClassification is not one"):
        evaluate(BertForTokenClassification(config), "never loaded", token_ids())
    with pytest.warns(UserWarning, match="perplexity means nothing"):
        evaluate(*[BertForMaskedLM(config)] * 2, token_ids())
