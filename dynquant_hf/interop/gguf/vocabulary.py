"""A tokenizer as the keys of a GGUF file. `agreement.py` then checks in llama.cpp that they tokenize alike."""

import json
from typing import Any

from dynquant_hf.interop.gguf.library import Unwritable, require

Metadata = dict[str, Any]

#: The chats on which the template is tried.
CHATS = [
    [{"role": "user", "content": "What is 12 + 345?"}, {"role": "assistant", "content": "It is 357"}],
    [
        {"role": "user", "content": "Hi\n\nthere"},
        {"role": "assistant", "content": "Yes?"},
        {"role": "user", "content": "Bye"},
    ],
]
SPACE = "▁"
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}


def refusal(tokenizer: Any, cause: str) -> Unwritable:
    return Unwritable(f"This {type(tokenizer).__name__} cannot be written as GGUF: {cause}.")


def rendered_chats(tokenizer: Any) -> list[str]:
    if not tokenizer.chat_template:
        return []
    try:
        return [
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=chat[-1]["role"] == "user")
            for chat in CHATS
        ]
    except Exception as error:  # a template can raise anything
        raise refusal(tokenizer, f"its chat template fails on a plain chat ({error!r:.200})") from error


def stop_tokens(tokenizer: Any, generation_config: Any, size: int) -> list[int]:
    """The end of a text, the end of an assistant's turn, and any others at which `generate` stops."""
    listed, special = generation_config.eos_token_id, tokenizer.added_tokens_decoder
    stops = [tokenizer.eos_token_id]
    for chat in rendered_chats(tokenizer)[:1]:
        _, found, ending = chat.rpartition(CHATS[0][-1]["content"])
        ids = tokenizer.encode(ending, add_special_tokens=False) if found else []
        stops += [token for token in ids if token in special and special[token].special][:1]
    stops += [listed] if isinstance(listed, int) else listed or []
    return [token for token in dict.fromkeys(stops) if token is not None and 0 <= token < size]


def describe_vocabulary(tokenizer: Any, size: int, stops: list[int]) -> Metadata:
    """For a model with `size` rows in its embedding table, which may be padded beyond the tokenizer's."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise refusal(tokenizer, "it is not built on the tokenizers library, as one with a tokenizer.json is")
    spec = json.loads(backend.to_str())
    if spec["model"]["type"] != "BPE" or not spec["model"]["merges"]:
        raise refusal(tokenizer, f"it is a {spec['model']['type']} tokenizer, and only BPE with merges is supported")
    if not stops:
        raise refusal(tokenizer, "neither it nor the model's generation_config has an end-of-sequence token")
    merges = [each.split(" ") if isinstance(each, str) else each for each in spec["model"]["merges"]]
    by_id = {index: text for text, index in backend.get_vocab(with_added_tokens=True).items()}
    if max(spec["model"]["vocab"].values()) >= size:
        raise refusal(tokenizer, f"it has {len(by_id)} tokens and the model only {size}, so it is not the model's own")
    tokens = [by_id.get(index, f"[unused row {index}]") for index in range(size)]
    if len({text.partition("\0")[0] for text in tokens}) < size:
        raise refusal(tokenizer, "two of its tokens differ only after a NUL character")
    kind = require("gguf").TokenType
    kinds = [kind.NORMAL if index in by_id else kind.UNUSED for index in range(size)]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    is_byte_level = '"ByteLevel"' in json.dumps([spec["pre_tokenizer"], spec["decoder"]])
    for added in (each for each in spec["added_tokens"] if each["id"] < size):
        # Gemma lists runs of spaces as added tokens, but reaches them by merging.
        if added["special"] or is_byte_level or SPACE not in added["content"]:
            kinds[added["id"]] = kind.CONTROL if added["special"] else kind.USER_DEFINED
    if is_byte_level:
        found = {"model": "gpt2", "merges": [" ".join(pair) for pair in merges], "clean_spaces": False}
    elif spec["model"].get("byte_fallback") and _BYTES.issubset(tokens):
        # llama.cpp joins the pair whose result has the highest score, so scores restate the order of the merges.
        found = {"model": "llama", "pre": "default", "scores": [-float(ranks.get(each, 1e9)) for each in tokens]}
        kinds = [kind.BYTE if text in _BYTES else each for text, each in zip(tokens, kinds, strict=True)]
    else:
        raise refusal(tokenizer, "it neither works on bytes nor has a token for each byte to fall back on")
    found |= {"tokens": tokens, "token_type": list(map(int, kinds))} | _special_tokens(tokenizer, stops, size)
    return {f"tokenizer.ggml.{key}": value for key, value in found.items()} | _templates(tokenizer)


def _special_tokens(tokenizer: Any, stops: list[int], size: int) -> Metadata:
    bare, whole = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    before = next((index for index in range(len(whole)) if whole[index : index + len(bare)] == bare), 0)
    # llama.cpp's default for a missing start token is an ordinary one.
    start = next(each for each in (*whole[:before], tokenizer.bos_token_id, stops[0]) if each is not None)
    ids = {
        "bos_token_id": start,
        "unknown_token_id": tokenizer.unk_token_id,
        "padding_token_id": tokenizer.pad_token_id,
    }
    ids |= dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), stops, strict=False))
    found = {name: each for name, each in ids.items() if each is not None and each < size}
    return found | {"add_bos_token": before > 0, "add_eos_token": len(whole) > before + len(bare)}


def _templates(tokenizer: Any) -> Metadata:
    templates = tokenizer.chat_template or {}
    named = dict({"default": templates} if isinstance(templates, str) else templates)
    found: Metadata = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    found |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return found | ({"tokenizer.chat_templates": list(named)} if named else {})
