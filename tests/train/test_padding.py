"""Padding is skipped, unless the loss reads it."""

import pytest
import torch

from dynquant_hf import report
from dynquant_hf.train import frozen
from tests.lora.adapters import assert_near
from tests.train.stepping import base, batch, check, pair, step


@pytest.fixture
def rows(monkeypatch):
    """The numbers of tokens that products have had."""
    seen, product = set(), frozen.forward

    def noting(layer, x):
        seen.add(len(x))
        return product(layer, x)

    monkeypatch.setattr(frozen, "forward", noting)
    return seen


def warmed(rows, attention=None):
    models = pair(base(attention=attention))
    step(models[0])  # which compares a block, and shows that the loss leaves the padding out
    rows.clear()
    return models


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("left", [False, True])
def test_products_run_on_real_tokens(rows, attention, left):
    models, inputs = warmed(rows, attention), batch(left=left)
    inputs["labels"][inputs["attention_mask"].cumsum(1) == 1] = -100
    check(models, inputs)
    assert rows == {12 + 7 + 3}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("label", ["at padding", "behind padding", "shifted"])
def test_padding_that_a_label_reads_is_computed(rows, attention, label):
    models, inputs = warmed(rows, attention), batch(left=label == "behind padding")
    if label != "behind padding":
        inputs["labels" if label == "at padding" else "shift_labels"] = inputs["input_ids"]
    check(models, inputs)
    assert rows == {3 * 12}


@pytest.mark.parametrize(
    ("family", "left", "masked"), [("llama", False, 0), ("llama", True, 2), ("gemma3_text", False, 1)]
)
def test_attention_gets_no_mask_that_only_hides_the_future(device, monkeypatch, family, left, masked):
    """One of Gemma's two blocks has a window that is shorter than the longest row."""
    models, inputs, masks = pair(base(family, attention="sdpa").to(device)), batch(left=left), []
    inputs["labels"][inputs["attention_mask"].cumsum(1) == 1] = -100
    check(models, inputs)
    check(models, inputs, tolerance=0.2, autocast=torch.bfloat16)
    attend = torch.nn.functional.scaled_dot_product_attention

    def noting(*args, attn_mask, **kwargs):
        masks.append(attn_mask is not None)
        return attend(*args, attn_mask=attn_mask, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    step(models[0], inputs, autocast=torch.bfloat16)
    assert (len(masks), sum(masks)) == (2, masked)
    step(models[0], inputs)  # a GPU has no flash attention in float32
    assert sum(masks[2:]) == (masked if device == "cpu" else 2)


def gradients_of_own_loss(model, positions=...):
    model.zero_grad()
    model(**batch() | {"labels": None}).logits[positions].square().mean().backward()
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.filterwarnings("error")
def test_a_loss_of_the_users_own_that_reads_padding_gets_it():
    models = pair()
    (0 * models[0](**batch()).loss).backward()  # shows nothing, like a step of GRPO with equal rewards
    for _ in range(2):
        assert_near(*map(gradients_of_own_loss, models))
    assert "padding computed" in report(models[0]).training


def test_a_loss_that_begins_to_read_padding_is_noticed(rows):
    models = warmed(rows)
    with pytest.warns(UserWarning, match="now depends on outputs where attention_mask is 0"):
        gradients_of_own_loss(models[0])
    assert_near(*map(gradients_of_own_loss, models))


@pytest.mark.filterwarnings("error")
def test_a_loss_of_the_users_own_that_leaves_padding_out_still_skips_it(rows):
    assert_near(*(gradients_of_own_loss(each, batch()["attention_mask"] == 1) for each in warmed(rows)))
    assert rows == {12 + 7 + 3}


@pytest.mark.parametrize("frozen_adapter", [False, True])
def test_a_call_that_no_gradient_will_reach_computes_padding(rows, frozen_adapter):
    models = [each.requires_grad_(False) if frozen_adapter else each for each in warmed(rows)]
    with torch.set_grad_enabled(frozen_adapter):
        assert_near(*(each(**batch()).logits for each in models))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_mask_may_be_on_another_device():
    model, inputs = pair(base().cuda())[0], batch()
    expected = step(model)["loss"]
    assert_near(model(**inputs | {"input_ids": inputs["input_ids"].cuda()}).loss.detach(), expected)


@pytest.mark.filterwarnings("error")
def test_an_overflow_is_not_taken_for_such_a_loss(rows):
    model = warmed(rows)[0]
    (model(**batch()).loss * torch.inf).backward()
    assert report(model).training == "fused blocks"


def test_packed_sequences_do_not_see_each_other():
    ids, positions = batch()["input_ids"][:1], torch.tensor([[*range(5), *range(7)]])
    inputs = {"input_ids": ids, "position_ids": positions, "labels": ids, "use_cache": False}
    check(models := pair(), inputs)
    assert_near(models[0](**inputs).logits[:, 5:], models[0](input_ids=ids[:, 5:]).logits)


def test_a_cache_is_filled_and_read(rows):
    def last_logits(model):
        ids, mask = batch(left=True)["input_ids"], batch(left=True)["attention_mask"]
        cache = model(input_ids=ids[:, :10], attention_mask=mask[:, :10], use_cache=True).past_key_values
        return model(input_ids=ids[:, 10:], attention_mask=mask, past_key_values=cache).logits

    assert_near(*map(last_logits, warmed(rows)))
