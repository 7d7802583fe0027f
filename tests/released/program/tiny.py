"""The models and the text that the program works on. They are written to the working directory."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from dynquant_hf import DynQuantConfig

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 24, "initializer_range": 0.05}
IDS = torch.randint(3, 128, (8, 16), generator=torch.Generator().manual_seed(0))
TEXTS = [" ".join(f"w{token}" for token in row) for row in IDS.tolist()]


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}w1 {{ message.content }} w2 {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def write():
    torch.manual_seed(0)
    for family, changes in {"llama": {}, "mixtral": {"num_local_experts": 4, "intermediate_size": 32}}.items():
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | changes)).save_pretrained(family)
        tokenizer().save_pretrained(family)
    Path("text.txt").write_text("\n".join(TEXTS))


def load(name="llama", **kwargs):
    return AutoModelForCausalLM.from_pretrained(name, device_map="cpu", **kwargs)


def quantized(name="llama", **options):
    return load(name, quantization_config=DynQuantConfig(**options))


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def error(found, expected):
    return float((found.detach() - expected.detach()).norm() / expected.detach().norm())


def same_bytes(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
