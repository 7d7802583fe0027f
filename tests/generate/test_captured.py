"""On a GPU, a model that the fused step does not know has its own forward pass captured."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq

from dynquant_hf import report
from tests.generate.running import check, decoder, errors, forced, generate, pack, prompt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CAPTURED = "captured forward"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "phi": {},
    "bloom": {},
    "falcon": {},
    "cohere2": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "olmo2": {},
    "helium": {"head_dim": 16},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_matches_the_plain_path(family):
    model = decoder(family, "cuda", torch.float16, **FAMILIES[family])
    path = CAPTURED if model._can_compile_fullgraph else "plain forward"
    for batch in (1, 3):
        check(model, prompt(model, batch), 12, path, tolerance=0.02, quantile=0.8 if "moe" in family else 1.0)


@pytest.mark.parametrize("family", ["gpt2", "qwen2_moe"])
def test_trellis_layers_are_captured(family):
    model = decoder(family, "cuda", torch.float16, streams=True, **FAMILIES[family])
    path = CAPTURED if model._can_compile_fullgraph else "plain forward"
    for batch in (1, 3):
        check(model, prompt(model, batch), 6, path, tolerance=0.02, quantile=0.8 if "moe" in family else 1.0)


def test_an_encoder_decoder():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    config = AutoConfig.for_model("t5", decoder_start_token_id=0, eos_token_id=None, **sizes)
    model = pack(AutoModelForSeq2SeqLM.from_config(config)).cuda()
    check(model, path=CAPTURED, tolerance=0.02)


def test_a_speech_model():
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 2), ("ffn_dim", 96), ("attention_heads", 4)]
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    others = {"vocab_size": 256, "d_model": 64, "max_source_positions": 8, "begin_suppress_tokens": None}
    model = pack(
        AutoModelForSpeechSeq2Seq.from_config(AutoConfig.for_model("whisper", **sizes | tokens | others))
    ).cuda()
    inputs = {"input_features": torch.randn(2, 80, 16, device="cuda")}
    found = model.generate(**inputs, max_new_tokens=10, min_new_tokens=10)
    assert report(model).generation.startswith(CAPTURED) and "last call" not in report(model).generation
    assert torch.equal(found, model.generate(**inputs, max_new_tokens=10, min_new_tokens=10, disable_compile=True))


class Waiting(torch.nn.Module):
    def forward(self, x):
        return x.relu() * (1 if x.sum().item() else 0)


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.relu() * (1 + self.calls / 50)


@pytest.mark.parametrize(("kind", "reason"), [(Waiting, "capturing its forward pass raised"), (Counting, "a replay")])
def test_a_forward_pass_that_needs_python_stays_plain(kind, reason):
    model = decoder(device="cuda")
    model.model.layers[1].mlp.act_fn = kind()
    result = generate(model, prompt(model))
    assert report(model).generation.startswith("plain forward") and reason in report(model).generation
    assert kind is Counting or errors(result, forced(model, prompt(model), result)).max() < 1e-5
    assert torch.rand(4, device="cuda").isfinite().all()
    check(decoder(device="cuda", hidden_act="relu"), path=CAPTURED)


def test_a_batch_too_large_for_the_fused_step_is_captured():
    model = decoder("mixtral", "cuda", torch.float16, num_local_experts=4)
    inputs = prompt(model, 12)
    result = generate(model, inputs)
    assert "the last call took the captured forward" in report(model).generation
    assert errors(result, forced(model, inputs, result)).median() < 0.02


def test_calls_do_not_pile_up_memory():
    for model in (decoder(device="cuda"), decoder(device="cuda", hidden_act="relu")):
        sizes = []
        for _ in range(6):
            generate(model, prompt(model))
            sizes.append(torch.cuda.memory_reserved())
        assert sizes[-1] <= sizes[1]
