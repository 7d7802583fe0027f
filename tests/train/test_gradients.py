"""Fused blocks give the loss and gradients of stock PEFT on the dequantized model."""

import pytest
import torch
from torch import nn

from dynquant_hf import QuantLinear
from tests.generate.test_families import FAMILIES, ROUTED
from tests.lora.adapters import assert_near, lora, nudge
from tests.train.stepping import LINEAR, base, batch, check, checkpointed, pair, step

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("dynquant_hf.train.block.PIECE", 5 * 96)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(place, family, monkeypatch):
    models = pair(base(family, streams=len(family) % 2).to(place))
    check(models)
    check(checkpointed(models, reentrant=True), batch(lengths=(12, 12)))
    check(checkpointed(models))
    monkeypatch.setattr("dynquant_hf.train.block.PIECE", 5 * 96)
    check(models)


def distance(found, expected):
    found, expected = (
        torch.cat([each[name].flatten() for name in expected if "lora" in name]) for each in (found, expected)
    )
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("family", [each for each in FAMILIES if each not in ROUTED])
def test_sixteen_bits_are_as_near_to_float32_as_with_stock_peft(place, family, monkeypatch):
    """Mixtures are left out, since rounding sends tokens to other experts."""
    monkeypatch.setattr("dynquant_hf.train.stage.has_fast_bfloat16", lambda _: True)
    exact = step(pair(base(family).to(place))[1])
    cases = [(torch.float16, torch.float16), (torch.float32, torch.bfloat16)]
    for dtype, autocast in cases + [(torch.float16, None), (torch.bfloat16, None)] * (family == "llama"):
        models = checkpointed(pair(base(family).to(place, dtype)))
        ours, stock = (distance(step(each, autocast=autocast), exact) for each in models)
        assert ours < 2.5 * stock < 0.5
        check(models, tolerance=0.5, autocast=autocast)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_dropout_draws_what_stock_peft_draws(place, small_pieces, reentrant, rate):
    if place == "cuda":
        pytest.skip("torch's dropout has a kernel of its own there, with other draws")
    models = pair(lora_dropout=rate)
    models = models if reentrant is None else checkpointed(models, reentrant)
    found, expected = (step(each, batch(lengths=(12, 12))) for each in models)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(found["loss"], step(models[0].eval(), batch(lengths=(12, 12)))["loss"])


def test_dropout_is_the_same_with_and_without_checkpointing(place, small_pieces):
    model = pair(base().to(place), lora_dropout=0.3)[0]
    step(model)  # which computes the padding
    expected = step(model)
    for reentrant in (False, True):
        assert_near(step(checkpointed([model], reentrant)[0]), expected)


def test_with_dropout_the_gradients_are_those_of_the_definition(place, small_pieces):
    """A backward pass that is itself differentiated takes ordinary operations."""
    model = pair(base(attention="eager").to(place), lora_dropout=0.3)[0]
    model.get_base_model().model.layers[0].self_attn.k_proj.lora_dropout["default"].p = 0.0
    trained = [each for each in model.parameters() if each.requires_grad]
    loss = checkpointed([model])[0](**batch(device=place)).loss
    found = [torch.autograd.grad(loss, trained, retain_graph=True, create_graph=again) for again in (False, True)]
    assert_near(*({index: grad.detach() for index, grad in enumerate(each)} for each in found))


def test_an_adapter_that_changes_before_the_backward_pass_is_noticed():
    loss = (model := pair()[0])(**batch()).loss
    nudge(model)
    with pytest.warns(UserWarning, match=r"was written to.*optimizer\.step\(\) after backward"):
        loss.backward()


@pytest.mark.filterwarnings("error:A LoRA adapter was written to")
def test_an_optimizer_step_after_the_backward_pass_is_followed():
    for model in (models := pair()):
        step(model)
        torch.optim.SGD(model.parameters(), 1e-3).step()
    check(models)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"down_proj": 5}},
        {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
        {"target_modules": ["gate_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "o_proj", "lm_head"]},
        {"layer_replication": [[0, 2], [1, 2]]},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_options_of_lora(place, small_pieces, options):
    models = pair(base().to(place), **options)
    check(models)
    check(checkpointed(models))


def test_several_adapters_and_none(place):
    models = pair(base().to(place))
    for each in models:
        torch.manual_seed(3)
        each.add_adapter("other", lora(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
        each.base_model.set_adapter(["default", "other"])
    check(models)
    for each in models:
        each.set_requires_grad("default", False)
    check(models)
    with torch.no_grad(), models[0].disable_adapter(), models[1].disable_adapter():
        assert_near(*(each(**batch(device=place)).loss for each in models))


@pytest.mark.parametrize("rank", [4, 32])
def test_an_untrained_policy_equals_its_reference_pass(place, rank):
    """DPO and KTO start from that."""
    model = pair(base().to(place, torch.bfloat16), init_lora_weights=True, r=rank)[0]
    policy = model(**batch(device=place)).logits
    with torch.no_grad(), model.disable_adapter():
        assert torch.equal(model(**batch(device=place)).logits, policy)


@pytest.mark.filterwarnings("ignore:Packed layers whose weights")
def test_layers_that_are_float(place):
    model = base().to(place)
    model.model.layers[0].mlp.up_proj.become_float()
    with torch.no_grad():
        model.model.layers[1].self_attn.k_proj.weight.mul_(1.5)
    assert {type(each) for each in model.model.layers[0].mlp.children()} > {nn.Linear, QuantLinear}
    check(pair(model, target_modules=LINEAR))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_second_derivative_and_a_second_backward_pass(place, small_pieces, checkpointing):
    def derivatives(model):
        trained = [each for each in model.parameters() if each.requires_grad]
        loss = model(**batch(device=place)).loss
        once = torch.autograd.grad(loss, trained, retain_graph=True)
        again = torch.autograd.grad(loss, trained, create_graph=True)
        return dict(enumerate(once + again + torch.autograd.grad(sum(each.square().sum() for each in again), trained)))

    models = pair(base("qwen3", attention="eager").to(place))
    assert_near(*map(derivatives, checkpointed(models) if checkpointing else models), 1e-3)
