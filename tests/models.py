"""Tiny seeded models, saved as float checkpoints."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from dynquant_hf import DynQuantConfig

VOCABULARY = 256
SIZES = {
    "llama": {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2},
    "gpt2": {"n_embd": 128, "n_head": 4},
    "mixtral": {
        "hidden_size": 128,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 4,
    },
}


def tiny_model(family="llama", seed=0, **changes):
    """Short contexts keep the self-probe quick."""
    shared = {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "max_position_embeddings": 32,
        "initializer_range": 0.05,
    }
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(family, **shared | tokens | SIZES[family] | changes)
        )
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.05)
    return model.eval()


def amplify_mlp(model, factor):
    """With a large factor, the input of the first block's down_proj overflows in float16."""
    mlp = model.model.layers[0].mlp
    for layer in (mlp.gate_proj, mlp.up_proj):
        layer.weight.data *= factor


def load(path, auto=AutoModelForCausalLM, options=None, **kwargs):
    """Quantize on load, on the CPU unless told otherwise."""
    return auto.from_pretrained(
        path, quantization_config=DynQuantConfig(**options or {}), **{"device_map": "cpu"} | kwargs
    )


def reload(path, auto=AutoModelForCausalLM, **kwargs):
    return auto.from_pretrained(path, **{"device_map": "cpu"} | kwargs)


def word_tokenizer():
    """The word "w17" is token 17."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}w1 {{ message.content }} w2 {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def token_ids(batch=2, length=16, seed=0):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits(model, ids=None):
    ids = token_ids() if ids is None else ids
    offloaded = model.device.type == "meta"
    return model(ids if offloaded else ids.to(model.device)).logits.float().cpu()
