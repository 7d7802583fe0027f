"""Quantizing on load: what gets packed, and what goes wrong clearly."""

import gc
import re
import shutil
import warnings
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForSequenceClassification, LlamaForCausalLM

from dynquant_hf import QuantEmbedding, QuantExperts, QuantLinear, report
from dynquant_hf.calibrate import calibration
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.plan.recipe import recipe_of
from tests.models import amplify_mlp, load, logits, reload, tiny_model, token_ids
from tests.weights import relative_error


def edited(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_one_line_generates(checkpoint, family, dtype):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="dynquant_hf")
        model = load(checkpoint(family), dtype=dtype)
    assert 4.23 <= report(model).bits_per_weight <= 4.25
    assert {layer.backend for layer in report(model).layers} == {"cpu"}
    assert model.dtype == dtype
    assert relative_error(logits(model), logits(tiny_model(family))) < 0.3
    assert model.generate(token_ids(length=4), max_new_tokens=3, min_new_tokens=3).shape == (2, 7)


def test_a_skip_list_adds_to_the_defaults_and_matches_whole_parts(checkpoint):
    with pytest.warns(UserWarning, match=r"\['gate'\], which matches no module"):
        model = load(checkpoint(), options={"modules_to_not_convert": ["gate", "layers.0.self_attn", "down_*"]})
    assert {layer.name: layer.reason.split()[0] for layer in report(model).float_layers} == {
        "model.embed_tokens": "embedding",
        "lm_head": "embedding",
        **{f"model.layers.0.self_attn.{part}_proj": "named" for part in "qkvo"},
        **{f"model.layers.{index}.mlp.down_proj": "named" for index in (0, 1)},
    }


def test_one_float_experts_layer_runs_beside_packed_ones(checkpoint):
    model = load(
        checkpoint("mixtral"), options={"bits": 8, "modules_to_not_convert": ["layers.0.mlp.experts.down_proj"]}
    )
    kinds = [type(layer.mlp.experts.gate_up_proj) for layer in model.model.layers]
    assert kinds == [nn.Parameter, QuantExperts]
    assert relative_error(logits(model), logits(tiny_model("mixtral"))) < 0.05
    assert "router" in {layer.reason for layer in report(model).float_layers}


def test_a_new_head_is_float_and_trainable(checkpoint, tmp_path):
    packed = load(checkpoint(), options={"calibration": None, "quantize_embeddings": True})
    packed.save_pretrained(tmp_path)
    fresh = load(checkpoint(), AutoModelForSequenceClassification, num_labels=77)
    again = reload(tmp_path, AutoModelForSequenceClassification, num_labels=77)
    for model in (fresh, again):
        assert type(model.score) is nn.Linear
        assert model.score.weight.requires_grad
        assert model(token_ids()).logits.isfinite().all()
    for name, module in packed_modules(again).items():
        assert torch.equal(module.dequantize(), packed.get_submodule(name).dequantize())


def test_a_bias_that_the_checkpoint_lacks_is_initialised(checkpoint):
    model = load(checkpoint(), mlp_bias=True)
    assert not model.model.layers[0].mlp.up_proj.bias.any()


def test_a_linear_with_its_own_forward_stays_float_and_says_so(checkpoint):
    class Clamped(nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(-30, 30)

    class Custom(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            for layer in self.model.layers:
                layer.mlp.up_proj.__class__ = Clamped

    with pytest.warns(UserWarning, match="% of the weights .*Clamped has a forward of its own"):
        model = load(checkpoint(), Custom)
    assert type(model.model.layers[0].mlp.up_proj) is Clamped
    assert "model.layers.0.mlp.up_proj" in {layer.name for layer in report(model).float_layers}
    assert isinstance(model.model.layers[0].mlp.gate_proj, QuantLinear)


@pytest.mark.parametrize("calibration", ["auto", None])
def test_a_nan_weight_is_named(checkpoint, tmp_path, calibration):
    key = "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(ValueError, match=f"{key}: row 5 .* NaN"):
        load(
            edited(checkpoint(), tmp_path, lambda t: t[key][5, 3].fill_(torch.nan)),
            options={"calibration": calibration},
        )


@pytest.mark.parametrize("key", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_mis_shaped_float_tensor_raises(checkpoint, tmp_path, key):
    with pytest.raises((ValueError, RuntimeError), match=f"{key}|mismatch"):
        load(edited(checkpoint(), tmp_path, lambda t: t.update({key: t[key][:64].clone()})))


def test_a_layer_may_get_a_new_shape_as_the_error_says(checkpoint):
    path, changes = checkpoint(tie_word_embeddings=True, max_position_embeddings=8), {"vocab_size": 260}
    with pytest.raises(ValueError, match="modules_to_not_convert and pass ignore_mismatched_sizes=True") as error:
        load(path, **changes)
    skip = re.findall("add '(.*?)'", str(error.value))
    model = load(path, options={"modules_to_not_convert": skip}, ignore_mismatched_sizes=True, **changes)
    assert logits(model).shape[-1] == 260 and logits(model).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_weight_that_is_stored_in_8_bits_may_stay_float_as_the_error_says(checkpoint, tmp_path, dtype):
    key, options = "model.layers.0.mlp.up_proj.weight", {"calibration": None, "bits": 8}
    edited(checkpoint(), tmp_path, lambda tensors: tensors.update({key: (tensors[key] * 40).to(dtype)}))
    with pytest.raises(ValueError, match=r"to modules_to_not_convert\.$") as error:
        load(tmp_path, options=options)
    model = load(tmp_path, options=options | {"modules_to_not_convert": re.findall("add '(.*?)'", str(error.value))})
    assert torch.equal(model.get_parameter(key), load_file(tmp_path / "model.safetensors")[key].float())


@pytest.mark.parametrize("is_given", [False, True], ids=["own text", "given text"])
def test_a_probe_that_overflows_in_float16_runs_in_the_dtypes_that_it_names(tmp_path, monkeypatch, is_given):
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=8)
    amplify_mlp(model, 1e4)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(nn.Module, "float", lambda self: self)  # the draft keeps its dtype, as it does on a GPU
    options = {"calibration": token_ids(32, 8) if is_given else "auto", "bits": 8}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot be probed")
        with pytest.raises(ValueError if is_given else UserWarning, match="not finite; try dtype=") as error:
            load(tmp_path, options=options, dtype=torch.float16)
        assert "some of its inputs" not in str(error.value)  # given text overflows too
        for name in re.search(r"dtype=torch\.(\w+) or torch\.(\w+)", str(error.value)).groups():
            assert len(recipe_of(load(tmp_path, options=options, dtype=getattr(torch, name))).findings.statistics) == 7


@pytest.mark.parametrize("calibration", ["auto", token_ids(32, 8)], ids=["own text", "given text"])
def test_nan_in_a_tensor_that_stays_float_is_not_taken_for_an_overflow(checkpoint, tmp_path, calibration):
    key = "model.layers.1.input_layernorm.weight"
    path = edited(checkpoint(), tmp_path, lambda tensors: tensors[key][3].fill_(torch.nan))
    with pytest.raises(ValueError, match=f"{key} holds NaN.* repair the checkpoint"):
        load(path, options={"calibration": calibration})


def test_a_model_with_nothing_to_pack_is_refused(checkpoint):
    options = {"modules_to_not_convert": ["layers"], "calibration": None, "bits": 8}
    with pytest.raises(ValueError, match=r"no weight to pack .*quantize_embeddings=True packs it"):
        load(checkpoint(), options=options)
    assert len(packed_modules(load(checkpoint(), options=options | {"quantize_embeddings": True}))) == 2


def test_a_model_too_large_to_probe_is_told_only_what_works(checkpoint, monkeypatch):
    monkeypatch.setattr("dynquant_hf.calibrate.draft.free_bytes", lambda device: 0)
    with pytest.warns(UserWarning, match=r"more than one device has free\..* Pass calibration=None to ask"):
        warned = load(checkpoint())
    with pytest.raises(ValueError, match=r"has free\. Pass calibration=None\."):
        load(checkpoint(), options={"calibration": token_ids(8, 32)})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="dynquant_hf")
        assert torch.equal(logits(load(checkpoint(), options={"calibration": None})), logits(warned))


def test_packed_experts_name_the_implementation_that_runs_them(checkpoint):
    model = load(checkpoint("mixtral"), options={"calibration": None, "bits": 4})
    expected = logits(model)
    for other, kind in {"eager": TypeError, "batched_mm": TypeError, "grouped_mm": AttributeError}.items():
        model.set_experts_implementation(other)
        with pytest.raises(kind, match="set_experts_implementation") as error:
            logits(model)
        model.set_experts_implementation(str(error.value).split("'")[1])
        assert torch.equal(logits(model), expected)


def test_a_missing_layer_is_named(checkpoint, tmp_path):
    key = "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(ValueError, match=f"lacks the tensor {key}"):
        load(edited(checkpoint(), tmp_path, lambda tensors: tensors.pop(key)))


def test_other_containers_of_weights(checkpoint, tmp_path):
    original = tiny_model(tie_word_embeddings=True)
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")  # holds both tied names
    model = load(tmp_path, options={"bits": 8, "quantize_embeddings": True})
    assert isinstance(model.get_input_embeddings(), QuantEmbedding)
    assert model.lm_head.codes is model.get_input_embeddings().codes
    assert relative_error(logits(model), logits(original)) < 0.05

    model = load(None, LlamaForCausalLM, config=original.config, state_dict=original.state_dict())
    assert 4.2 < report(model).bits_per_weight <= 4.25
    assert relative_error(logits(model), logits(original)) < 0.4


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interrupted_load_leaves_nothing_behind(checkpoint, monkeypatch, failure):
    drafts, files = [], {path: path.read_bytes() for path in checkpoint().iterdir()}
    state = (torch.get_default_dtype(), torch.is_grad_enabled(), transformers.PreTrainedModel.tie_weights)
    random_state, real = torch.get_rng_state(), calibration.measure

    def interrupt(*_):
        raise failure

    def measure(part, *args, **kwargs):
        draft = part.model
        drafts.append(weakref.ref(draft.model.layers[0].mlp.up_proj.codes))
        draft.model.norm.register_full_backward_hook(interrupt)
        return real(part, *args, **kwargs)

    monkeypatch.setattr(calibration, "measure", measure)
    with pytest.raises(failure):
        load(checkpoint(), dtype=torch.bfloat16)
    gc.collect()
    assert [draft() for draft in drafts] == [None]
    assert state == (torch.get_default_dtype(), torch.is_grad_enabled(), transformers.PreTrainedModel.tie_weights)
    assert torch.equal(random_state, torch.get_rng_state())
    assert files == {path: path.read_bytes() for path in checkpoint().iterdir()}


def test_a_named_backend_that_cannot_run_raises(checkpoint):
    with pytest.raises(RuntimeError, match="cuda backend cannot run on cpu"):
        load(checkpoint(), options={"backend": "cuda"})
