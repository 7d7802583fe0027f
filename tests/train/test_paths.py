"""What takes PEFT's own path, what the report says, and what the fused path saves."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from peft import IA3Config, get_peft_model
from peft.tuners.lora import Linear
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dynquant_hf import report
from dynquant_hf.train import frozen
from tests.generate.running import decoder
from tests.lora.adapters import assert_near
from tests.train.stepping import FUSED, base, batch, check, checkpointed, pair, step, with_adapter

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


def block(model, index=1):
    return model.get_base_model().model.layers[index]


def test_a_model_without_an_adapter():
    assert report(base()).training == "fused blocks, once you add a LoRA adapter to them"
    assert "no decoder with rotary positions" in report(decoder("opt", ffn_dim=64, word_embed_proj_dim=64)).training


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "'default' of layers.0.self_attn.q_proj is a variant of LoRA"),
        ({"lora_bias": True}, "one with a bias"),
        ({"bias": "all"}, "layers.0.self_attn.q_proj.base_layer.bias is trained"),
        ({"modules_to_save": ["input_layernorm"]}, "ModulesToSaveWrapper is not a plain RMSNorm"),
    ],
)
def test_other_kinds_of_adapter(options, reason):
    check(pair(**options), path=reason)


def test_another_method():
    model = get_peft_model(base(), IA3Config(target_modules=["v_proj"], feedforward_modules=[])).train()
    step(model)
    assert "v_proj is a peft.tuners.ia3" in report(model).training


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_a_hook_is_called(kind):
    check(models := pair())
    calls = []
    with getattr(block(models[0]).mlp.act_fn, f"register_{kind}_hook")(lambda *_: calls.append(1)):
        check(models, path="layers.1.mlp.act_fn has a")
    assert calls == [1, 1] and report(models[0]).training.startswith("fused blocks; the last step took PEFT's own")
    check(models)


def test_a_replaced_forward_method_is_called():
    """Liger installs its kernels in this way."""
    models = pair()
    for each in models:
        block(each).input_layernorm.forward = lambda x: 3 * x
    check(models, path="the forward method of layers.1.input_layernorm was replaced")


def test_a_replaced_method_of_pefts_class_is_called(monkeypatch):
    own = Linear.forward
    monkeypatch.setattr(Linear, "forward", lambda layer, x: 2 * own(layer, x))
    check(pair(), path="PEFT's LoRA layer was replaced")


def test_the_report_claims_no_step_that_was_not_fused():
    step((model := with_adapter(base())).eval())
    assert report(model).training.endswith("no step has taken them yet")


def test_the_backward_pass_gives_an_offloading_hook_nothing():
    model, saved = with_adapter(base("gemma3_text")), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        loss = model(**batch()).loss
        saved.clear()
        loss.backward()
    assert not saved


def test_a_call_that_asks_for_inner_outputs_or_is_watched():
    check(models := pair(), batch() | {"output_hidden_states": True}, path="it ran with output_hidden_states")
    with FlopCounterMode(display=False):
        models[0](**batch())
    assert "a dispatch mode" in report(models[0]).training
    check(models)


@pytest.mark.parametrize("change", ["swapped gate", "bent output"])
def test_a_look_alike_fails_the_comparison(change):
    model = base()
    layer = model.model.layers[1]

    class Swapped(type(layer.mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))

    class Bent(type(layer)):
        def forward(self, hidden, **kwargs):
            hidden = hidden + self.self_attn(self.input_layernorm(hidden), **kwargs)[0]
            return (hidden + self.mlp(self.post_attention_layernorm(hidden))).clamp(-1e4, 1e4)

    if change == "swapped gate":
        layer.mlp.__class__ = Swapped
    else:
        layer.__class__ = Bent
    check(checkpointed(pair(model)), path="a fused block differs from layers.1")


@pytest.mark.parametrize("family", ["cohere", "olmo2", "glm4", "ernie4_5", "qwen2_moe"])
def test_other_families_stay_right(family):
    moe = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    check(pair(decoder(family, head_dim=16, **moe if family == "qwen2_moe" else {})), path="")


def test_the_first_step_may_run_inside_a_checkpoint_of_the_whole_model():
    def gradients(model):
        checkpoint(lambda: model(**batch(), use_cache=False).loss, use_reentrant=False).backward()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

    assert_near(*map(gradients, models := pair()))
    assert report(models[0]).training == FUSED


def saved_bytes(model):
    saved, own = {}, {each.untyped_storage().data_ptr() for each in model.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda each: each):
        model.get_base_model().model(batch()["input_ids"], use_cache=False)
    return sum(each.untyped_storage().nbytes() for address, each in saved.items() if address not in own)


def test_it_saves_less():
    ours, stock = map(saved_bytes, pair())
    assert ours < 0.75 * stock


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_repeat_leaves_out_the_last_product(monkeypatch, reentrant):
    (model,), layers, product = checkpointed([with_adapter(base())], reentrant), [], frozen.forward
    step(model)
    monkeypatch.setattr(frozen, "forward", lambda layer, x: layers.append(layer) or product(layer, x))
    step(model)
    mlp = block(model).mlp
    assert [layers.count(each.base_layer) for each in (mlp.up_proj, mlp.down_proj)] == [2, 1]


def test_an_interrupted_step_leaves_the_model_as_it_was(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    models = pair()
    before = [dict(vars(each)) for each in models[0].modules()]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(frozen, "forward", interrupt)
        step(models[0])
    assert [vars(each) for each in models[0].modules()] == before
    check(models)


def test_a_trained_model_is_copied_and_freed_like_any_other():
    expected = step(model := with_adapter(base()))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_near(step(other), expected, 0)
    layer = weakref.ref(block(model))
    del model
    gc.collect()
    assert layer() is None
