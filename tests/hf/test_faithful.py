"""What transformers does to a float model works on ours, or is refused: nothing is dropped or invented."""

import re
import shutil
from functools import partial

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from dynquant_hf import export, merge_lora
from dynquant_hf.nn.surgery import packed_modules
from tests.hf.test_architectures import small_config
from tests.interop.writers import edit_tensors
from tests.lora.adapters import adapt, lora
from tests.models import load, logits, reload, tiny_model, token_ids
from tests.weights import relative_error

PLAIN = {"bits": 8, "calibration": None}


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    """One model as floats, in our format and in another tool's."""
    root = tmp_path_factory.mktemp("folders")
    model = load(checkpoint(), options={"portable": True, "bits": 4, "calibration": None})
    model.save_pretrained(root / "saved")
    export(model, root / "foreign")
    return {"float": checkpoint(), "saved": root / "saved", "foreign": root / "foreign"}


def without(folder, copy, key):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    edit_tensors(copy, lambda tensors: tensors.pop(key))
    return copy


@pytest.mark.parametrize("kind", ["float", "saved", "foreign"])
@pytest.mark.parametrize("key", ["embed_tokens.weight", "norm.weight", "layers.1.input_layernorm.weight"])
def test_a_missing_tensor_is_named_under_any_head(folders, tmp_path, kind, key):
    damaged = without(folders[kind], tmp_path, f"model.{key}")
    for auto in (transformers.AutoModelForCausalLM, AutoModel, AutoModelForSequenceClassification):
        with pytest.raises(ValueError, match=f"lacks the tensor (model.)?{re.escape(key)}"):
            load(damaged, auto)


@pytest.mark.parametrize("kind", ["float", "saved", "foreign"])
def test_a_head_may_be_new_but_not_lost(folders, tmp_path, kind):
    headless = without(folders[kind], tmp_path, "lm_head.weight")
    assert load(headless, AutoModelForSequenceClassification, {"calibration": None}).score.weight.requires_grad
    for names in ('["LlamaForCausalLM"]', '["LLaMAForCausalLM"]', "null"):
        config = (folders[kind] / "config.json").read_text()
        (headless / "config.json").write_text(re.sub(r'\[\s*"LlamaForCausalLM"\s*\]', names, config))
        with pytest.raises(ValueError, match=r"lacks the tensor lm_head\.weight"):
            load(headless)


@pytest.mark.parametrize("key", ["model.norm.weight", "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.codes"])
def test_a_packed_state_dict_is_checked_like_files(folders, key):
    model, config = load(folders["saved"]), transformers.AutoConfig.from_pretrained(folders["saved"])
    state, open_state = model.state_dict(), partial(type(model).from_pretrained, None, config=config)
    assert torch.equal(logits(open_state(state_dict=state)), logits(model))
    del state[key]
    with pytest.raises(ValueError, match=f"lacks the tensor {key}"):
        open_state(state_dict=state)


def test_an_encoder_needs_no_pooler(tmp_path):
    transformers.BertModel(small_config("bert"), add_pooling_layer=False).save_pretrained(tmp_path)
    for auto in (AutoModel, AutoModelForSequenceClassification, transformers.AutoModelForMaskedLM):
        assert packed_modules(load(tmp_path, auto, PLAIN))


@pytest.mark.parametrize("key", ["model.layers.0.mlp.down_proj.weight", "model.norm.weight"])
def test_a_weight_beyond_float16_is_refused_in_float16(tmp_path, key):
    model = tiny_model()
    model.get_parameter(key).data.view(-1)[5] = -1e5
    model.save_pretrained(tmp_path / "float")
    packed = load(tmp_path / "float", options=PLAIN | {"portable": True})
    packed.save_pretrained(tmp_path / "saved")
    export(packed, tmp_path / "foreign")
    for kind in ("float", "saved", "foreign"):
        with pytest.raises(ValueError, match=key.removesuffix(".weight") + ".*infinite in float16.*bfloat16"):
            load(tmp_path / kind, dtype=torch.float16)
        for dtype in (torch.bfloat16, torch.float32):
            assert logits(load(tmp_path / kind, options=PLAIN, dtype=dtype)).isfinite().all()


def test_what_a_model_keeps_in_float32_is_computed_so_after_a_reload(tmp_path):
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(small_config("t5"))
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5  # T5's outputs there exceed float16
    model.save_pretrained(tmp_path / "float")
    load(tmp_path / "float", AutoModelForSeq2SeqLM, PLAIN).save_pretrained(tmp_path / "saved")
    ours, original = (
        reload(tmp_path / kind, AutoModelForSeq2SeqLM, dtype=torch.float16) for kind in ("saved", "float")
    )
    assert any(name.endswith(".wo") for name in packed_modules(ours))
    found, expected = (each.encoder(token_ids()).last_hidden_state.float() for each in (ours, original))
    assert relative_error(found, expected) < 0.03


def test_float32_patterns_match_as_in_transformers(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["norm"])
    expected = {key: each.dtype for key, each in reload(checkpoint(), dtype=torch.bfloat16).named_parameters()}
    assert expected["model.layers.0.input_layernorm.weight"] == torch.float32
    (first := load(checkpoint(), options=PLAIN, dtype=torch.bfloat16)).save_pretrained(tmp_path)
    for model in (first, reload(tmp_path, dtype=torch.bfloat16)):
        assert all(each.dtype == expected[key] for key, each in model.named_parameters() if key in expected)


@pytest.mark.filterwarnings("error:Packed layers")
def test_rwkv_rescales_its_weights_and_stays_packed(tmp_path):
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=256, hidden_size=64, num_hidden_layers=3, rescale_every=1)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path / "float")
    model, expected = load(tmp_path / "float", options=PLAIN), logits(reload(tmp_path / "float"))
    size, first = model.get_memory_footprint(), logits(model)
    assert relative_error(first, expected) < 0.03
    assert relative_error(logits(model.train()), expected) < 0.03
    assert torch.equal(logits(model.eval()), first) and model.get_memory_footprint() == size
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(model), first) and torch.equal(logits(reload(tmp_path / "saved")), first)
    other = reload(tmp_path / "saved")
    torch.compile(lambda: other.rwkv._rescale_layers(), backend="eager")()
    assert other.rwkv.layers_are_rescaled and torch.equal(logits(other), first)
    trained = adapt(model, lora(target_modules=["key", "output"]))
    expected = logits(trained.train())
    logits(trained.eval())
    assert relative_error(logits(merge_lora(trained, calibration=token_ids(8))), expected) < 0.03


def test_a_bias_that_other_blocks_have_is_needed(checkpoint, tmp_path):
    with pytest.raises(ValueError, match=r"lacks the tensor transformer\.h\.1\.ln_1\.bias"):
        load(without(checkpoint("gpt2"), tmp_path, "transformer.h.1.ln_1.bias"))
