"""A decoder's settings as llama.cpp reads them. Whatever llama.cpp would compute differently is refused."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.interop.gguf.library import Unwritable

#: llama.cpp's name for each type of decoder.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "phi3": "phi3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "smollm3": "smollm3",
}
# These only put an image's features among the tokens' embeddings, so on text they are their decoders.
_WITH_VISION = ("gemma3", "idefics3", "llava", "mistral3", "smolvlm")
# llama.cpp fixes which of Gemma's layers attend to the whole context, and at which depth the query's scale differs.
_GLOBAL_EVERY, _OWN_SCALE_DEPTH = {"gemma2": 2, "gemma3": 6}, {"gemma2": 46, "gemma3": 62}


@dataclass
class Architecture:
    name: str
    config: Any  # of the decoder
    decoder: Any
    head_size: int
    #: By their keys after the architecture's name.
    settings: dict[str, int | float | str] = field(default_factory=dict)
    #: What each rotary frequency is divided by, by the names of the tensors.
    factors: dict[str, Tensor] = field(default_factory=dict)
    #: What queries must be multiplied by, where llama.cpp's scale of attention is not the model's.
    query_scale: float = 1.0
    #: What the file leaves out, to be said once nothing is refused.
    notes: list[str] = field(default_factory=list)

    @property
    def is_gemma(self) -> bool:
        return self.name in _GLOBAL_EVERY

    def need(self, holds: object, what: str) -> None:
        if not holds:
            raise Unwritable(
                f"This model cannot be written as GGUF: it has {what}, which llama.cpp's {self.name} does not."
            )

    def warn(self) -> None:
        for note in self.notes:
            warnings.warn(note, stacklevel=1)


def describe(model: PreTrainedModel) -> Architecture:
    config, kind = model.config.get_text_config(), model.config.model_type
    name = ARCHITECTURES.get(config.model_type) if kind in (*ARCHITECTURES, *_WITH_VISION) else None
    is_stock = type(model).__module__.startswith("transformers.models.")
    if name is None or not is_stock or not model.can_generate():
        raise Unwritable(
            f"This {type(model).__name__} ({kind}) cannot be written as GGUF. That needs transformers' own causal "
            f"language model of one of these types: {', '.join(ARCHITECTURES)}."
        )
    decoder = next(
        each for each in model.modules() if getattr(each, "config", None) is config and hasattr(each, "norm")
    )
    found = Architecture(name, config, decoder, decoder.layers[0].self_attn.head_dim)
    if kind in _WITH_VISION:
        found.notes.append(
            f"The GGUF file holds only the text decoder of this {type(model).__name__}: it reads no images."
        )
    _add_sizes(found)
    _add_rope(found)
    (_add_gemma if found.is_gemma else _limit_context)(found)
    if name.startswith("granite"):
        found.settings |= {
            "attention.scale": float(config.attention_multiplier),
            "embedding_scale": float(config.embedding_multiplier),
            "residual_scale": float(config.residual_multiplier),
            "logit_scale": float(config.logits_scaling),
        }
    if name == "smollm3":
        usual = [bool((index + 1) % 4) for index in range(len(decoder.layers))]
        found.need([bool(each.self_attn.use_rope) for each in decoder.layers] == usual, "other no_rope_layers")
    return found


def _add_sizes(found: Architecture) -> None:
    config, size = found.config, found.head_size
    activation = config.hidden_activation if found.is_gemma else config.hidden_act
    found.need(activation in (("gelu_pytorch_tanh",) if found.is_gemma else ("silu", "swish")), f"{activation=}")
    if found.name in ("qwen2", "phi3"):
        found.need(size * config.num_attention_heads == config.hidden_size, f"head_dim={size}")
    found.settings |= {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": len(found.decoder.layers),
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    if config.model_type in ("mixtral", "granitemoe", "qwen3_moe"):
        found.settings |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
    if found.name == "qwen3moe":
        found.need(config.norm_topk_prob, "norm_topk_prob=False")
        found.need(all(hasattr(each.mlp, "experts") for each in found.decoder.layers), "layers without experts")
        found.settings["expert_feed_forward_length"] = config.moe_intermediate_size


def _add_rope(found: Architecture) -> None:
    config, rope = found.config, found.config.rope_parameters
    if found.name == "gemma3":
        local, rope = rope["sliding_attention"], rope["full_attention"]
        found.need(local["rope_type"] == "default", "rope scaling in its sliding layers")
        found.settings["rope.freq_base_swa"] = float(local["rope_theta"])
    kind, size = rope["rope_type"], int(found.head_size * rope.get("partial_rotary_factor", 1.0))
    found.need(size == found.head_size or found.name == "phi3", "a partial_rotary_factor")
    found.settings |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": size}
    takes_factors, rotary = found.name in ("llama", "granite", "granitemoe"), found.decoder.rotary_emb
    original = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    factor = float(rope.get("factor") or config.max_position_embeddings / original)
    if kind == "linear":
        found.settings |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    elif kind == "yarn" and found.name != "gemma3":
        ramp = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1, rope.get("truncate", True)
        found.need(ramp == (32, 1, True), "YaRN with its own beta_fast, beta_slow or truncate")
        found.settings |= {
            "rope.scaling.type": kind,
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": original,
            # llama.cpp multiplies this by YaRN's usual factor.
            "rope.scaling.attn_factor": rotary.attention_scaling / (1 + 0.1 * math.log(max(factor, 1))),
        }
    elif kind == "llama3" and takes_factors:
        # The model's own frequencies may have been cast to 16 bits with it.
        plain = float(rope["rope_theta"]) ** (torch.arange(0, size, 2, device="cpu").double() / -size)
        found.factors["rope_freqs.weight"] = (plain / type(rotary)(config).inv_freq.cpu()).float()
    elif kind == "longrope" and (takes_factors or found.name == "phi3"):
        found.settings |= {"rope.scaling.type": kind} if takes_factors else {}
        found.settings |= {
            "rope.scaling.original_context_length": original,
            "rope.scaling.attn_factor": float(rotary.attention_scaling),
        }
        for name, key in (("rope_factors_long.weight", "long_factor"), ("rope_factors_short.weight", "short_factor")):
            found.factors[name] = torch.tensor(rope[key], dtype=torch.float32)
    else:  # dynamic scaling begins only beyond the context length
        found.need(kind in ("default", "dynamic"), f"rope_type={kind!r}")


def _add_gemma(found: Architecture) -> None:
    config, depth, period = found.config, len(found.decoder.layers), _GLOBAL_EVERY[found.name]
    found.need(not getattr(config, "use_bidirectional_attention", None), "bidirectional attention")
    sliding = [kind == "sliding_attention" for kind in config.layer_types[:depth]]
    if any(sliding) or found.name == "gemma2":
        found.need(sliding == [bool((index + 1) % period) for index in range(depth)], "other layer_types")
        found.settings["attention.sliding_window"] = config.sliding_window
    caps = {key: getattr(config, key) for key in ("attn_logit_softcapping", "final_logit_softcapping")}
    if found.name == "gemma2":
        found.need(all(caps.values()), "logits without softcapping")
    else:
        found.need(not caps["attn_logit_softcapping"], "attn_logit_softcapping")
    found.settings |= {key: float(cap) for key, cap in caps.items() if cap}
    own = config.hidden_size // config.num_attention_heads
    assumed = own if depth == _OWN_SCALE_DEPTH[found.name] else found.head_size
    found.query_scale = (assumed / config.query_pre_attn_scalar) ** 0.5


def _limit_context(found: Architecture) -> None:
    """llama.cpp has no sliding window for these decoders. Within the window's length that changes nothing."""
    config = found.config
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if window and window < config.max_position_embeddings and (not kinds or "sliding_attention" in kinds):
        found.settings["context_length"] = window
        found.notes.append(
            f"llama.cpp does not apply this model's sliding window, so the file gives its context length as {window} "
            "tokens, within which the two agree."
        )
    if found.name == "phi3":  # older versions of llama.cpp require the key
        found.settings["attention.sliding_window"] = 0
