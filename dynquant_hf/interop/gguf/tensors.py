"""The tensors of the file: their names in llama.cpp, and how each is made from one of the model's."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dynquant_hf.interop.gguf.architecture import Architecture

_IN_BLOCKS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
}
_IN_GEMMA = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_BANKS = {"gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"), "down_proj": ("ffn_down_exps",)}
# In these, llama.cpp rotates neighbouring channels of a head, where transformers pairs its two halves.
_INTERLEAVED = ("llama", "granite", "granitemoe", "smollm3")
_WITH_ANY_BIAS, _ALWAYS_BIASED = ("llama", "granite", "granitemoe"), ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True)
class Entry:
    name: str  # in the file
    key: str  # in the model
    shape: tuple[int, ...]
    #: Whether it is a weight to quantize. Any other tensor is written in float32.
    is_matrix: bool = False
    #: The model's rows in the file's order, if they are not all taken as they come.
    rows: Tensor | None = None
    offset: float = 0.0
    scale: float = 1.0

    @property
    def layer(self) -> str:
        return self.key.removesuffix(".weight")

    @property
    def is_vocabulary(self) -> bool:
        return self.name in ("token_embd.weight", "output.weight")

    def pick(self, values: Tensor) -> Tensor:
        """From values for each of the model's rows `[experts, rows, ...]`, those for the file's."""
        return values if self.rows is None else values[:, self.rows.to(values.device)]

    def make(self, stored: Tensor) -> Tensor:
        """`[experts, rows, columns]`, where a vector has one column."""
        values = self.pick(stored[None, :, None] if stored.dim() == 1 else stored.reshape(-1, *stored.shape[-2:]))
        return values if (self.offset, self.scale) == (0, 1) else (values.float() + self.offset) * self.scale


def list_entries(
    architecture: Architecture, shapes: Mapping[str, tuple[int, ...]], decoder: str, head: str | None
) -> list[Entry]:
    """For the tensors of the module named `decoder`, and of `head` unless it is tied. Raises if one has no place."""
    architecture.need(head is None or architecture.name != "gemma2", "an output head that differs from its embedding")
    outer = {f"{decoder}.embed_tokens": "token_embd", f"{decoder}.norm": "output_norm", head: "output"}
    blocks = _IN_BLOCKS | (_IN_GEMMA if architecture.is_gemma else {})
    entries = []
    for key, shape in shapes.items():
        module, _, leaf = key.rpartition(".")
        if not key.startswith(f"{decoder}.") and module != head:
            continue
        index, _, inner = module.removeprefix(f"{decoder}.layers.").partition(".")
        if inner.endswith(".experts") and leaf in _BANKS:
            parts = torch.arange(shape[1], device="cpu").chunk(len(_BANKS[leaf]))
            for name, rows in zip(_BANKS[leaf], parts, strict=True):
                its_shape = (shape[0], len(rows), shape[2])
                entries.append(Entry(f"blk.{index}.{name}.weight", key, its_shape, True, rows if parts[1:] else None))
            continue
        name = outer.get(module) or blocks.get(inner, "")
        has_bias = name in _ALWAYS_BIASED or (architecture.name in _WITH_ANY_BIAS and module not in outer)
        architecture.need(name and (leaf == "weight" or (leaf == "bias" and has_bias)), f"the tensor {key}")
        scaled = "attn_q_norm" if architecture.name == "gemma3" else "attn_q"
        entries.append(
            Entry(
                f"{name}.{leaf}" if module in outer else f"blk.{index}.{name}.{leaf}",
                key,
                shape,
                is_matrix=len(shape) == 2 and name != "ffn_gate_inp",
                rows=_interleaving(architecture, shape[0]) if name in ("attn_q", "attn_k") else None,
                offset=float(architecture.is_gemma and name.endswith("norm")),
                scale=architecture.query_scale if name == scaled else 1.0,
            )
        )
    return entries


def _interleaving(architecture: Architecture, rows: int) -> Tensor | None:
    if architecture.name not in _INTERLEAVED:
        return None
    return torch.arange(rows, device="cpu").view(-1, 2, architecture.head_size // 2).mT.flatten()
