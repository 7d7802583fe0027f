"""Widths that are chosen blind, and the warning about a model that is far off."""

import ast
import re
import warnings

import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, BertConfig, BertModel, LlamaForCausalLM

from dynquant_hf import report
from dynquant_hf.kernels.cpu import CpuBackend
from dynquant_hf.refine.regression import Samples
from dynquant_hf.refine.trial import Trial
from tests.models import load, reload, tiny_model, token_ids

ALONE = {"calibration": None}


def load_and_listen(path, options, **kwargs):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = load(path, options=options, **kwargs)
    return model, [str(each.message) for each in said if "dynquant_hf" in each.filename]


def cures(message, model):
    """The options that each alternative in a warning asks for."""
    for cure in re.search(r"To cure it, (.*?)\.( |$)", message)[1].split(", or "):
        steps = [re.fullmatch(r"(?:raise|pass) (\w+)(?: to |=)(.*)", step) for step in cure.split(" and ")]
        if cure == "keep those layers float with modules_to_not_convert":
            yield {"modules_to_not_convert": [layer.name for layer in report(model).layers if layer.flagged]}
        else:
            yield {step[1]: ast.literal_eval(step[2]) for step in steps}


def widths(model):
    return {layer.name: layer.bits for layer in report(model).layers}


@pytest.mark.parametrize(("bits", "even"), [(4.5, 4), (5.6, 5), (7.5, 6)])
def test_weight_error_alone_takes_no_layer_below_the_even_width(tmp_path, bits, even):
    model = tiny_model()
    for block in model.model.layers:  # these are exact at any width, and the others are hard to round
        block.mlp.up_proj.weight.data.sign_()
        block.self_attn.o_proj.weight.data.pow_(3)
    model.save_pretrained(tmp_path)
    packed, said = load_and_listen(tmp_path, ALONE | {"target_bits": bits})
    assert min(widths(packed).values()) == even < max(widths(packed).values()) and not said


@pytest.mark.parametrize(("tied", "head"), [(True, "model.embed_tokens"), (False, "lm_head")])
def test_a_head_that_is_not_measured_gets_8_bits_or_a_warning_with_a_cure_that_works(checkpoint, tied, head):
    path, options = checkpoint(tie_word_embeddings=tied), ALONE | {"quantize_embeddings": True}
    model, (message,) = load_and_listen(path, options | {"target_bits": 4.45})
    assert head in message and "quantize_embeddings=False" in message and min(widths(model).values()) == 4
    assert [layer.name for layer in report(model).layers if layer.flagged] == [head]
    cure = float(re.search(r"target_bits to (\d\.\d+)", message)[1])
    model, said = load_and_listen(path, options | {"target_bits": cure})
    assert widths(model)[head] == 8 and min(widths(model).values()) == 4 and not said


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"bits": 2}, 1),
        ({"target_bits": 2.5}, 1),
        ({"max_size": 310_000}, 1),
        ({"bits": 6, "overrides": {"mlp": 6, "down_proj": 2}}, 1),
        ({"target_bits": 4.0, "overrides": {"down_proj": 2}}, 1),
        ({"target_bits": 15.5, "overrides": {"down_proj": 2}}, 1),
        ({"bits": 2, "quantize_embeddings": True}, 1),
        ({"bits": 4, "quantize_embeddings": True, "overrides": {"v_proj": 8}}, 3),
        ({"max_size": 110_000, "quantize_embeddings": True}, 1),
        ({"target_bits": 5, "quantize_embeddings": True, "overrides": {"lm_head": 4}}, 1),
    ],
    ids=str,
)
def test_each_cure_ends_the_warning(checkpoint, options, count):
    path = checkpoint(num_hidden_layers=1)
    model, (message,) = load_and_listen(path, ALONE | options)
    assert [load_and_listen(path, ALONE | options | cure)[1] for cure in cures(message, model)] == [[]] * count


def test_a_decoder_is_told_to_add_only_the_bits_that_it_lacks(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.lm_head.weight.data *= 5
    model.save_pretrained(tmp_path)
    for bits in (2.4, 2.6):
        model, (message,) = load_and_listen(tmp_path, {"target_bits": bits})
        (cure,) = cures(message, model)
        assert bits + 0.5 <= cure["target_bits"] < 4 and not load_and_listen(tmp_path, cure)[1]


def test_made_up_inputs_have_a_lower_limit_than_the_users_own(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    BertModel(BertConfig(vocab_size=256, max_position_embeddings=32, **sizes)).save_pretrained(tmp_path)
    monkeypatch.setattr(Trial, "distance", lambda *_: 0.4)
    (message,) = load_and_listen(tmp_path, {}, auto=AutoModel)[1]
    assert "an error of 40%" in message
    assert not load_and_listen(tmp_path, {"calibration": token_ids(16).tolist()}, auto=AutoModel)[1]


@pytest.mark.real_model
def test_a_t5_that_repeats_itself_gets_a_warning():
    name, auto = "google/flan-t5-small", AutoModelForSeq2SeqLM
    model, (message,) = load_and_listen(name, {"target_bits": 2.3}, auto=auto)
    assert not load_and_listen(name, next(cures(message, model)), auto=auto)[1]


def test_the_cure_for_the_widest_trellis_leaves_that_encoding(checkpoint, monkeypatch):
    monkeypatch.setattr("dynquant_hf.plan.review._COARSE", 0.012)
    path, options = checkpoint(num_hidden_layers=1), ALONE | {"encoding": "trellis", "bits": 6}
    model, (message,) = load_and_listen(path, options)
    cure = next(cures(message, model))
    assert cure == {"bits": 8, "encoding": "affine"} and not load_and_listen(path, options | cure)[1]


@pytest.mark.parametrize("options", [{}, ALONE, {"effort": "best"}])
def test_one_ruined_layer_is_named_and_stays_flagged(tmp_path, options):
    model, name = tiny_model(num_hidden_layers=1), "model.layers.0.mlp.down_proj"
    model.get_submodule(name).weight.data *= 10
    model.lm_head.weight.data *= 12
    model.save_pretrained(tmp_path / "float")
    assert not load_and_listen(tmp_path / "float", options | {"target_bits": 6.5})[1]
    packed, said = load_and_listen(tmp_path / "float", options | {"bits": 6, "overrides": {"down_proj": 2}})
    (message,) = [each for each in said if "no better" not in each]  # refining so ruined a model is a toss-up
    assert f"worst layers are {name} (2 bits)" in message and "overrides={'down_proj': 4}" in message
    packed.save_pretrained(tmp_path / "packed")
    summary = report(reload(tmp_path / "packed"))
    assert [layer.name for layer in summary.layers if layer.flagged] == [name]
    assert re.search(rf"{name} .*\(flagged\)", str(summary))


def test_a_state_dict_is_probed_like_files(checkpoint):
    original = reload(checkpoint())
    model, said = load_and_listen(
        None, {}, auto=LlamaForCausalLM, config=original.config, state_dict=original.state_dict()
    )
    expected = load(checkpoint()).state_dict()
    assert not said and all(torch.equal(value, expected[key]) for key, value in model.state_dict().items())


def broken(*args, **kwargs):
    raise ValueError("our own fault")


@pytest.mark.parametrize(
    ("owner", "method", "options"),
    [(Samples, "fit", {"effort": "best"}), (Samples, "fit", {"portable": True}), (CpuBackend, "bind", {})],
)
def test_our_own_errors_are_not_turned_into_a_worse_model(checkpoint, monkeypatch, owner, method, options):
    monkeypatch.setattr(owner, method, broken)
    with pytest.raises(ValueError, match="our own fault"):
        load(checkpoint(num_hidden_layers=1), options=options)


def test_the_chosen_backend_does_all_of_the_work(checkpoint, monkeypatch):
    for method in vars(CpuBackend).keys() & {"bind", "matmul", "fit", "dequantize", "round_columns", "gather"}:
        monkeypatch.setattr(CpuBackend, method, broken)
    path = checkpoint(num_hidden_layers=1, hidden_size=32, intermediate_size=32)
    model = load(path, options={"backend": "reference", "effort": "best", "bits": 4})
    assert {layer.backend for layer in report(model).layers} == {"reference"}
