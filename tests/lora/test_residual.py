import pytest
import torch
from peft import IA3Config, PeftModel, get_peft_model

from dynquant_hf import init_lora_from_residual, merge_lora
from dynquant_hf.calibrate.running import ProbeError
from dynquant_hf.lora.residual import low_rank
from tests.lora.adapters import adapt, assert_near, gradients, lora, nudge, packed
from tests.models import amplify_mlp, logits, reload, tiny_model, token_ids

TEXT = token_ids(16, 32, seed=1)


def test_low_rank_is_close_to_the_weighted_optimum():
    torch.manual_seed(0)
    error, inputs, outputs = torch.randn(96, 64), torch.randn(200, 64) * torch.rand(64) ** 3, torch.rand(96) ** 4
    weights = (outputs / outputs.mean() + 0.1).sqrt()[:, None]
    left, right = low_rank(error, 8, inputs.T @ inputs, outputs)
    optimum = torch.linalg.svdvals(weights * error @ inputs.T)[8:].norm()
    assert (weights * (error - left @ right) @ inputs.T).norm() < 1.005 * optimum
    torch.testing.assert_close(left.norm(dim=0), torch.ones(8))


@pytest.mark.parametrize(
    ("family", "options", "calibration"),
    [("llama", {}, "auto"), ("llama", {"use_dora": True}, TEXT), ("gpt2", {"use_rslora": True}, None)],
    ids=["lora", "dora", "rslora"],
)
def test_the_divergence_falls_before_any_training(checkpoint, tmp_path, family, options, calibration):
    exact = logits(reload(checkpoint(family))).log_softmax(-1)

    def kl(model):
        return (exact.exp() * (exact - logits(model.eval()).log_softmax(-1))).sum()

    model = get_peft_model(packed(checkpoint(family), bits=3), lora(r=32, **options))
    before, state = kl(model), torch.get_rng_state()
    assert init_lora_from_residual(model, calibration=calibration) is model
    assert kl(model) < 0.75 * before and torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
    gradients(model)
    model.save_pretrained(tmp_path)
    assert_near(logits(PeftModel.from_pretrained(packed(checkpoint(family), bits=3), tmp_path)), logits(model))


def test_full_rank_gives_the_float_model_back(checkpoint):
    model = init_lora_from_residual(get_peft_model(packed(checkpoint()), lora(r=192)), calibration=None)
    assert_near(logits(model), logits(reload(checkpoint())), 1e-3)


def test_what_cannot_be_initialised_is_refused(checkpoint):
    with pytest.raises(ValueError, match=r"q_proj is already trained.*Load the model again and add a new adapter"):
        init_lora_from_residual(adapt(packed(checkpoint())))
    model = get_peft_model(packed(checkpoint()), lora())
    with pytest.raises(ValueError, match="not plain LoRA"):
        init_lora_from_residual(get_peft_model(packed(checkpoint()), IA3Config()))
    with pytest.raises(ValueError, match=r"needs the float checkpoint.*with base="):
        init_lora_from_residual(model, base=False)
    assert init_lora_from_residual(model, base=checkpoint(), calibration=None) is model


def test_a_merged_base_takes_the_default_start(checkpoint):
    merged = merge_lora(adapt(packed(checkpoint()), lora(target_modules=["q_proj"])), calibration=None)
    expected, model = logits(merged), get_peft_model(merged, lora())
    with pytest.raises(ValueError, match=r"an earlier merge.*Use the adapter's default start"):
        init_lora_from_residual(model)
    assert torch.equal(logits(model), expected)
    assert gradients(nudge(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_activations_that_overflow_need_another_dtype(tmp_path, dtype):
    original = tiny_model(num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    amplify_mlp(original, 1000)
    original.save_pretrained(tmp_path)
    with pytest.raises(ProbeError, match=r"not finite; try dtype=torch\.bfloat16 or torch\.float32"):
        init_lora_from_residual(get_peft_model(packed(tmp_path, torch.float16), lora()), calibration=TEXT[:4])
    with pytest.warns(UserWarning, match=r"not finite.*less accurate\. Pass calibration=None"):
        init_lora_from_residual(get_peft_model(packed(tmp_path, torch.float16), lora()))
    model = get_peft_model(packed(tmp_path, dtype), lora(r=32))
    before = torch.dist(logits(model), logits(original))
    assert torch.dist(logits(init_lora_from_residual(model, calibration=TEXT[:4])), logits(original)) < 0.8 * before
