"""Stock PEFT on a packed model does what it does on the dequantized one."""

import copy
import warnings

import pytest
import torch
from peft import (
    AutoPeftModelForCausalLM,
    IA3Config,
    PeftModel,
    get_peft_model,
    prepare_model_for_kbit_training,
)
from transformers import AutoModelForSequenceClassification
from transformers.pytorch_utils import Conv1D

from dynquant_hf import DynQuantConfig, QuantEmbedding, QuantLinear
from dynquant_hf.nn import matrix
from dynquant_hf.nn.surgery import packed_modules
from tests.lora.adapters import adapt, assert_near, gradients, lora, nudge, packed, twins
from tests.models import load, logits, reload, token_ids

pytestmark = pytest.mark.filterwarnings("ignore:Packed layers whose", "ignore:fan_in_fan_out", "ignore:.*tie")

METHODS = {
    "lora": lora(),
    "dropout": lora(lora_dropout=0.1),
    "rslora": lora(use_rslora=True),
    "dora": lora(use_dora=True),
    "dora with dropout": lora(use_dora=True, lora_dropout=0.1),
    "pissa": lora(init_lora_weights="pissa"),
    "ia3": IA3Config(task_type="CAUSAL_LM"),
    "saved layer": lora(target_modules=["q_proj"], modules_to_save=["mlp"]),
}


def is_packed(model):
    layers = packed_modules(model).values()
    return bool(layers) and all(layer.dense is None for layer in layers)


@pytest.mark.parametrize("method", METHODS)
def test_outputs_and_gradients_match_the_dequantized_model(checkpoint, method):
    ours, dense = twins(packed(checkpoint()), METHODS[method])
    assert_near(gradients(ours), gradients(dense))
    assert is_packed(ours) == (method != "pissa")


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_autocast_and_checkpointing(checkpoint, reentrant):
    found = []
    for model in twins(packed(checkpoint(), backend="auto")):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        exact = copy.deepcopy(gradients(model))
        with torch.autocast("cpu", torch.bfloat16):
            found.append((exact, gradients(model)))
    assert_near(found[0][0], found[1][0])
    assert_near(found[0][1], found[1][1], 0.05)
    assert found[0][1]["logits"].dtype == found[1][1]["logits"].dtype


def held_for_backward(model):
    """Float tensors that a forward pass keeps alive, other than parameters, by their storage."""
    own, held = {parameter.data_ptr() for parameter in model.parameters()}, {}

    def note(tensor):
        if tensor.is_floating_point() and tensor.data_ptr() not in own:
            held[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.train()(input_ids=token_ids(), labels=token_ids(), use_cache=False)
    return list(held.values())


def test_backward_keeps_no_dense_weight(checkpoint):
    model = adapt(packed(checkpoint(), backend="auto"))
    shapes = {tuple(sorted(layer.weight.shape)) for layer in packed_modules(model).values()}
    held = held_for_backward(model)
    assert held and not any(tuple(sorted(tensor.shape)) in shapes for tensor in held)
    layer = next(iter(packed_modules(model).values()))
    kept = vars(layer(torch.ones(1, layer.in_features, requires_grad=True)).grad_fn)
    assert kept.keys() == {"checked", "key"}
    assert not any(tensor.is_floating_point() for tensor in kept["checked"][1].tensors().values())


def test_prepare_for_kbit_training_checkpoints_and_needs_less_than_bfloat16(checkpoint):
    def footprint(model):
        tensors = [*model.parameters(), *held_for_backward(model)]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    ours = adapt(prepare_model_for_kbit_training(packed(checkpoint(), torch.bfloat16)))
    dense = reload(checkpoint(), dtype=torch.bfloat16)
    dense.gradient_checkpointing_enable()
    assert ours.is_gradient_checkpointing and ours.dtype == torch.bfloat16
    assert footprint(ours) < footprint(adapt(dense))
    assert len(held_for_backward(ours)) < len(held_for_backward(adapt(packed(checkpoint(), torch.bfloat16)))) / 4
    gradients(ours)


def test_a_prepared_float16_classifier_trains_with_gradient_scaling(checkpoint):
    model = load(checkpoint(), AutoModelForSequenceClassification, {"calibration": None}, dtype=torch.float16)
    model = get_peft_model(prepare_model_for_kbit_training(model), lora(task_type="SEQ_CLS")).train()
    head = model.score.weight.clone()
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    with torch.autocast("cpu", torch.float16):
        scaler.scale(model(input_ids=token_ids(), labels=torch.tensor([0, 1])).loss).backward()
    scaler.step(optimizer)
    assert not torch.equal(model.score.weight, head)


def test_several_adapters_switch_and_disable(checkpoint):
    base = logits(packed(checkpoint()))
    found = []
    for model in twins(packed(checkpoint())):
        torch.manual_seed(1)
        model.add_adapter("other", lora(r=2, target_modules=["v_proj"]))
        nudge(model, adapter="other", size=0.1).eval()
        outputs = {"default": logits(model)}
        model.set_adapter("other")
        outputs["other"] = logits(model)
        model.base_model.set_adapter(["default", "other"])
        outputs["both"] = logits(model)
        with model.disable_adapter():
            assert_near(logits(model), base)
        found.append(outputs)
    assert_near(*found)
    assert not torch.allclose(found[0]["default"], found[0]["other"], atol=1e-3)


@pytest.mark.parametrize("way", ["PeftModel", "AutoPeftModel", "load_adapter", "from_pretrained", "same config"])
def test_an_adapter_reloads_onto_the_base_that_it_was_trained_on(checkpoint, tmp_path, way):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    if way == "same config":
        model = adapt(load(checkpoint()))
    else:
        packed(checkpoint()).save_pretrained(base)
        model = adapt(reload(base))
    model.eval().save_pretrained(adapter)
    if way == "PeftModel":
        again = PeftModel.from_pretrained(reload(base), adapter)
    elif way == "AutoPeftModel":
        again = reload(adapter, AutoPeftModelForCausalLM)
    elif way == "load_adapter":
        again = reload(base)
        again.load_adapter(adapter)
    elif way == "from_pretrained":
        again = reload(adapter)
    else:
        again = reload(adapter, AutoPeftModelForCausalLM, quantization_config=DynQuantConfig())
    assert is_packed(again) and torch.equal(logits(again), logits(model))


def test_add_adapter_of_transformers_trains_and_saves_only_the_adapter(checkpoint, tmp_path):
    model = packed(checkpoint())
    model.add_adapter(lora())
    gradients(nudge(model))
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert torch.equal(logits(PeftModel.from_pretrained(packed(checkpoint()), tmp_path)), logits(model))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("saved", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_modules_to_save_on_a_packed_vocabulary(checkpoint, tmp_path, saved, tied):
    def base():
        return packed(checkpoint(tie_word_embeddings=tied), quantize_embeddings=True)

    config = lora(modules_to_save=saved, ensure_weight_tying=tied and len(saved) == 2)
    ours, dense = twins(base(), config)
    assert_near(gradients(ours), gradients(dense))
    expected = logits(ours)
    with ours.disable_adapter():
        assert torch.equal(logits(ours), logits(base()))
    ours.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(PeftModel.from_pretrained(base(), tmp_path / "adapter")), expected)
    ours.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_near(logits(reload(tmp_path / "merged")), expected, 0.02)


@pytest.mark.parametrize("tied", [False, True])
def test_trainable_tokens_on_a_packed_vocabulary(checkpoint, tied):
    base = packed(checkpoint(tie_word_embeddings=tied), quantize_embeddings=True)
    ours, dense = twins(base, lora(trainable_token_indices=token_ids()[0, :3].tolist()))
    assert_near(gradients(ours), gradients(dense))
    expected = logits(ours)
    assert_near(logits(ours.merge_and_unload()), expected)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_adapter_on_a_tied_packed_table_merges_into_its_own_layer_only(checkpoint, tmp_path, target):
    def base():
        return packed(checkpoint(tie_word_embeddings=True), quantize_embeddings=True)

    ours, dense = twins(base(), lora(target_modules=[target]))
    assert_near(gradients(ours), gradients(dense))
    expected = logits(ours)
    ours.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(PeftModel.from_pretrained(base(), tmp_path / "adapter")), expected)
    merged = ours.merge_and_unload()
    merged.tie_weights()
    assert_near(logits(merged), expected)
    assert isinstance(merged.lm_head, QuantLinear) != isinstance(merged.model.embed_tokens, QuantEmbedding)
    merged.save_pretrained(tmp_path / "merged")
    assert_near(logits(reload(tmp_path / "merged")), expected, 0.02)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize(
    ("family", "method"), [("llama", "lora"), ("llama", "dora"), ("llama", "pissa"), ("llama", "ia3"), ("gpt2", "lora")]
)
def test_merge_and_unload_loses_nothing(checkpoint, tmp_path, family, method, safe):
    model = adapt(packed(checkpoint(family)), METHODS[method]).eval()
    expected = logits(model)
    merged = model.merge_and_unload(safe_merge=safe)
    assert_near(logits(merged), expected)
    assert family != "gpt2" or type(merged.transformer.h[0].mlp.c_fc) is Conv1D
    merged.save_pretrained(tmp_path)
    again = reload(tmp_path)
    assert bool(packed_modules(again)) == (method == "ia3") == hasattr(again.config, "quantization_config")
    assert_near(logits(again), expected, 0.02 if method == "ia3" else 1e-4)


def test_merge_and_unload_keeps_an_update_below_one_step_of_bfloat16(checkpoint):
    model = adapt(packed(checkpoint(), torch.bfloat16), size=1e-4)
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    before, update = layer.base_layer.dequantize(), layer.get_delta_weight("default").detach()
    merged = model.merge_and_unload().model.layers[0].mlp.up_proj.weight
    assert merged.dtype == torch.bfloat16 and torch.equal(merged, (before + update).bfloat16())


def test_merging_says_once_that_layers_become_float(checkpoint):
    model = adapt(packed(checkpoint()))
    matrix._say_float.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.merge_and_unload()
    assert ["merge_lora" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["lora", "dora", "ia3"])
def test_unmerging_gives_the_packed_model_back(checkpoint, method, dtype):
    model = adapt(packed(checkpoint(), dtype), METHODS[method], size=0.05).eval()
    before = logits(model)
    model.merge_adapter()
    assert not is_packed(model)
    assert_near(logits(model), before, 1e-4 if dtype == torch.float32 else 0.03)
    model.unmerge_adapter()
    assert is_packed(model) and torch.equal(logits(model), before)


def test_unmerging_a_large_adapter_keeps_a_small_one_that_was_merged_before_it():
    layer = QuantLinear.from_linear(torch.nn.Linear(64, 64, dtype=torch.bfloat16))
    start = layer.dequantize()
    small, large = (size * start.std() * torch.randn(64, 64) for size in (0.005, 0.05))
    layer.weight.data += small
    layer.weight.data += large
    layer.weight.data -= large
    assert ((layer.dequantize() - start) * small).sum() > 0.8 * small.square().sum()
    layer.weight.data -= small
    assert_near(layer.dequantize(), start, 0.005)


def test_unloading_leaves_the_model_packed(checkpoint):
    model = adapt(packed(checkpoint())).unload()
    assert is_packed(model) and torch.equal(logits(model), logits(packed(checkpoint())))


def test_training_compiles_to_one_graph(checkpoint):
    model = adapt(packed(checkpoint(num_hidden_layers=1), backend="auto"))
    expected = copy.deepcopy(gradients(model))
    model.compile(backend="aot_eager", fullgraph=True)
    assert_near(gradients(model), expected)
