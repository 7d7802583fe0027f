"""What a step does on the CUDA kernels alone: joined stages, rotary positions, and checkpoints in host memory."""

import gc

import pytest
import torch
from transformers.models.llama import modeling_llama

from dynquant_hf import QuantLinear
from dynquant_hf.blocks.trained import Adapter, Linear
from dynquant_hf.train import frozen, host, rotary
from dynquant_hf.train.joined import JoinedStage
from dynquant_hf.train.stage import Precision
from tests.generate.test_families import FAMILIES
from tests.lora.adapters import assert_near, lora
from tests.train.stepping import base, batch, check, checkpointed, pair, step

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
native = pytest.mark.parametrize("place", ["cuda" if torch.cuda.is_available() else "in torch"], indirect=True)
on_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def calls(monkeypatch, owner, name):
    seen, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: seen.append(None) or function(*args))
    return seen


@native
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_joined(place, monkeypatch, family):
    step(model := pair(base(family).to(place))[0])
    products, joined = calls(monkeypatch, frozen, "forward"), calls(monkeypatch, JoinedStage, "forward")
    turns, blocks = calls(monkeypatch, rotary._Rotary, "apply"), model.get_base_model().model.layers
    step(model)
    assert not products and len(joined) == sum(
        4 if hasattr(getattr(each, "mlp", None), "down_proj") else 2 for each in blocks
    )
    # This Phi-3 turns too few values for the kernel.
    assert len(turns) == sum(getattr(each.self_attn, "use_rope", family != "phi3") for each in blocks)


@native
@pytest.mark.parametrize("cause", ["too many weights", "too many adapters"])
def test_a_stage_that_does_not_fit_runs_layer_by_layer(place, monkeypatch, cause):
    models = pair(base().to(place))
    if cause == "too many weights":
        monkeypatch.setattr("dynquant_hf.train.joined.MOST_WEIGHTS", 2 * 64 * 96 - 1)
    for each in models if cause == "too many adapters" else ():
        torch.manual_seed(3)
        for name in "ab":
            each.add_adapter(name, lora(r=2, target_modules=["q_proj", "k_proj", "v_proj"], init_lora_weights=False))
        each.base_model.set_adapter(["default", "a", "b"])
    products, joined = calls(monkeypatch, frozen, "forward"), calls(monkeypatch, JoinedStage, "forward")
    check(models)
    assert products and joined


@native
def test_an_update_below_the_rounding_of_its_layer_is_not_lost(place):
    torch.manual_seed(0)
    layer, x = QuantLinear.from_linear(torch.nn.Linear(256, 256)).to(place), torch.randn(512, 256, device=place)
    a, b = torch.randn(4, 256, device=place), 1e-5 * torch.randn(256, 4, device=place)

    @torch.no_grad()
    def output(*adapters):
        kernels = frozen.kernels_for(layers := [Linear(layer, adapters)], x)
        stage = JoinedStage(None, layers, Precision(torch.bfloat16, torch.bfloat16), kernels, feeds=False)
        return stage.forward([x], stage.prepare(), stage.draw(x))[0].float()

    found, update = output(Adapter(a, b, 1.0, 0.0)) - output(), x @ a.T @ b.T
    assert update.std() < 2**-9 * output().std()
    assert float((found * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.05)


@native
def test_a_rotary_function_that_pairs_other_values_is_kept(place, monkeypatch):
    models, own = pair(base().to(place)), modeling_llama.apply_rotary_pos_emb
    check(models)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: own(q, k, cos, -sin))
    check(models)


@on_a_gpu
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("spare", [True, False])
def test_checkpoints_past_the_limit_wait_in_host_memory(monkeypatch, reentrant, spare):
    model = checkpointed(pair(base().cuda(), layer_replication=[[0, 2], [0, 2]]), reentrant)[0]
    step(model)
    expected, parked = step(model), calls(monkeypatch, host.HostCheckpoints, "_park")
    monkeypatch.setattr(host, "KEPT_BYTES", 1)
    monkeypatch.setattr(host, "PAGE_BYTES", 1024)
    if not spare:
        monkeypatch.setattr(host, "_limits", lambda: [2**20])
    assert_near(step(model), expected, 1e-5)
    assert len(parked) == 3 * spare
    (loss := model(**batch(device="cuda")).loss).backward()
    assert loss.grad_fn and not any(type(each) is host._Parked for each in gc.get_objects())


@on_a_gpu
def test_a_step_on_another_stream_whose_logits_are_held():
    expected = step(model := pair(base().cuda())[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        model.get_base_model().lm_head.register_forward_pre_hook(lambda *_: torch.cuda._sleep(10**8))
        assert_near(step(model), expected)


@native
def test_a_decorator_of_the_attention_is_kept(place, monkeypatch):
    attention = modeling_llama.LlamaAttention
    monkeypatch.setattr(attention, "forward", torch.autocast(place, enabled=False)(attention.forward))
    block = base().model.layers[0]
    assert rotary.attention_code(block, object()) is attention.forward


@on_a_gpu
def test_another_backend_gets_none_of_these_kernels(monkeypatch):
    monkeypatch.setenv("DYNQUANT_BACKEND", "reference")
    monkeypatch.setattr("dynquant_hf.kernels.cuda.training.TrainingKernels._tail", None)
    check(pair(base().cuda()), batch(lengths=(12, 12)))
