"""Restates a message that was written for Python callers in the options of a command."""

import re
from collections.abc import Callable, Collection

# `bits`, `group_size` and `format` are left as they are, because messages also quote them from a checkpoint's config.
_NAMES = (
    "base|calibration|dtype|encoding|max_size|max_tokens|modules_to_not_convert|overrides|portable"
    "|quantize_embeddings|target_bits|trust_remote_code"
)
_OPTION = re.compile(
    rf"""(?<![^\s(`])({_NAMES})(?:(=)(\{{.*?\}}|'[^']*'|"\w*"|(?:True|False|None)\b|torch\.|)|(?=[\s,;]|\.?$))"""
)
_VALUES = {"True": "", "False": " none", "None": " none"}
# Advice for which the command line has another way.
_PHRASES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r" to merge_lora": "",
    r"\bor torch\.(?=b?float)": "or ",
    r"pass (quantize_embeddings|portable)=False": r"leave out \1=True",
    r"pass token ids, or ": "",
    r"\b(bits|group_size|effort)='?(\S+?)'?(?= needs the affine| cannot apply)": lambda found: (
        f"--{found[1].replace('_', '-')} {found[2]}"
    ),
    rf"Leave (bits|group_size|effort|{_NAMES}) out": lambda found: f"Leave --{found[1].replace('_', '-')} out",
    r"with a device_map": "with a --device",
    r"dynquant_hf\.report\(model\)": "`dynquant inspect`",
    r"DynQuantConfig\(modules_to_not_convert=\['(\w+)'\]\)": r"`dynquant quantize --skip \1`",
    r"(?<=with )modules_to_not_convert=\[(.*?)\]": lambda found: " ".join(
        f"--skip {name}" for name in re.findall("'(.*?)'", found[1])
    ),
    r"pass the quantization_config that it was trained with, or ": "",
    r"pass the quantization_config that the adapter was trained with": "name a saved copy of that base with --model",
    r"load it onto a saved copy with PeftModel\.from_pretrained": "name a saved copy with --model",
    r"open it with AutoPeftModelForCausalLM or the like, and no quantization_config": (
        "leave out --model, or give it the checkpoint that the base was loaded from"
    ),
}


def for_command(message: str, options: Collection[str]) -> str:
    """`options` are the command's, by their Python names."""

    def flag(found: re.Match[str]) -> str:
        name, sign, value = found.groups()
        if name not in options or not (sign or "_" in name):  # a bare "base" or "dtype" is an ordinary word
            return found[0]
        if name == "overrides":
            return (
                " ".join(f"--override {key}={bits}" for key, bits in re.findall(r"'(.*?)': (\d+)", value)) or found[0]
            )
        text = f"--{name.replace('_', '-')}"
        if not sign or (not value and re.match(r"[.,;]?(\s|$)", found.string[found.end() :])):
            return text
        return text + _VALUES.get(value, " " + value.removeprefix("torch.").strip("'\""))

    for pattern, replacement in _PHRASES.items():
        message = re.sub(pattern, replacement, message)
    return _OPTION.sub(flag, message)
