"""Tiny trained tokenizers of the kinds that real models have."""

import json
import random
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SIZE = 640
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|turn|>", "<|over|>"]
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PIECES = "the cat It's DON'T we'll camelCase HTTP 12 345 6789 2024 ( ) ... == / é 你好 user assistant"


def texts(count, seed):
    pieces = _PIECES.split() + [" "] * 12 + ["\n", "\n\n", "  ", "\t"]
    generator = random.Random(seed)
    return ["A" + "".join(generator.choices(pieces, k=20)) for _ in range(count)]


def _split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _splitter(kind):
    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return {
        "llama3": _split_by(_WORDS.replace("DIGITS", r"\p{N}{1,3}")),
        "qwen": _split_by(_WORDS.replace("DIGITS", r"\p{N}")),
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), plain]),
        "gpt2": plain,
        "pairs": _split_by(".."),
    }[kind]


@cache
def _trained(kind):
    """On whole texts, so that merges cross every boundary at which a pre-tokenizer could split."""
    backend, alphabet = Tokenizer(models.BPE()), []
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    special = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256) if kind != "bytes"]
    options = {"vocab_size": SIZE - 8, "special_tokens": special, "initial_alphabet": alphabet, "max_token_length": 8}
    backend.train_from_iterator(texts(300, 0), trainers.BpeTrainer(**options, show_progress=False))
    model = json.loads(backend.to_str())["model"]
    vocabulary, merges = model["vocab"], [tuple(pair) for pair in model["merges"]]
    if kind != "bytes":  # as transformers converts SentencePiece: every way to join two tokens into a third
        cuts = ((text[:at], text[at:]) for text in sorted(vocabulary, key=vocabulary.get) for at in range(1, len(text)))
        merges = [pair for pair in cuts if "".join(pair) not in special and all(part in vocabulary for part in pair)]
    return vocabulary, merges


def tiny_tokenizer(kind="llama3", normalizer=None, strip=False, template=TEMPLATE):
    """`kind` is a byte-level one of `_splitter`, or SentencePiece-style as in "gemma", "llama2" or "mistral"."""
    if kind in ("gemma", "llama2", "mistral"):
        backend = Tokenizer(models.BPE(*_trained("pieces"), unk_token="<unk>", byte_fallback=True))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps)
        if kind == "mistral":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            prefix = [normalizers.Prepend("▁")] * (kind == "llama2")
            backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    else:
        backend = Tokenizer(models.BPE(*_trained("bytes"), ignore_merges=kind == "llama3"))
        backend.pre_tokenizer, backend.decoder, backend.normalizer = _splitter(kind), decoders.ByteLevel(), normalizer
    backend.add_special_tokens(
        [
            AddedToken(text, normalized=False, rstrip=strip and text not in ("<unk>", "<s>", "<|endoftext|>"))
            for text in SPECIAL
        ]
    )
    backend.add_tokens([AddedToken("<think>", normalized=False, rstrip=strip)])
    if kind not in ("qwen", "smollm", "gpt2"):
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
