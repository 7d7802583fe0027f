"""TRL sets `disable_compile` for every rollout, which must not turn the fused step off. The user's own setting does."""

import pytest
from peft import LoraConfig

from dynquant_hf.generate.stretch import Stretch
from tests.generate.running import generate, prompt
from tests.models import load, word_tokenizer


@pytest.mark.parametrize("turned_off", [False, True])
def test_grpo_rollouts_take_the_fused_step(checkpoint, tmp_path, monkeypatch, turned_off):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, steps, tokenizer = load(checkpoint(), options={"calibration": None}), [], word_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token = "w2"
    model.generation_config.disable_compile = turned_off
    monkeypatch.setattr(Stretch, "release", lambda stretch: steps.append(stretch.taken))

    def reward(completions, **_):
        generate(model, prompt(model), 2, min_new_tokens=2, disable_compile=True)
        return [float(index) for index in range(len(completions))]

    config = trl.GRPOConfig(
        str(tmp_path),
        max_steps=2,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=4,
        generation_kwargs={"min_new_tokens": 4},
        use_cpu=True,
        save_strategy="no",
    )
    data, adapter = datasets.Dataset.from_dict({"prompt": ["w5 w6 w7"] * 2}), LoraConfig(target_modules="all-linear")
    trl.GRPOTrainer(model, reward, config, data, processing_class=tokenizer, peft_config=adapter).train()
    assert steps == ([] if turned_off else [3, 3])
