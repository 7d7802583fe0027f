"""Tiny random models of many families: quantize, compare outputs, save, reload."""

import warnings

import pytest
import torch
import transformers
from transformers import AutoConfig

from dynquant_hf import QuantExperts, report
from tests.models import load, reload, token_ids
from tests.weights import relative_error

SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 128),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["n_layer", "n_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads", "n_head", "n_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 32),
    **dict.fromkeys(["pad_token_id", "decoder_start_token_id"], 0),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 20),
    "num_experts_per_tok": 2,
    "vocab_size": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "image_size": 16,
    "patch_size": 8,
}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
LATENT |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "head_dim": 16}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}

DECODERS = {
    **{
        family: {}
        for family in [
            *[
                "llama",
                "mistral",
                "qwen2",
                "qwen3",
                "gemma",
                "gemma2",
                "gemma3_text",
                "phi",
                "phi3",
                "olmo2",
                "granite",
            ],
            *["cohere", "starcoder2", "stablelm", "gpt2", "gpt_neox", "gpt_bigcode", "opt", "bloom", "falcon", "mpt"],
            *["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "granitemoeshared", "gpt_oss", "phimoe"],
            "mamba",
        ]
    },
    "gptj": {"rotary_dim": 16},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": MAMBA2 | {"attn_layer_indices": [1]},
    "qwen3_next": DELTA,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
OTHERS = [
    ("t5", "AutoModelForSeq2SeqLM"),
    ("bart", "AutoModelForSeq2SeqLM"),
    ("bert", "AutoModelForMaskedLM"),
    ("roberta", "AutoModelForTokenClassification"),
    ("distilbert", "AutoModelForSequenceClassification"),
    ("albert", "AutoModelForSequenceClassification"),
    ("modernbert", "AutoModelForMaskedLM"),
    ("deberta-v2", "AutoModel"),
    ("vit", "AutoModelForImageClassification"),
    ("siglip_vision_model", "AutoModel"),
    ("whisper", "AutoModelForSpeechSeq2Seq"),
    ("llava", "AutoModelForImageTextToText"),
    ("gemma3", "AutoModelForImageTextToText"),
]
# These random models magnify any change of their weights or activations, so their bounds are wider by a factor.
SENSITIVE = {"gemma2": 1.5, "gemma3_text": 1.5, "gemma3": 1.5, "olmo2": 1.5, "albert": 2.25, "phimoe": 2.5}
SENSITIVE["granitemoe"] = 1.5  # one token is on the brink of going to another expert


def small_config(family, **changes):
    defaults = AutoConfig.for_model(family).to_dict()
    return AutoConfig.for_model(family, **{name: value for name, value in SMALL.items() if name in defaults} | changes)


def config_for(family):
    if family in ("llava", "gemma3"):
        text, vision = ("llama", "clip_vision_model") if family == "llava" else ("gemma3_text", "siglip_vision_model")
        parts = {"text_config": small_config(text), "vision_config": small_config(vision)}
        return AutoConfig.for_model(family, **parts, image_token_index=2, mm_tokens_per_image=4)
    special = {"whisper": {"max_source_positions": 8, "num_mel_bins": 4, "begin_suppress_tokens": None}}
    return small_config(family, **DECODERS.get(family) or special.get(family, {}))


@torch.no_grad()
def output(model):
    generator, ids, config = torch.Generator().manual_seed(0), token_ids(), model.config
    inputs = {"input_ids": ids} if model.main_input_name == "input_ids" else {}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if model.main_input_name == "input_features":
        inputs["input_features"] = torch.randn(2, 4, 16, generator=generator)
    if model.main_input_name == "pixel_values" or hasattr(config, "vision_config"):
        inputs["pixel_values"] = torch.randn(2, 3, 16, 16, generator=generator)
        ids[:, :4] = 2
    return model(**inputs)[0]


@pytest.mark.parametrize(("family", "auto"), [(family, "AutoModelForCausalLM") for family in DECODERS] + OTHERS)
def test_family(family, auto, tmp_path):
    auto = getattr(transformers, auto)
    torch.manual_seed(0)
    original = auto.from_config(config_for(family)).eval()
    original.save_pretrained(tmp_path / "float")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = load(tmp_path / "float", auto, {"target_bits": 8.8, "quantize_embeddings": True})
    assert not [
        str(warning.message)
        for warning in said
        if "dynquant_hf" in warning.filename and "Conv" not in str(warning.message)
    ]
    listed = report(model)
    packed = sum(torch.Size(layer.shape).numel() for layer in listed.layers)
    assert packed > 0.6 * original.num_parameters(), listed
    if any(tensor.dim() == 3 and "experts" in name for name, tensor in original.named_parameters()):
        assert any(isinstance(module, QuantExperts) for module in model.modules())
    assert 0 < relative_error(output(model), output(original)) < 0.02 * SENSITIVE.get(family, 1)

    model.save_pretrained(tmp_path / "packed")
    again, info = reload(tmp_path / "packed", auto, output_loading_info=True)
    assert not any(info.values()), info
    assert torch.equal(output(again), output(model))

    # The reference backend rounds no activations, so what remains is the error of the weights.
    exact = output(load(tmp_path / "packed", auto, {"backend": "reference"}))
    assert relative_error(exact, output(original)) < 0.013 * SENSITIVE.get(family, 1)

    again.dequantize().save_pretrained(tmp_path / "unpacked")
    assert relative_error(output(reload(tmp_path / "unpacked", auto)), exact) < 1e-5
