"""Finds the settings with which llama.cpp tokenizes as the model's tokenizer does, by trying them."""

import random
import re
import unicodedata
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynquant_hf.interop.gguf.library import opened, require
from dynquant_hf.interop.gguf.vocabulary import SPACE, Metadata, refusal, rendered_chats

# One of llama.cpp's names for each way of splitting text that is in wide use. Ollama knows these names too.
_SPLITTERS = (
    *("llama-bpe", "qwen2", "smollm", "tekken", "gpt-4o", "dbrx", "gpt-2", "falcon"),
    *("deepseek-llm", "deepseek-coder", "deepseek-v3", "bloom", "viking", "default"),
)
_AWKWARD = (
    "Hello world",
    "It's DON'T we'll They'VE I'm y'all 'tis",
    "a  b   c    d\te\t\tf \t g  ",
    "line\nline\n\nline\r\nline \n \n\n\n  indented\n    more\n",
    "1 12 123 1234 12345 1234567 3.14159 1,000,000 2024-05-06 x2 A4 ½ ٣٤٥ ２０",
    "camelCase PascalCase HTTPServer snake_case kebab-case iPhone",
    'def f(x):\n\treturn {"a": [x ** 2, -1]}  # note\n//\n/* */ ===> ...!!! ??? $5 <b>|</b> a+b=c ~^`',
    "https://example.com/a/b?c=d&e=f#g me@example.com C:\\Users\\x",
    "naïve café Ärger ñandú “quoted” — dash… ﬁ Ａ x\u00a0y",
    "Привет, мир! Γειά σου. שלום مرحبا नमस्ते สวัสดี",
    "你好，世界。こんにちは 안녕하세요 𠜎",
    "🙂 👩‍👩‍👧 🇫🇷 🦙✅",
)
# Texts made of the vocabulary's own tokens reach merges that the texts above do not.
_DRAWN_TEXTS, _DRAWN_TOKENS = 200, 6
# llama.cpp only approximates some classes of characters, so this share of those texts may differ.
_TOLERATED = 0.02
# How many added tokens are tried with a space after them.
_SPACED_TOKENS = 32
# llama.cpp drops the whitespace after special tokens for a model with this in its name, and then needs these tokens.
_STRIPPING_NAME, _STRIPPING_TOKENS = re.compile("phi-?3", re.IGNORECASE), {"<unk>", "<s>", "</s>", "<|endoftext|>"}


@dataclass
class _Trial:
    settings: Metadata
    #: The texts that llama.cpp tokenizes differently.
    awkward: list[str]
    drawn: list[str]
    chats: list[str]
    #: Chats that differ by more than whitespace, and special tokens that it does not recognise.
    broken: list[str]
    unknown_stops: list[int]


def model_name(name: str, tokenizer: Any) -> str:
    strips = any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
    if strips and _STRIPPING_TOKENS.issubset(tokenizer.get_vocab()):
        return name if _STRIPPING_NAME.search(name) else f"{name} (phi3)"
    return _STRIPPING_NAME.sub("Phi 3", name)


def agreeing_settings(file: Path, tokenizer: Any, vocabulary: Metadata, stops: list[int]) -> Metadata:
    """`file` holds `vocabulary`. Raises if no settings agree, and warns of small differences that remain."""
    tokens = vocabulary["tokenizer.ggml.tokens"]
    drawn, chats = _drawn_texts(tokenizer, len(tokens)), rendered_chats(tokenizer)
    added = [each.content for index, each in tokenizer.added_tokens_decoder.items() if index < len(tokens)]
    is_spm = vocabulary["tokenizer.ggml.model"] == "llama"
    has_prefix = is_spm and tokenizer.tokenize("Hello")[0].startswith(SPACE)
    trials = []
    for settings in _candidates(is_spm, has_prefix, bool(chats)):
        # Without llama.cpp's own space before a text, a tokenizer that adds one is compared on texts that have it.
        lead = " " if has_prefix and not settings["tokenizer.ggml.add_space_prefix"] else ""
        with opened(file, vocab_only=True, kv_overrides=settings) as engine:
            trials.append(_Comparison(engine, tokenizer, lead).run(settings, drawn, chats, added, stops))
        if not (trials[-1].awkward or trials[-1].drawn or trials[-1].chats):
            break
    best = min(trials, key=lambda each: (len(each.awkward), len(each.drawn), len(each.chats)))
    if wrong := best.awkward or best.broken or (best.drawn if len(best.drawn) > _TOLERATED * len(drawn) else []):
        raise refusal(tokenizer, f"none of llama.cpp's tokenizers gives the same tokens for {wrong[0]!r:.200}")
    if best.drawn:
        _warn(f"llama.cpp tokenizes a few unusual texts differently from the model's tokenizer: {best.drawn[0]!r}.")
    if best.chats:
        _warn(f"llama.cpp treats the whitespace beside special tokens differently, as in {best.chats[0]!r:.200}.")
    if has_prefix and not best.settings["tokenizer.ggml.add_space_prefix"]:
        _warn(
            "The model's tokenizer puts a space before a text but not after special tokens, and llama.cpp can only do "
            "both or neither. The file is right for chats; begin any other prompt with a space."
        )
    if best.unknown_stops:
        _warn(
            f"llama.cpp will not stop at {[tokens[each] for each in best.unknown_stops]}. Stop at their ids, "
            f"{best.unknown_stops}, or give them as stop strings. A stop string matches a special token only where "
            "those are printed, as by llama-server --special."
        )
    return best.settings


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _candidates(is_spm: bool, has_prefix: bool, has_chats: bool) -> Iterator[Metadata]:
    if not is_spm:
        yield from ({"tokenizer.ggml.pre": name} for name in _SPLITTERS)
    else:
        yield {"tokenizer.ggml.add_space_prefix": has_prefix}
        if has_prefix and has_chats:
            yield {"tokenizer.ggml.add_space_prefix": False}


def _drawn_texts(tokenizer: Any, size: int) -> list[str]:
    generator, added = random.Random(0), tokenizer.added_tokens_decoder
    plain = sorted(index for index in tokenizer.get_vocab().values() if index < size and index not in added)
    decode = tokenizer.backend_tokenizer.decode
    texts = ("x" + decode(generator.choices(plain, k=_DRAWN_TOKENS)) for _ in range(_DRAWN_TEXTS))
    # llama.cpp does not compose characters, as some tokenizers do. Nearly all text comes composed.
    return [unicodedata.normalize("NFC", text.replace("\ufffd", "")) for text in texts]


@dataclass
class _Comparison:
    engine: Any
    tokenizer: Any
    lead: str

    def theirs(self, text: str, add_start: bool = False) -> list[int]:
        return self.engine.tokenize(text.encode(), add_bos=add_start, special=True)

    def ours(self, text: str, add_start: bool = False) -> list[int]:
        return self.tokenizer(text, add_special_tokens=add_start, verbose=False)["input_ids"]

    def differing(self, texts: Any) -> list[str]:
        return [text for text in texts if self.theirs(self.lead + text, True) != self.ours(text, True)]

    def outline(self, ids: list[int]) -> tuple[list[int], str]:
        """The special tokens, and the text without its whitespace."""
        special = self.tokenizer.all_special_ids
        return [each for each in ids if each in special], "".join(self.tokenizer.backend_tokenizer.decode(ids).split())

    def run(self, settings: Metadata, drawn: list[str], chats: list[str], added: list[str], stops: list[int]) -> _Trial:
        chats = [*chats, *(f"{text} a" for text in added[-_SPACED_TOKENS:] if text.strip() and SPACE not in text)]
        chats = [text for text in chats if self.theirs(text) != self.ours(text)]
        broken = [text for text in chats if self.outline(self.theirs(text)) != self.outline(self.ours(text))]
        ids = self.tokenizer.convert_tokens_to_ids
        broken += [text for text in added if SPACE not in text and ids(text) not in self.theirs(text)]
        llama = require("llama_cpp")
        vocabulary = llama.llama_model_get_vocab(self.engine.model)
        unknown = [token for token in stops if not llama.llama_vocab_is_eog(vocabulary, token)]
        return _Trial(settings, self.differing(_AWKWARD), self.differing(drawn), chats, broken, unknown)
