"""What a training step needs to know of a decoder's blocks, and which path it takes.

A description refers to the model's own tensors and settings, so each step makes a new one.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.blocks.layers import LORA, active_adapters, describe_gate, describe_norm
from dynquant_hf.blocks.obstacles import check_calls, check_global_hooks
from dynquant_hf.blocks.paths import not_failed, reading_structure, record_of
from dynquant_hf.blocks.recognise import Part
from dynquant_hf.kernels.step import Gate, Norm, Unsupported
from dynquant_hf.nn import PackedModule, QuantLinear

FUSED, STOCK = "fused blocks", "PEFT's own path"
_UNUSUAL = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_compiled_call_impl",
    "forward",
)


@dataclass(frozen=True, eq=False)
class Adapter:
    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]
    scale: float
    #: The share of inputs that is dropped in the present mode.
    dropout: float


@dataclass(frozen=True, eq=False)
class Linear:
    """A frozen layer, packed or float, and the adapters that a call adds to it."""

    base: nn.Linear
    adapters: tuple[Adapter, ...]
    #: The sum of their ranks. Disabling them leaves it, so that a reference pass rounds as an untrained adapter does.
    ranks: int = 0


@dataclass(frozen=True, eq=False)
class GatedMlp:
    inner: tuple[Linear, ...]  # the gate and the up projection, joined or apart
    gate: Gate
    output: Linear


@dataclass(frozen=True, eq=False)
class TrainedBlock:
    module: Any
    #: Those of the block and of its attention, by their attribute names.
    norms: dict[str, Norm]
    #: The attention's projections of queries, keys and values, by their attribute names.
    projections: dict[str, Linear]
    output: Linear
    #: The name of the norm whose output only the MLP reads.
    before_mlp: str
    #: None for a mixture of experts, which runs as its own module.
    mlp: GatedMlp | None
    linears: tuple[Linear, ...]
    #: The modules whose parameters get no gradient from a fused block.
    frozen: tuple[nn.Module, ...]
    #: What a comparison with the block's own forward pass holds for.
    kind: tuple[object, ...]


def is_decoder(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and {"layers", "rotary_emb"} <= module._modules.keys()


def is_adapted(decoder: Any) -> bool:
    """Whether its blocks have packed layers, and layers that PEFT has wrapped."""
    packed = wrapped = False
    for module in decoder.layers.modules():
        packed, wrapped = packed or isinstance(module, PackedModule), wrapped or "base_layer" in module._modules
        if packed and wrapped:
            return True
    return False


def trained_blocks(decoder: Any) -> list[TrainedBlock]:
    """Raises unless every block is recognised, has no adapter but plain LoRA, and has failed no comparison."""
    check_global_hooks(backward=True)
    with reading_structure():
        layers = Part(decoder, "decoder", []).child("layers")
        blocks = [_block(decoder, f"layers.{index}", module) for index, module in enumerate(layers)]
    for kind in {block.kind for block in blocks}:
        not_failed(decoder, kind)
    return blocks


def check_frozen(blocks: list[TrainedBlock]) -> None:
    for index, block in enumerate(blocks):
        for tensor in (tensor for module in block.frozen for tensor in module._parameters.values()):
            if tensor is not None and tensor.requires_grad:
                name = next(name for name, each in block.module.named_parameters() if each is tensor)
                raise Unsupported(f"layers.{index}.{name} is trained, and not through LoRA")


def describe_training(model: nn.Module) -> str:
    """The path that an ordinary training step would take now, and that of the last step if it was another."""
    decoder = next(filter(is_decoder, model.modules()), None)
    if decoder is None:
        return f"{STOCK}, because it has no decoder with rotary positions"
    try:
        blocks = trained_blocks(decoder)
        if not is_adapted(decoder):
            return f"{FUSED}, once you add a LoRA adapter to them"
        check_frozen(blocks)
    except Unsupported as reason:
        return f"{STOCK}, because {reason}"
    if not hasattr(type(decoder).forward, "dynquant_wrapper"):
        return f"{STOCK}, because its adapter was added in another process"
    record = record_of(decoder)
    now = f"{FUSED}, with padding computed because the loss reads it" if record.reads_padding else FUSED
    if (last := record.last_call) is None:
        return f"{now}, in train mode and without torch.compile; no step has taken them yet"
    return f"{now}; the last step took {STOCK}, because {last[1]}" if last[0] == STOCK else now


def _block(decoder: Any, name: str, module: Any) -> TrainedBlock:
    _check_calls(decoder, name, module)
    seen: list[object] = []
    block = Part(module, "block", seen)
    attention = Part(block.child("self_attn"), "attention", seen)
    norm_modules = {key: each for key, each in (block.children | attention.children).items() if key.endswith("norm")}
    norms = {key: describe_norm(each) for key, each in norm_modules.items()}
    apart = ("qkv_proj",) if "qkv_proj" in attention.children else ("q_proj", "k_proj", "v_proj")
    *inputs, output = (_linear(f"{name}.self_attn.{key}", attention.child(key)) for key in (*apart, "o_proj"))
    before_mlp = "pre_feedforward_layernorm" if "pre_feedforward_layernorm" in norms else "post_attention_layernorm"
    mlp = _mlp(f"{name}.mlp", block.child("mlp", "block_sparse_moe"), seen)
    stored = block.child("input_layernorm").weight
    kind = (FUSED, stored.device, stored.dtype, decoder.config._attn_implementation, before_mlp, *norms, *seen)
    linears = (*inputs, output, *((*mlp.inner, mlp.output) if mlp else ()))
    frozen = (*norm_modules.values(), *(each.base for each in linears))
    projections = dict(zip(apart, inputs, strict=True))
    return TrainedBlock(module, norms, projections, output, before_mlp, mlp, linears, frozen, kind)


def _check_calls(decoder: Any, prefix: str, block: nn.Module) -> None:
    if "context_fn" in getattr(vars(block).get("_gradient_checkpointing_func"), "keywords", ()):
        raise Unsupported("its checkpointing has a context_fn")
    for name, module in block.named_modules(prefix=prefix) if _has_unusual_calls(block) else ():
        state = vars(module)
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            check_calls(decoder, name, module)
        if state["_backward_hooks"] or state["_backward_pre_hooks"]:
            raise Unsupported(f"{name} has a backward hook")
        if state.get("_compiled_call_impl") is not None:
            raise Unsupported(f"{name} is compiled")


def _has_unusual_calls(block: nn.Module) -> bool:
    """Every step asks this of every module, and naming them would take longer than the question."""
    modules = [block]
    for module in modules:
        state = vars(module)
        if any(map(state.get, _UNUSUAL)):
            return True
        modules += [each for each in state["_modules"].values() if each is not None]
    return False


def _mlp(name: str, module: Any, seen: list[object]) -> GatedMlp | None:
    if "experts" in module._modules:
        # A known router looks at one token at a time, so it does not miss the padding.
        router = Part(module, "mixture", seen).child("gate", "router")
        Part(getattr(router, "get_base_layer", lambda: router)(), "router", seen)
        return None
    mlp = Part(module, "mlp", seen)
    apart = ("gate_up_proj",) if "gate_up_proj" in mlp.children else ("gate_proj", "up_proj")
    *inner, output = (_linear(f"{name}.{key}", mlp.child(key)) for key in (*apart, "down_proj"))
    return GatedMlp(tuple(inner), describe_gate(mlp.child("act_fn", "activation_fn")), output)


def _linear(name: str, layer: Any) -> Linear:
    is_wrapped = (type(layer).__module__, type(layer).__name__) == (LORA, "Linear")
    base = layer._modules["base_layer"] if is_wrapped else layer
    if type(base) not in (QuantLinear, nn.Linear):
        raise Unsupported(f"{name} is a {type(base).__module__}.{type(base).__name__}, not a plain or a LoRA layer")
    if type(base) is QuantLinear and (base.local_layout is not None or base.original is not None):
        raise Unsupported(f"{name} does not compute with its whole packed weight")
    if is_wrapped and getattr(type(layer).forward, "__globals__", {}).get("__name__") != LORA:
        raise Unsupported("the forward method of PEFT's LoRA layer was replaced")
    if not is_wrapped:
        return Linear(base, ())
    adapters = tuple([_adapter(name, layer, each) for each in active_adapters(layer)])
    held = [each.a.shape[0] for each in adapters] or [layer.r.get(each, 0) for each in layer.active_adapters]
    return Linear(base, adapters, sum(held))


def _adapter(name: str, layer: Any, adapter: str) -> Adapter:
    down, up, dropout = [layer._modules[part]._modules[adapter] for part in ("lora_A", "lora_B", "lora_dropout")]
    plain = type(down) is type(up) is nn.Linear and type(dropout) in (nn.Identity, nn.Dropout)
    if adapter in layer.lora_variant or not plain or up._parameters["bias"] is not None:
        raise Unsupported(f"the adapter {adapter!r} of {name} is a variant of LoRA, such as DoRA or one with a bias")
    rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    return Adapter(down.weight, up.weight, float(layer.scaling[adapter]), rate)
