"""Recognises a decoder by its structure, whatever its family.

A comparison of numbers cannot show a clip or a scale that is not yet in play. So each module is also refused if its
`forward` reads a setting, tensor or child that the description has no place for, or if it is wrapped in other code.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn
from transformers import DynamicCache

from dynquant_hf.blocks.layers import describe_gate, describe_matrix, describe_norm, readable, router_weight
from dynquant_hf.blocks.structure import Attention, Block, Decoder, Mlp, Router
from dynquant_hf.kernels.step import MAX_HEAD_SIZE, MULTIPLE, Matrix, Unsupported

_UNDERSTOOD = {
    role: frozenset(f"config training dtype {names}".split())
    for role, names in {
        "model": "model lm_head vocab_size text_config final_logit_softcapping logits_scaling num_experts "
        "num_experts_per_tok router_aux_loss_coef output_router_logits output_attentions output_hidden_states "
        "return_dict",
        "decoder": "embed_tokens embedding_multiplier rotary_emb layers num_hidden_layers norm sliding_window "
        "layer_types has_sliding_layers use_bidirectional_attention",
        "block": "input_layernorm self_attn post_attention_layernorm pre_feedforward_layernorm mlp block_sparse_moe "
        "post_feedforward_layernorm residual_multiplier resid_attn_dropout resid_mlp_dropout",
        "attention": "q_proj k_proj v_proj qkv_proj o_proj q_norm k_norm head_dim scaling layer_idx attention_dropout "
        "sliding_window attn_logit_softcapping num_attention_heads num_heads num_key_value_heads use_rope",
        "mlp": "gate_proj up_proj gate_up_proj down_proj act_fn activation_fn",
        "mixture": "gate router experts jitter_noise input_size",
        "router": "weight top_k hidden_dim norm_topk_prob",
    }.items()
}
# Their decorators leave a forward pass's result as it is.
_LIBRARIES = ("transformers.", "kernels.", "torch.", "dynquant_hf.patches.")


@cache
def _names_read(forward: Callable[..., Any]) -> frozenset[str]:
    while hasattr(forward, "__wrapped__"):
        # A function that wraps another takes on its `__module__`, but not its globals.
        origin = getattr(forward, "__globals__", {}).get("__name__", "elsewhere")
        if not origin.startswith(_LIBRARIES):
            raise Unsupported(f"{forward.__qualname__} is wrapped by code from {origin}")
        forward = forward.__wrapped__
    code = forward.__code__
    return frozenset((*code.co_names, *(each for each in code.co_consts if isinstance(each, str))))


class Part:
    """A module in a known role."""

    def __init__(self, module: Any, role: str, seen: list[object]) -> None:
        if not isinstance(module, nn.Module):
            raise Unsupported(f"it has no {role} that the fused step knows")
        self.module: Any = module
        self.names = _names_read(type(module).forward)
        self.children: dict[str, Any] = module._modules
        config = vars(module).get("config")
        tables = (vars(module), module._parameters, module._buffers, {} if config is None else vars(config))
        unknown = [name for table in tables for name in table.keys() & (self.names - _UNDERSTOOD[role])]
        if unknown := unknown or list(self.children.keys() - _UNDERSTOOD[role]):
            raise Unsupported(f"its {type(module).__name__} uses {min(unknown)!r}, which the fused step does not know")
        if unnamed := self.children.keys() - self.names:  # as in a subclass that adds to its parent's forward pass
            raise Unsupported(f"the forward method of its {type(module).__name__} does not call {min(unnamed)} itself")
        seen.append(type(module).forward)

    def child(self, *names: str) -> Any:
        for name in names:
            if name in self.children:
                return self.children[name]
        raise Unsupported(f"its {type(self.module).__name__} has no {names[0]}")

    def matrices(self, joined: str, *apart: str) -> tuple[Matrix, ...]:
        return tuple(describe_matrix(self.child(name)) for name in ((joined,) if joined in self.children else apart))

    def setting(self, name: str, default: Any, holder: Any = None) -> Any:
        """An attribute counts only if `forward` reads it."""
        value = getattr(self.module if holder is None else holder, name, None) if name in self.names else None
        return default if value is None else value


def recognise(model: Any) -> Decoder:
    """The structure of a causal language model, or of the text decoder in a vision-language model."""
    if model.config.is_encoder_decoder:
        raise Unsupported("it is an encoder-decoder")
    seen: list[object] = []
    outer, inner = Part(model, "model", seen), Part(model.get_decoder(), "decoder", seen)
    config, rotary = inner.module.config, inner.child("rotary_emb")
    kinds = getattr(config, "layer_types", None)
    if set(kinds or ()) - {"full_attention", "sliding_attention"} or inner.setting(
        "use_bidirectional_attention", 0, config
    ):
        raise Unsupported("its attention is not causal with a full or sliding window")
    attention = config._attn_implementation
    if attention not in ("eager", "sdpa", "flex_attention") and "flash" not in attention:
        raise Unsupported(f"it has an attention implementation of its own, {attention!r}")
    masks_windows = "create_sliding_window_causal_mask" in inner.names
    by_kind = "layer_type" in inspect.signature(rotary.forward).parameters
    blocks = []
    for index, (module, cached) in enumerate(
        zip(inner.child("layers"), DynamicCache(config=config).layers, strict=False)
    ):
        window = getattr(cached, "sliding_window", 0) if masks_windows else 0
        blocks.append(_block(module, index, window, (kinds[index],) if by_kind and kinds else (), seen))
    head = outer.child("lm_head")
    try:
        head_matrix = describe_matrix(head)
    except Unsupported:  # such as one in PEFT's modules_to_save
        head_matrix = None
    return Decoder(
        inner.child("embed_tokens"),
        inner.setting("embedding_multiplier", 1.0),
        rotary,
        tuple(blocks),
        describe_norm(inner.child("norm")),
        head,
        head_matrix,
        outer.setting("logits_scaling", 1.0, config),
        outer.setting("final_logit_softcapping", 0.0, config),
        (attention, *seen),
    )


def _block(module: Any, index: int, window: int, rotary: tuple[str, ...], seen: list[object]) -> Block:
    block = Part(module, "block", seen)
    norms: list[Any] = [block.child("input_layernorm"), None, block.child("post_attention_layernorm"), None]
    if "post_feedforward_layernorm" in block.children:
        norms[1:] = norms[2], block.child("pre_feedforward_layernorm"), block.child("post_feedforward_layernorm")
    first, second, third, fourth = (norm and describe_norm(norm) for norm in norms)
    attention = _attention(Part(block.child("self_attn"), "attention", seen), index, window, rotary)
    mlp = block.child("mlp", "block_sparse_moe")
    mlp = _mixture(Part(mlp, "mixture", seen), seen) if "experts" in mlp._modules else _mlp(Part(mlp, "mlp", seen))
    return Block(first, attention, second, third, mlp, fourth, block.setting("residual_multiplier", 1.0))


def _attention(part: Part, index: int, window: int, rotary: tuple[str, ...]) -> Attention:
    module, size = part.module, part.setting("head_dim", 0)
    projections, output = part.matrices("qkv_proj", "q_proj", "k_proj", "v_proj"), describe_matrix(part.child("o_proj"))
    norms = [describe_norm(part.children[name]) if name in part.children else None for name in ("q_norm", "k_norm")]
    if not 0 < size <= MAX_HEAD_SIZE or size % MULTIPLE:
        raise Unsupported(f"its heads have {size} dimensions, not a multiple of {MULTIPLE} up to {MAX_HEAD_SIZE}")
    queries = output.shape[1]
    keys = queries // getattr(module, "num_key_value_groups", 1)
    outputs = [matrix.shape[0] for matrix in projections]
    usual = outputs in ([queries, keys, keys], [queries + 2 * keys]) and part.setting("layer_idx", None) == index
    if not usual or any(norm.weight.shape != (size,) for norm in norms if norm):
        raise Unsupported(f"its {type(module).__name__} has projections or norms of an unusual shape")
    # transformers' sdpa has no soft cap, and leaves it out.
    cap = 0.0 if module.config._attn_implementation == "sdpa" else part.setting("attn_logit_softcapping", 0.0)
    scale, rotates = part.setting("scaling", size**-0.5), part.setting("use_rope", True)
    return Attention(projections, output, scale, cap, window, norms[0], norms[1], rotary if rotates else None)


def _mlp(part: Part) -> Mlp:
    inner, output = part.matrices("gate_up_proj", "gate_proj", "up_proj"), describe_matrix(part.child("down_proj"))
    return Mlp(inner, output, describe_gate(part.child("act_fn", "activation_fn")))


def _mixture(part: Part, seen: list[object]) -> Mlp:
    module, weight = router_weight(part.child("gate", "router"))
    experts, router = part.child("experts"), Part(module, "router", seen)
    if "base_layer" in experts._modules:
        raise Unsupported("its experts have an adapter; merge it with merge_lora")
    if experts._modules.keys() != {"gate_up_proj", "down_proj", "act_fn"} or experts._parameters:
        raise Unsupported(f"its {type(experts).__name__} is not a gated pair of packed banks without biases")
    if experts._apply_gate.__name__ != "_default_apply_gate" or "softmax" not in router.names or weight is None:
        raise Unsupported(f"its {type(part.module).__name__} has a gate or a router of its own kind")
    matrix = Matrix(readable(weight))
    routing = Router(matrix, router.setting("top_k", 0), router.setting("norm_topk_prob", True))
    inner, output = describe_matrix(experts.gate_up_proj), describe_matrix(experts.down_proj)
    return Mlp((inner,), output, describe_gate(experts.act_fn), routing)
