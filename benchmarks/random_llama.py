"""The shapes of Llama-3-8B and Qwen3-30B-A3B with random weights, built directly on a device."""

import random

import torch
from gpu_timing import random_weight
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, Qwen3MoeConfig

from dynquant_hf import QuantLinear
from dynquant_hf.format import Layout, trellis
from dynquant_hf.nn.surgery import route_experts
from dynquant_hf.plan.select import select

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
QWEN3_30B_A3B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
# (bits, group size): its share of the layers. The mix comes to about 4.25 bits, like a default model's.
MIX = {(3, 32): 0.25, (4, 64): 0.45, (4, 32): 0.2, (5, 32): 0.07, (6, 64): 0.03}
TRELLIS_MIX = {3: 0.1, 4: 0.6, 5: 0.25, 6: 0.05}


def random_llama(device: str = "cuda", coded: bool = False, **sizes: int) -> PreTrainedModel:
    """In bfloat16 or, if `coded`, with random trellis codes. `sizes` replace entries of LLAMA_3_8B."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_3_8B | sizes), dtype=torch.bfloat16)
    blocks, draw = model.model.layers, random.Random(0)
    for name in [name for name, module in blocks.named_modules() if type(module) is nn.Linear and coded]:
        (bits,) = draw.choices([*TRELLIS_MIX], [*TRELLIS_MIX.values()])
        layout = trellis.layout_of(*blocks.get_submodule(name).weight.shape, bits)
        blocks.set_submodule(name, QuantLinear(random_weight(layout, device), dtype=torch.bfloat16))
    return model.eval()


def random_mixture(coded: bool = False) -> PreTrainedModel:
    """Random codes in the widths of MIX or, if `coded`, of TRELLIS_MIX: the float model would take 61 GB."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**QWEN3_30B_A3B), dtype=torch.bfloat16)
    draw = random.Random(0)
    for target in select(model, None, (), embeddings=False).targets:
        experts, n, k = target.shape
        if coded:
            layout = trellis.layout_of(n, k, *draw.choices([*TRELLIS_MIX], [*TRELLIS_MIX.values()]), experts)
        else:
            layout = Layout(n, k, *draw.choices([*MIX], [*MIX.values()])[0], has_col_scale=True, experts=experts)
        target.install(model, random_weight(layout))
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False):
            if tensor.is_meta:
                values = torch.randn_like(tensor, device="cuda") / 50 + (tensor.dim() == 1)
                module.register_parameter(name, nn.Parameter(values))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).cuda()
    route_experts(model)
    return model.eval()


class TinygemmLinear(nn.Module):
    """torch's 4-bit kernel, with random codes in groups of 128: 4.25 bits."""

    def __init__(self, n: int, k: int) -> None:
        super().__init__()
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
        self.register_buffer("codes", torch._convert_weight_to_int4pack(codes, 8))
        self.register_buffer("groups", torch.randn(k // 128, n, 2, dtype=torch.bfloat16, device="cuda") / 300)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch._weight_int4pack_mm(x.flatten(0, -2), self.codes, 128, self.groups).unflatten(0, x.shape[:-1])


def with_tinygemm(model: PreTrainedModel) -> PreTrainedModel:
    blocks = model.model.layers
    for name in [name for name, module in blocks.named_modules() if type(module) is nn.Linear]:
        blocks.set_submodule(name, TinygemmLinear(*blocks.get_submodule(name).weight.shape))
    return model
