"""A step is never stale, and leaves nothing on the model."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn

from dynquant_hf import QuantLinear, report
from tests.generate.running import TOLERANCE, adapted, cache_of, check, decoder, errors, forced, generate, prompt
from tests.models import load, reload


def another_width(model):
    mlp = model.model.layers[0].mlp
    mlp.up_proj = QuantLinear.from_linear(mlp.gate_proj, bits=2)


def a_float_layer(model):
    model.model.layers[1].self_attn.k_proj = nn.Linear(64, 32, device=model.device)


def a_written_weight(model):
    model.model.layers[0].mlp.down_proj.weight.mul_(-1)


def other_memory(model):
    model.model.norm.weight.data = -model.model.norm.weight.data


def swapped_blocks(model):
    model.model.layers = model.model.layers[::-1]
    for index, block in enumerate(model.model.layers):
        block.self_attn.layer_idx = index


def a_setting(model):
    model.model.layers[0].self_attn.scaling = 2.0


def other_weights(model):
    state = model.state_dict()
    model.load_state_dict(state | {key: value.flip(0) for key, value in state.items() if key.endswith("codes")})


@pytest.mark.filterwarnings("ignore:Packed layers whose")
@pytest.mark.parametrize(
    "change", [another_width, a_float_layer, a_written_weight, other_memory, swapped_blocks, a_setting, other_weights]
)
def test_a_change_between_calls_is_seen(device, change):
    model = decoder(device=device)
    before = check(model)
    with torch.no_grad():
        change(model)
    assert errors(forced(model, prompt(model), before), before).max() > 3 * TOLERANCE
    check(model, tolerance=2 * TOLERANCE if change is a_setting else TOLERANCE)


def test_a_move_or_a_cast_between_calls_is_seen(device):
    model = decoder()
    check(model)
    check(model.to(device, torch.float16))
    check(model.to("cpu", torch.float32))


def test_adapters_are_switched_scaled_trained_and_merged(device):
    model = adapted(decoder(device=device), r=5, lora_alpha=2, use_rslora=True, lora_dropout=0.1)
    results = [check(model)]
    with model.disable_adapter():
        results.append(check(model))
    other = LoraConfig(target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False, lora_bias=True)
    with pytest.warns(UserWarning):
        model.add_adapter("other", other)
    model.set_adapter("other")
    results.append(check(model.eval()))
    model.base_model.set_adapter(["default", "other"])
    results.append(check(model))
    model.set_adapter("default")
    for layer in model.modules():
        if hasattr(layer, "scale_layer"):
            layer.scale_layer(0.3)
    results.append(check(model))
    ids = prompt(model)["input_ids"]
    model(ids, labels=ids).loss.backward()
    torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.02).step()
    results.append(check(model))
    for index, result in enumerate(results):
        assert all(errors(result, earlier)[0].min() > TOLERANCE for earlier in results[:index])
    model.merge_adapter()
    check(model)


def test_an_adapter_that_is_switched_during_a_call_is_seen(device):
    model = adapted(decoder(device=device))
    tokens = check(model).sequences

    def switch(ids, scores):
        (model.base_model.disable_adapter_layers if ids.shape[1] == 8 else model.base_model.enable_adapter_layers)()
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, ids.shape[1], None], 0)

    found, wanted = (
        generate(model, prompt(model), logits_processor=[switch], disable_compile=off) for off in (False, True)
    )
    assert errors(found, wanted).max() < TOLERANCE


def test_rollouts_in_train_mode_stay_fused_unless_they_are_random(device):
    model = adapted(decoder(device=device))
    model.enable_input_require_grads()
    check(model.train())
    model = adapted(decoder(device=device), lora_dropout=0.5).train()
    assert "applies dropout in train mode; call model.eval()" in report(model).generation
    check(model.eval())


def test_a_trained_head_and_table_run_as_their_modules(device):
    model = adapted(decoder(device=device), target_modules=["v_proj", "embed_tokens"], modules_to_save=["lm_head"])
    model.lm_head.modules_to_save["default"].weight.data.mul_(-1)
    check(model)


def test_a_prompt_adapter(device):
    check(
        get_peft_model(decoder(device=device), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    )


@pytest.mark.parametrize("config", [LoraConfig(use_dora=True), IA3Config(init_ia3_weights=False)], ids=["dora", "ia3"])
def test_other_adapters_leave_the_fused_step(device, config):
    model = get_peft_model(decoder(device=device), copy.deepcopy(config)).eval()
    check(model, path="plain forward" if device == "cpu" else "captured forward")


def test_hooks_and_replaced_methods_are_called(device):
    model, calls = decoder(device=device), []
    check(model)
    mlp = model.model.layers[1].mlp
    with mlp.act_fn.register_forward_hook(lambda *_: calls.append(1)):
        generate(model, prompt(model), 4)
        assert report(model).generation == "plain forward, because model.layers.1.mlp.act_fn has a forward hook"
    with nn.modules.module.register_module_forward_pre_hook(lambda m, _: calls.append(1) if m is mlp else None):
        generate(model, prompt(model), 4)
    mlp.forward = lambda x: calls.append(1) or x
    generate(model, prompt(model), 4)
    assert len(calls) == 12 and "forward method of model.layers.1.mlp was replaced" in report(model).generation
    del mlp.forward
    check(model)


def test_another_backend_and_offload_take_the_plain_path(checkpoint, tmp_path):
    options = {"calibration": None}
    model = load(checkpoint(), options=options | {"backend": "reference"})
    check(model, steps=2, path="plain forward, because it runs on the reference backend")
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    model = load(
        checkpoint(), options=options, device_map=places | {"model.rotary_emb": "cpu"}, offload_folder=tmp_path
    )
    check(model, steps=2, path="plain forward, because it is offloaded")


def test_nothing_is_left_on_the_model(checkpoint, tmp_path, device):
    model = load(checkpoint(), options={"calibration": None}, device_map=device)
    model.generate(**prompt(model), max_new_tokens=3, disable_compile=True)
    before = len(pickle.dumps(model)), [set(vars(module)) for module in model.modules()]
    result = check(model)
    assert before == (len(pickle.dumps(model)), [set(vars(module)) for module in model.modules()])
    model.save_pretrained(tmp_path)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), reload(tmp_path, device_map=device)):
        assert errors(check(twin), result).max() == 0


@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_deleting_the_model_frees_everything(device, activation):
    def use():
        model = decoder(device=device, hidden_act=activation)
        generate(model, prompt(model))
        return weakref.ref(model), weakref.ref(model.model.layers[0].mlp.up_proj.codes.untyped_storage())

    def allocated():
        gc.collect()
        return torch.cuda.memory_allocated() if device == "cuda" else 0

    use()
    before, references = allocated(), use()
    assert allocated() == before and [each() for each in references] == [None, None]


def test_a_model_left_with_gradient_checkpointing_is_fused_if_it_keeps_its_cache(device):
    model = adapted(decoder(device=device))
    model.gradient_checkpointing_enable()
    kept = cache_of(generate(model.train(), prompt(model), 2, disable_compile=True)).get_seq_length()
    if kept:
        check(model)
    else:
        assert "gradient checkpointing turns the cache off in train mode" in report(model).generation
    check(model.eval())
