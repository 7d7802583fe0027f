"""Every family that the fused step covers, and look-alikes that it must refuse."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from dynquant_hf import report
from tests.generate.running import SIZES, adapted, check, decoder, errors, forced, generate, pack, prompt

WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "yarn", "factor": 2.0}},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **WINDOWS},
    "qwen3": {"head_dim": 32},
    "gemma": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0, "attention": "eager"}
    | WINDOWS,
    "gemma3_text": {"head_dim": 32, **WINDOWS},
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 7},
    "granite": GRANITE,
    "smollm3": {"no_rope_layers": [1, 0]},
    "mixtral": {"num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "mlp_only_layers": [1]},
    "granitemoe": {"num_local_experts": 4, **GRANITE},
}
ROUTED = ("mixtral", "qwen3_moe", "granitemoe")


class Definition:
    """Runs each operation by its definition."""

    overlaps = False

    def __init__(self, operations, device, steps):
        self.start, self.join = lambda step: [operation.run(step) for operation in operations], lambda: None


@pytest.fixture
def exact(monkeypatch):
    """With no rounding on either side, the least difference of structure shows."""
    monkeypatch.setattr("dynquant_hf.generate.fused.CpuStep", Definition)
    for layer in ("linear", "experts"):
        monkeypatch.setattr(f"dynquant_hf.nn.{layer}.needs_exact", lambda *_: True)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_description_is_exact(exact, family):
    check(adapted(decoder(family, **FAMILIES[family])), tolerance=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_matches_the_plain_path(device, family):
    model = decoder(family, device, embeddings=len(family) % 2, **FAMILIES[family])
    quantile = 0.7 if family in ROUTED else 1.0  # rounding sends a few tokens to another expert
    check(model, prompt(model, 1, padded=False), quantile=quantile)
    model = adapted(model)
    for batch in (2, 4):
        check(model, prompt(model, batch), quantile=quantile)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.mul_(0.7)
    check(model, quantile=quantile)


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.float32), ("qwen3", torch.bfloat16), ("qwen3_moe", torch.float32)]
)
def test_trellis_layers_among_affine_ones(device, family, dtype):
    model = decoder(family, device, dtype, streams=True, **FAMILIES[family])
    limits = {"quantile": 0.7 if family in ROUTED else 1.0, "tolerance": 0.06}
    check(model, prompt(model, 1, padded=False), **limits)
    model = adapted(model)
    for batch in (2, 5 if family in ROUTED else 20):  # a GPU's fused step takes only so many routed tokens
        check(model, prompt(model, batch), steps=4, **limits)


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_the_description_of_trellis_layers_is_exact(exact, family):
    check(adapted(decoder(family, streams=True, **FAMILIES[family])), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("batch", [1, 20])
def test_half_precision(device, dtype, batch):
    model = adapted(decoder("qwen3", device, dtype, head_dim=32))
    check(model, prompt(model, batch), steps=4, tolerance=0.06)


@pytest.mark.parametrize("padded", [False, True])
def test_longrope_switches_where_the_model_does(exact, padded):
    rope = LONGROPE | {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 16}
    model = decoder("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    inputs = prompt(model, padded=padded)
    check(model, inputs, steps=10, tolerance=1e-4)
    result = generate(model, inputs, 16)
    assert errors(result, forced(model, inputs, result)).max() < 1e-4


def test_a_dynamic_rotary_embedding_ends_on_the_plain_path(exact):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = decoder(rope_parameters=rope, max_position_embeddings=16)
    check(model, steps=6, tolerance=1e-4)
    found, wanted = (generate(model, prompt(model), 16, disable_compile=off) for off in (False, True))
    torch.testing.assert_close(found.logits, wanted.logits, atol=1e-4, rtol=1e-4)


VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
IMAGE, GRID = torch.linspace(-1, 1, 768).sin().view(1, 3, 16, 16), torch.tensor([[1, 4, 4]])
VISION_MODELS = {
    "smolvlm": ({"vision_config": VISION, "scale_factor": 2, "pad_token_id": 0}, {}, {"pixel_values": IMAGE[None]}),
    "gemma3": (
        {"vision_config": VISION, "mm_tokens_per_image": 4},
        {"head_dim": 32} | WINDOWS,
        {"pixel_values": IMAGE},
    ),
    "qwen2_vl": (
        {"vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}},
        MROPE,
        {"pixel_values": IMAGE.view(16, 48).repeat(1, 2), "image_grid_thw": GRID},
    ),
}


@pytest.mark.parametrize("family", VISION_MODELS)
def test_the_text_decoder_of_a_vision_model(device, family, request):
    if device == "cpu":
        request.getfixturevalue("exact")
    outer, text, images = VISION_MODELS[family]
    token = {"image_token_index" if family == "gemma3" else "image_token_id": 255}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=SIZES | text, **outer | token)
    model = pack(AutoModelForImageTextToText.from_config(config)).to(device)
    ids = torch.tensor([[5, 255, 255, 255, 255, 9, 11]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | images
    if family != "smolvlm":
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == 255).long()
    inputs = {name: value.to(device) for name, value in inputs.items()}
    check(model, inputs, tolerance=1e-4 if device == "cpu" else 0.03, suppress_tokens=[255])


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("helium", {"head_dim": 16}, "differs from its own forward pass by .* in the keys of block 0"),
        ("ernie4_5", {"head_dim": 16}, "differs from its own forward pass by .* in the keys of block 0"),
        ("cohere", {}, "logit_scale"),
        ("olmo", {"clip_qkv": 100.0}, "not a plain RMSNorm"),
        ("olmo2", {}, "has no input_layernorm"),
        ("ministral3", {"head_dim": 16}, "rope_parameters"),
        ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 32}, "shared_expert"),
        ("llama", {"hidden_act": "relu"}, "activation ReLU"),
        ("llama", {"hidden_act": "gelu"}, "activation GELU"),
        ("llama", {"head_dim": 12}, "12 dimensions"),
    ],
)
def test_a_look_alike_is_refused_with_the_reason(family, changes, reason):
    model = decoder(family, **changes)
    found, wanted = (generate(model, prompt(model), 3, disable_compile=off) for off in (False, True))
    assert all(map(torch.equal, found.logits, wanted.logits))
    assert re.match(f"plain forward, because .*{reason}", report(model).generation), report(model).generation
