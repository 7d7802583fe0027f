"""Fused blocks under TRL, and inside models that are more than a language model."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSequenceClassification

from dynquant_hf import report
from tests.generate.running import SIZES, pack
from tests.generate.test_families import ROUTED
from tests.lora.training import ARGUMENTS, losses
from tests.models import token_ids, word_tokenizer
from tests.train.stepping import FUSED, base, batch, check, checkpointed, pair


@pytest.mark.filterwarnings("error:The loss depends on outputs")
@pytest.mark.parametrize("batches", [{}, {"padding_free": True, "max_length": None}, {"packing": True}], ids=str)
def test_sft_trainer_follows_the_stock_curve(tmp_path, batches):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [{"input_ids": ids[: 4 + 3 * index].tolist()} for index, ids in enumerate(token_ids(4))]
    tokenizer = word_tokenizer()
    tokenizer.pad_token, tokenizer.eos_token = "w0", "w2"

    def curve(model):
        options = ARGUMENTS | {"bf16": False, "max_length": 24, "save_strategy": "no"} | batches
        data = datasets.Dataset.from_list(rows)
        return losses(trl.SFTTrainer(model, trl.SFTConfig(tmp_path, **options), None, data, None, tokenizer))

    ours, stock = map(curve, models := pair())
    assert ours == pytest.approx(stock, abs=2e-3) and ours[-1] < ours[0]
    assert report(models[0]).training == FUSED


def test_a_classifier():
    torch.manual_seed(0)
    model = pack(AutoModelForSequenceClassification.from_config(AutoConfig.for_model("llama", **copy.deepcopy(SIZES))))
    ours, stock = pair(model, task_type="SEQ_CLS")
    inputs = batch() | {"labels": torch.tensor([0, 1, 0])}
    inputs["input_ids"] *= inputs["attention_mask"]
    for each in (ours, stock):
        each(**inputs).loss.backward()
    found, expected = (
        {name: it.grad for name, it in each.named_parameters() if it.requires_grad} for each in (ours, stock)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert report(ours).training == FUSED


def test_the_decoder_of_a_vision_language_model():
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 4}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "smolvlm", text_config=SIZES | {"model_type": "llama"}, vision_config=tower, image_token_id=255, pad_token_id=0
    )
    inputs = batch(lengths=(12, 7)) | {"pixel_values": torch.randn(2, 1, 3, 16, 16)}
    inputs["input_ids"].clamp_(max=254)[:, 1:5] = 255
    check(pair(pack(AutoModelForImageTextToText.from_config(config))), inputs)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("family", ROUTED)
def test_adapters_on_experts_inside_fused_blocks(device, family):
    models = pair(base(family).to(device), target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    assert any(".experts." in name and each.requires_grad for name, each in models[0].named_parameters())
    check(models)
    check(checkpointed(models))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("family", ROUTED)
@pytest.mark.parametrize("in_config", [False, True])
def test_the_balancing_loss_of_a_mixture(device, family, in_config):
    """TRL asks for it by default."""
    models = pair(base(family).to(device), target_parameters=["experts.gate_up_proj"])
    if "router_logits" not in models[1].get_decoder().can_record_outputs:
        pytest.skip("this transformers does not record them for this family")
    for each in models:
        each.get_base_model().router_aux_loss_coef, each.config.output_router_logits = 5.0, in_config
    inputs = batch(device=device) | ({} if in_config else {"output_router_logits": True})
    check(models, inputs)
    check(checkpointed(models), inputs)
    found, expected = (each(**inputs).router_logits for each in models)
    assert expected
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
