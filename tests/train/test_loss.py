"""The loss equals transformers' own, and keeps no copy of the logits."""

from functools import partial

import pytest
import torch
from transformers import Trainer, TrainingArguments
from transformers.loss.loss_utils import ForCausalLMLoss

from dynquant_hf.train.loss import causal_loss, kernels_of
from tests.lora.adapters import assert_near
from tests.train.stepping import base, batch, pair

LABELS = batch()["labels"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_items_in_batch": 50}, {"num_items_in_batch": torch.tensor(9), "shift_labels": LABELS, "other": 1}],
)
def test_it_is_transformers_loss(device, monkeypatch, dtype, options):
    monkeypatch.setattr("dynquant_hf.train.loss.PIECE", 5 * 256)
    logits = (4 * torch.randn(3, 12, 256, generator=torch.Generator().manual_seed(0))).to(device, dtype)
    results = []
    for function in (partial(causal_loss, kernels=kernels_of(base().to(device))), ForCausalLMLoss):
        loss = function(logits.requires_grad_(), LABELS, 256, **options)
        results.append({"loss": loss.detach(), "grad": torch.autograd.grad(loss * 1024, logits)[0]})
    assert results[0]["loss"].dtype == torch.float32
    assert_near(*results, 1e-5 + torch.finfo(dtype).eps / 2)


def test_a_batch_without_labels_gives_no_gradient():
    logits = torch.ones(1, 4, 8, requires_grad=True)
    causal_loss(logits, torch.full((1, 4), -100), 8).backward()
    assert not logits.grad.any()


def test_labels_of_another_length_are_refused():
    with pytest.raises(ValueError, match="logits for 4 positions, but labels for 5"):
        causal_loss(torch.ones(1, 4, 8), torch.ones(1, 5, dtype=torch.long), 8)


def test_the_logits_are_not_copied(device):
    """The kernels of a device that ask for writable memory would end the sharing."""
    model, saved = pair(base().to(device), use_dora=True)[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        output = model(**{name: each.to(device) for name, each in batch().items()})
    wide = [each for each in saved if each.shape[-2:] in ((36, 256), (12, 256))]
    assert [torch._C._data_address(each) for each in wide] == [torch._C._data_address(output.logits)]
    assert model.get_base_model().loss_function is ForCausalLMLoss


@pytest.mark.parametrize("is_held", [False, True])
def test_the_gradient_takes_the_memory_of_logits_that_nobody_holds(device, is_held):
    logits = torch.randn(3, 12, 256, device=device, requires_grad=True) * 1
    before, address, seen = logits.detach().clone(), logits.data_ptr(), []
    logits.register_hook(lambda grad: seen.append(grad.data_ptr()))
    loss = causal_loss(logits, LABELS, 256, kernels=kernels_of(base().to(device)))
    logits = logits if is_held else None
    loss.backward()
    assert (seen != [address] and torch.equal(logits, before)) if is_held else seen == [address]


def test_the_logits_may_be_changed_before_the_backward_pass(device):
    def gradients(model):
        output = model(**{name: each.to(device) for name, each in batch().items()})
        output.logits.div_(3)
        output.loss.backward()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

    assert_near(*map(gradients, pair(base().to(device))))


@pytest.mark.parametrize("reader", [None, "caller", "smoother", "function", "another model"])
def test_mixed_precision_copies_the_logits_only_for_a_reader(tmp_path, monkeypatch, reader):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # which undoes what TrainingArguments sets
    model, seen = pair()[reader == "another model"], []
    model.register_forward_hook(lambda *call: seen.append(call[2].logits.dtype))
    arguments = TrainingArguments(
        tmp_path, bf16=True, use_cpu=True, label_smoothing_factor=0.1 * (reader == "smoother")
    )
    function = (lambda outputs, *_, **__: outputs.logits.sum()) if reader == "function" else None
    trainer = Trainer(model, arguments, compute_loss_func=function)
    prepared = trainer.accelerator.prepare(model)
    trainer.compute_loss(prepared, batch(), return_outputs=reader == "caller")
    prepared(**batch())
    assert seen == [torch.float32 if reader else torch.bfloat16, torch.float32]


def test_a_loss_function_of_the_users_own_is_kept():
    model = pair()[0]
    model.get_base_model().loss_function = lambda **_: torch.tensor(7.0)
    assert model(**batch()).loss == 7
