"""Saving, copying, casting and resizing a packed model."""

import copy
import gc
import io
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, pipeline
from transformers.modeling_utils import ModuleUtilsMixin
from transformers.pytorch_utils import Conv1D

from dynquant_hf import DynQuantConfig, QuantEmbedding, QuantLinear, report
from dynquant_hf.calibrate.draft import make_draft
from dynquant_hf.nn.surgery import packed_modules
from tests.hf.test_architectures import small_config
from tests.lora.adapters import adapt, gradients, lora, packed
from tests.models import load, logits, reload, tiny_model, token_ids, word_tokenizer
from tests.weights import relative_error

EMBEDDINGS = {"quantize_embeddings": True}
PLAIN_DTYPE = ModuleUtilsMixin.dtype

FRESH_PROCESS = """
import importlib, sys, torch
from transformers import AutoModelForCausalLM

for folder in sys.argv[1:]:
    try:
        AutoModelForCausalLM.from_pretrained(folder)
    except RuntimeError as error:
        assert "mismatch" in str(error), error
    else:
        raise SystemExit(f"{folder} loaded without dynquant_hf")

for _ in range(2):  # the second time as a notebook's autoreload would
    for name in [name for name in sys.modules if name.split(".")[0] == "dynquant_hf"]:
        del sys.modules[name]
    importlib.import_module("dynquant_hf")
    for folder in sys.argv[1:]:
        ids, expected = torch.load(f"{folder}/expected.pt")
        with torch.no_grad():
            assert torch.equal(AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")(ids).logits, expected)
"""


def test_a_fresh_process_reloads_exactly_and_only_with_our_package(checkpoint, tmp_path):
    for family in ("gpt2", "mixtral"):
        model = load(checkpoint(family), options=EMBEDDINGS)
        model.save_pretrained(tmp_path / family, max_shard_size="20kB")
        torch.save((token_ids(), logits(model)), tmp_path / family / "expected.pt")
    command = [sys.executable, "-c", FRESH_PROCESS, *tmp_path.iterdir()]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr[-3000:]
    for advice in ("`import dynquant_hf`", "`dynquant run -- COMMAND`", "would give random weights"):
        assert result.stderr.count(advice) == 2  # once for each failed load


def test_saving_again_changes_nothing(checkpoint, tmp_path):
    model = load(checkpoint(), dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "before")
    logits(model)
    model.save_pretrained(tmp_path / "after")
    reload(tmp_path / "before").save_pretrained(tmp_path / "reloaded")
    for name in ("model.safetensors", "config.json"):
        assert len({(folder / name).read_bytes() for folder in tmp_path.iterdir()}) == 1


def test_a_tied_table_is_stored_once(checkpoint, tmp_path):
    model = load(checkpoint(tie_word_embeddings=True), options=EMBEDDINGS, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    assert "lm_head.codes" not in load_file(tmp_path / "model.safetensors")
    again = reload(tmp_path)
    again.tie_weights()
    for each in (model, again, copy.deepcopy(again)):
        assert each.lm_head.codes is each.model.embed_tokens.codes
        assert each.dtype == torch.bfloat16
    assert torch.equal(logits(again), logits(model))
    again.dequantize()
    assert again.lm_head.weight is again.model.embed_tokens.weight


def test_the_prefix_may_be_dropped_and_added(checkpoint, tmp_path):
    model = load(checkpoint(tie_word_embeddings=True), options=EMBEDDINGS | {"modules_to_not_convert": ["o_proj"]})
    model.save_pretrained(tmp_path / "whole")
    reload(tmp_path / "whole", AutoModel).save_pretrained(tmp_path / "base")
    assert torch.equal(logits(reload(tmp_path / "base")), logits(model))
    assert reload(tmp_path / "base", dtype=torch.bfloat16).model.norm.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("tied", [False, True])
def test_resizing_a_packed_table(checkpoint, tmp_path, tied):
    model = load(checkpoint(tie_word_embeddings=tied), options=EMBEDDINGS)
    table, head = model.model.embed_tokens.dequantize(), model.lm_head.dequantize()
    model.resize_token_embeddings(260, mean_resizing=False)
    assert torch.equal(model.model.embed_tokens.weight[:256], table)
    assert torch.equal(model.lm_head.weight[:256], head)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    ids = torch.tensor([[258, 259, 5]])
    model.model.embed_tokens.requires_grad_(True)
    model(ids, labels=ids).loss.backward()
    assert model.model.embed_tokens.weight.grad[258].any()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(reload(tmp_path), ids), logits(model, ids))


def test_casts_leave_packed_tensors_alone(checkpoint):
    model = load(checkpoint(), options=EMBEDDINGS)
    before = {name: module.dequantize() for name, module in packed_modules(model).items()}
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        assert model.to(dtype)(token_ids()).logits.dtype == dtype
    for cast in (model.half, model.float):  # transformers refuses these for every quantized model
        with pytest.raises(ValueError, match="not supported for quantized model"):
            cast()
    model.model.layers.half().float()
    assert all(torch.equal(model.get_submodule(name).dequantize(), weight) for name, weight in before.items())


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_copies_are_equal_and_independent(checkpoint, family):
    model = load(checkpoint(family), options=EMBEDDINGS)
    expected, buffer = logits(model), io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    for twin in (copy.deepcopy(model), torch.load(buffer, weights_only=False)):
        assert isinstance(twin.get_input_embeddings(), QuantEmbedding)
        assert torch.equal(logits(twin), expected)
        for module in packed_modules(twin).values():
            module.codes.zero_()
        assert not torch.equal(logits(twin), expected)
        assert torch.equal(logits(model), expected)
        twin.load_state_dict(model.state_dict())
        assert torch.equal(logits(twin), expected)


def test_dequantize_restores_the_float_classes(checkpoint, tmp_path):
    model = load(checkpoint("gpt2"), options={"backend": "reference"})
    expected = logits(model)
    model.dequantize().save_pretrained(tmp_path)
    assert type(model.transformer.h[0].mlp.c_fc) is Conv1D
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert relative_error(logits(reload(tmp_path)), expected) < 1e-5


def test_deleting_a_model_frees_it(checkpoint):
    model = load(checkpoint("mixtral"))
    logits(model)
    tensors = [weakref.ref(parameter) for parameter in model.parameters()]
    del model
    gc.collect()
    assert not any(tensor() is not None for tensor in tensors)


@pytest.mark.parametrize(("family", "has_cycle"), [("llama", False), ("mixtral", False), ("llama", True)])
def test_the_draft_is_freed_before_the_weights_load(checkpoint, monkeypatch, family, has_cycle):
    tensors, left, collections, collect = [], [], [], gc.collect

    def drafting(*args):
        draft = make_draft(*args)
        vars(draft.model)["itself"] = draft.model if has_cycle else None
        tensors.extend(weakref.ref(parameter) for parameter in draft.parameters())
        return draft

    monkeypatch.setattr("dynquant_hf.quantize.make_draft", drafting)
    monkeypatch.setattr("dynquant_hf.quantize.trim_heap", lambda: left.append([ref() for ref in tensors]))
    monkeypatch.setattr(gc, "collect", lambda: collections.append(collect()))
    gc.disable()
    try:
        load(checkpoint(family), options={"calibration": "auto"})
    finally:
        gc.enable()
    assert tensors and left == [[None] * len(tensors)] and len(collections) == has_cycle


def test_pipeline(checkpoint):
    write = pipeline(
        "text-generation",
        str(checkpoint()),
        tokenizer=word_tokenizer(),
        model_kwargs={"quantization_config": DynQuantConfig()},
    )
    assert report(write.model).layers
    assert len(write("w5 w6", max_new_tokens=3, min_new_tokens=3, return_tensors=True)[0]["generated_token_ids"]) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_float_checkpoint_does_not_stay_mapped(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = load(tmp_path)
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_part_of_a_model_saves_and_reloads(checkpoint, tmp_path, family):
    model = load(checkpoint(family), options=EMBEDDINGS)
    before = model.config.to_dict()["quantization_config"]
    model.model.save_pretrained(tmp_path)
    assert model.config.to_dict()["quantization_config"] == before
    assert torch.equal(reload(tmp_path, AutoModel)(token_ids())[0], model.model(token_ids())[0])


def test_a_layer_packed_by_hand_saves_and_reloads(tmp_path):
    model = tiny_model()
    mlp = model.model.layers[0].mlp
    mlp.up_proj = QuantLinear.from_linear(mlp.up_proj)
    model.save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config")
    assert torch.equal(logits(reload(tmp_path)), logits(model))


@pytest.fixture
def unpatched_dtype(monkeypatch):
    """An earlier test's model may have had the patch applied."""
    monkeypatch.setattr(ModuleUtilsMixin, "dtype", PLAIN_DTYPE)


@pytest.mark.parametrize(
    ("auto", "options"), [(AutoModelForCausalLM, {}), (AutoModelForSequenceClassification, EMBEDDINGS)]
)
def test_a_draft_or_a_backbone_with_no_float_parameter(tmp_path, unpatched_dtype, auto, options):
    AutoModelForCausalLM.from_config(small_config("olmo", max_position_embeddings=8)).save_pretrained(tmp_path)
    assert load(tmp_path, auto, options, dtype=torch.bfloat16).model.dtype == torch.bfloat16


def test_a_model_with_no_float_parameter_left(tmp_path, unpatched_dtype):
    AutoModelForCausalLM.from_config(small_config("olmo")).save_pretrained(tmp_path / "float")
    model = load(tmp_path / "float", options=EMBEDDINGS, dtype=torch.bfloat16)
    assert not any(parameter.is_floating_point() for parameter in model.parameters())
    model.save_pretrained(tmp_path / "packed")
    again = reload(tmp_path / "packed")
    assert again.dtype == model.dtype == torch.bfloat16
    assert torch.equal(logits(again), logits(model))


@pytest.mark.filterwarnings("ignore:Packed layers whose weights are changed")
def test_what_a_packed_layer_refuses_can_be_done_as_its_error_says(checkpoint):
    model = load(checkpoint(), options=EMBEDDINGS | {"calibration": None, "bits": 8})
    mlp, table = model.model.layers[0].mlp, {"model.embed_tokens.weight": torch.ones(260, 128)}
    with pytest.raises(TypeError, match=r"use \.to\(dtype\)"):
        model.type(torch.bfloat16)
    assert model.to(torch.bfloat16)(token_ids()).logits.dtype == torch.bfloat16
    with pytest.raises(NotImplementedError, match=r"call the layer's dequantize\(\)"):
        mlp.up_proj.weight.data_ptr()
    assert mlp.up_proj.dequantize().data_ptr()

    with pytest.raises(RuntimeError, match=r"copy from dequantize\(\), then assign all of it to weight\.data"):
        mlp.up_proj.weight[0] = 0
    changed = mlp.up_proj.dequantize()
    changed[0] = 0
    mlp.up_proj.weight.data = changed
    assert mlp.up_proj(torch.ones(128, dtype=torch.bfloat16)).ne(0).tolist() == [False] + [True] * 191

    with pytest.raises(ValueError, match="call resize_token_embeddings first"):
        model.load_state_dict(table, strict=False)
    model.resize_token_embeddings(260, mean_resizing=False)
    model.load_state_dict(table, strict=False)
    assert model.model.embed_tokens(torch.tensor(259)).eq(1).all()

    for refused in (mlp.down_proj.reset_parameters, mlp.down_proj.weight.requires_grad_):
        with pytest.raises(RuntimeError, match="dequantize the model first"):
            refused()
    model.dequantize()
    mlp.down_proj.reset_parameters()
    mlp.down_proj.weight.requires_grad_()
    model(token_ids(), labels=token_ids()).loss.backward()
    assert mlp.down_proj.weight.grad.any()


def test_a_weight_that_cannot_be_trained_takes_an_adapter_that_can(checkpoint):
    model = packed(checkpoint())
    with pytest.raises(RuntimeError, match="Add a LoRA adapter"):
        model.model.layers[0].mlp.down_proj.weight.requires_grad_()
    assert gradients(adapt(model, lora(target_modules=["down_proj"])))  # it checks that each parameter has one


def test_experts_can_be_written_to_once_the_model_is_dequantized(checkpoint):
    model = adapt(packed(checkpoint("mixtral")), lora(target_modules=[], target_parameters=["experts.down_proj"]))
    wrapper = model.get_base_model().model.layers[0].mlp.experts
    with pytest.raises(RuntimeError, match=r"Call model\.dequantize\(\) first"):
        wrapper.get_param().data.zero_()
    model.dequantize()
    wrapper.get_param().data.zero_()
    assert not wrapper.get_base_layer().down_proj.any()
