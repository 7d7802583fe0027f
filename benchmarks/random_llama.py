"""Llama-3-8B's shape with random weights, built directly on a device."""

import random

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from dynquant_hf import QuantLinear

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
# (bits, group size): its share of the layers. The mix comes to about 4.25 bits, like a default model's.
MIX = {(3, 32): 0.25, (4, 64): 0.45, (4, 32): 0.2, (5, 32): 0.07, (6, 64): 0.03}


def random_llama(kind: str, device: str = "cuda", **sizes: int) -> PreTrainedModel:
    """`kind` is "bf16", "nf4" or "ours"; `sizes` replace entries of LLAMA_3_8B."""
    if kind not in ("bf16", "nf4", "ours"):
        raise ValueError(f"kind={kind!r}; use 'bf16', 'nf4' or 'ours'.")
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3_8B | sizes), dtype=torch.bfloat16)
    blocks, draw = model.model.layers, random.Random(0)
    for name in [name for name, module in blocks.named_modules() if type(module) is nn.Linear and kind != "bf16"]:
        linear = blocks.get_submodule(name)
        if kind == "ours":
            blocks.set_submodule(name, QuantLinear.from_linear(linear, *draw.choices([*MIX], [*MIX.values()])[0]))
        else:
            blocks.set_submodule(name, _nf4(linear))
    if kind == "nf4":
        model.is_loaded_in_4bit = True  # PEFT picks its bitsandbytes layers by this
    return model.eval()


def _nf4(linear: nn.Linear) -> nn.Module:
    import bitsandbytes as bnb

    options = {"quant_type": "nf4", "compress_statistics": False}
    layer = bnb.nn.Linear4bit(linear.in_features, linear.out_features, False, torch.bfloat16, device="meta", **options)
    layer.weight = bnb.nn.Params4bit(linear.weight.data, requires_grad=False, module=layer, **options)
    return layer.to(linear.weight.device)
