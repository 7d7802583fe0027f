import pytest
import torch
from peft import get_peft_model, prepare_model_for_kbit_training
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.lora.adapters import adapt, lora, packed, twins
from tests.lora.training import ARGUMENTS, ROWS, losses, trainer_for
from tests.models import VOCABULARY, logits


def test_trainer_lowers_the_loss_as_on_the_dequantized_model_and_resumes(checkpoint, tmp_path):
    ours, dense = twins(packed(checkpoint()))
    found = losses(trainer_for(ours, tmp_path / "ours"))
    assert found[-1] < found[0] - 0.3
    assert found == pytest.approx(losses(trainer_for(dense, tmp_path / "dense")), abs=1e-3)
    resumed = adapt(packed(checkpoint()), size=0)
    trainer_for(resumed, tmp_path / "again").train(resume_from_checkpoint=tmp_path / "ours" / "checkpoint-2")
    torch.testing.assert_close(logits(resumed), logits(ours), atol=1e-3, rtol=0)


def test_trainer_refuses_a_packed_model_without_an_adapter(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="adapter"):
        trainer_for(packed(checkpoint()), tmp_path)


@pytest.mark.parametrize("packed_head", [False, True])
def test_a_qlora_script_runs_under_sft_trainer_and_resumes(checkpoint, tmp_path, packed_head):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    words = Tokenizer(models.WordLevel({str(index): index for index in range(VOCABULARY)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2")
    data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in ROWS])

    def trainer(folder):
        model = packed(checkpoint(), torch.bfloat16, backend="auto", quantize_embeddings=packed_head)
        torch.manual_seed(0)
        model = get_peft_model(prepare_model_for_kbit_training(model), lora())
        config = trl.SFTConfig(str(tmp_path / folder), bf16=True, **ARGUMENTS)
        return trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)

    found = losses(trainer("first"))
    assert found[-1] < found[0] - 0.3
    resumed = losses(trainer("second"), resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-2"))
    assert resumed == pytest.approx(found, abs=0.01)
