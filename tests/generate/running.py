"""Tiny packed decoders, and a comparison of each step of `generate` with the plain path."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from dynquant_hf import report
from dynquant_hf.format import trellis
from dynquant_hf.nn.surgery import route_experts
from dynquant_hf.plan.select import select
from dynquant_hf.solve.fit import fit_alone
from tests.models import VOCABULARY, token_ids
from tests.weights import random_packed

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
#: Both paths round activations, each in its own places.
TOLERANCE = 0.04


def pack(model, embeddings=False, streams=False):
    """Norms and biases get values that matter, and layers a mixture of widths.

    With `streams`, the layers below 8 bits are random trellis weights of about the original's size.
    """
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    for index, target in enumerate(select(model, None, (), embeddings).targets):
        weight = target.arrange(model.get_parameter(target.key).detach())
        bits = (4, 3, 8, 5, 6)[index % 5]
        if streams and bits in trellis.WIDTHS:
            packed = random_packed(trellis.layout_of(*weight.shape[1:], bits, len(weight)), seed=index)
            packed.row_scale.view(torch.bfloat16).mul_(4)
        else:
            packed = fit_alone(weight, bits, 32).weight
        target.install(model, packed)
    route_experts(model)
    return model.eval()


def decoder(
    family="llama", device="cpu", dtype=torch.float32, embeddings=False, attention=None, streams=False, **changes
):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **copy.deepcopy(SIZES | changes))
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
        return pack(model, embeddings, streams).to(device)


def adapted(model, **options):
    """Experts get no adapter, since that would rule out the fused step."""
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        options = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate"]} | options
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        config = LoraConfig(**{"r": 8, "target_modules": "all-linear", "init_lora_weights": False} | options)
        return get_peft_model(model, config).eval()


def prompt(model, batch=2, length=6, padded=True, seed=0):
    ids = token_ids(batch, length, seed)
    mask = (torch.arange(length) >= torch.arange(batch)[:, None] * 2 % (length - 1) * padded).long()
    return {"input_ids": (ids * mask).to(model.device), "attention_mask": mask.to(model.device)}


def generate(model, inputs, steps=8, **options):
    return model.generate(**inputs, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True, **options)


def forced(model, inputs, result, **options):
    """The plain path, made to take the tokens of `result`."""
    tokens = result.sequences

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, ids.shape[1], None].to(scores.device), 0)

    return generate(model, inputs, len(result.logits), disable_compile=True, logits_processor=[force], **options)


def errors(found, wanted):
    """For each step and sequence."""
    found, wanted = torch.stack(found.logits), torch.stack(wanted.logits)
    return (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)


def check(model, inputs=None, steps=8, path="fused step", tolerance=TOLERANCE, quantile=1.0, **options):
    """Generate on `path`, and compare every step's logits with the plain path's."""
    inputs = prompt(model) if inputs is None else inputs
    result = generate(model, inputs, steps, **options)
    said = report(model).generation
    assert said.startswith(path) and "last call" not in said, said
    found = errors(result, forced(model, inputs, result))
    assert found.quantile(quantile) < tolerance, found
    return result


def cache_of(result):
    return result["cache"] if "cache" in result else result["past_key_values"]
