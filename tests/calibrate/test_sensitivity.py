import pytest
import torch
from transformers import AutoModelForCausalLM

from dynquant_hf import QuantExperts
from dynquant_hf.blocks.paths import FUSED, record_of
from dynquant_hf.calibrate import probe, text
from dynquant_hf.calibrate.recorder import JointRecorder
from dynquant_hf.calibrate.running import batches
from dynquant_hf.calibrate.text import sample_text
from dynquant_hf.plan.recipe import recipe_of
from tests.hf.test_architectures import small_config
from tests.models import load, reload, token_ids


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def record(layer, grad, *args):
    recorder = JointRecorder(layer)
    recorder.shape = (3, 200)
    with layer.register_forward_hook(recorder):
        layer(*args).backward(grad)
    return recorder.statistics(600)


def test_costs_have_the_row_and_column_totals_of_the_fisher_information():
    x, grad = normal(3, 200, 32).sign(), normal(3, 200, 16).sign()
    x[:, 0, :4] *= 100
    grad[:, 0] *= 0.1
    found = record(torch.nn.Linear(32, 16), grad, x)
    true = torch.einsum("btn,btk->nk", grad.square(), x.square()) / 600
    for dim in (0, 1):
        torch.testing.assert_close((found.outputs[:, None] * found.inputs).sum(dim), true.sum(dim), rtol=1e-4, atol=0)
    assert found.first_token == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize("position", [0, 7])
def test_one_wild_token_does_not_outweigh_the_rest(position):
    x, grad, layer = normal(3, 200, 32), normal(3, 200, 16), torch.nn.Linear(32, 16)
    calm = record(layer, grad, x)
    grad[1, position] *= 1000
    assert float(record(layer, grad, x).cost) == pytest.approx(float(calm.cost), rel=0.02)


def test_a_token_without_input_does_not_make_first_tokens_count_more():
    x, grad = normal(3, 200, 32).sign(), normal(3, 200, 16).sign()
    x[1, 0], grad[1, 0] = 0, 1000
    assert record(torch.nn.Linear(32, 16), grad, x).first_token == pytest.approx(2 / 3, rel=1e-4)


def test_each_expert_is_measured_on_its_own_tokens():
    x, experts = normal(600, 32), (torch.arange(600) % 2)[:, None]
    x[1::2, 5] *= 10
    found = record(QuantExperts.from_weights(normal(3, 16, 32)), normal(600, 1, 16), x, experts)
    assert found.inputs[1, 5] > 5 * found.inputs[0, 5]
    first, second, unused = found.outputs.view(3, 16).sum(1)
    assert second > first > unused > 0


def test_sampled_text_follows_its_generator_and_ignores_stop_tokens(checkpoint):
    model = reload(checkpoint())
    model.generation_config.eos_token_id = list(range(200))
    first, again, other = (sample_text(model, torch.Generator().manual_seed(seed), 4, 12) for seed in (0, 0, 1))
    assert first.shape == (4, 12) and len(first.unique()) > 24
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(("key_heads", "most"), [(1, 36), (4, 9)])
def test_long_text_is_written_with_a_bounded_cache(checkpoint, monkeypatch, key_heads, most):
    model, counts = reload(checkpoint(num_attention_heads=4, num_key_value_heads=key_heads)), []
    config = model.config
    one_head = 130 * config.num_hidden_layers * 2 * config.head_dim * model.dtype.itemsize
    monkeypatch.setattr(text, "_CACHE_SHARE", 0)
    monkeypatch.setattr(text, "_CACHE_BYTES", 36 * one_head)
    monkeypatch.setattr(text, "sample_text", lambda _, __, rows, length: counts.append(rows) or token_ids(rows, length))
    assert len(text.own_text(model, torch.Generator(), tokens=65 * 128)) == 72
    assert counts == [most] * (72 // most)


def test_batches_hold_every_sequence_unpadded():
    found = batches([torch.ones(length) for length in (4, 9, 4, 4, 30)], tokens=8)
    assert [tuple(each.shape) for each in found] == [(2, 4), (1, 4), (1, 9), (1, 30)]


def test_a_packed_model_writes_its_text_with_the_fused_step(checkpoint):
    model = load(checkpoint(), options={"calibration": None})
    sample_text(model, torch.Generator().manual_seed(0), 4, 12)
    assert record_of(model).last_call[0] == FUSED


def test_a_large_pass_scores_every_position(checkpoint, monkeypatch):
    monkeypatch.setattr("dynquant_hf.calibrate.part.LOGITS_AT_ONCE", 1)
    model, sequences = reload(checkpoint()), list(token_ids(16, 32))
    with monkeypatch.context() as patch:
        patch.setattr(type(model), "device", torch.device("cuda"))
        part = probe.reading(model, sequences)
    assert [len(batch["input_ids"]) for batch in part.batches] == [8, 8]
    outputs = part.run(part.batches[0])
    assert (outputs.stride, len(outputs.tensors[0])) == (1, 256)
    assert probe.reading(model, sequences).run(part.batches[0]).stride == 4


@pytest.mark.filterwarnings("error:.*probed")
def test_a_draft_with_no_float_parameter_is_probed(tmp_path):
    config = small_config("olmo", num_hidden_layers=1, max_position_embeddings=8)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert len(recipe_of(load(tmp_path)).findings.statistics) == 7
