"""Which tensors a checkpoint must hold, and which transformers may make up without harm."""

import re
from collections.abc import Set

from torch import nn
from transformers import PreTrainedModel

# The ends of the names of classes whose head predicts tokens.
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_LEARNED_BUFFERS = ("running_mean", "running_var", "correction_bias")


def needed_tensors(model: PreTrainedModel, held: Set[str]) -> list[str]:
    """`held` are the tensors that the checkpoint has. The others must be fixed, unused, or in a new part."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    shared = {id(parameters[key]) for key in held if key in parameters}
    keys = [key for key, each in parameters.items() if each.requires_grad and id(each) not in shared]
    keys += [key for key in model.state_dict() if key.endswith(_LEARNED_BUFFERS)]
    kinds = {_kind(key) for key in held}
    keys = [key for key in keys if not _is_optional(model, key, kinds)]
    if type(model).__name__ in (model.config.architectures or ()):
        return keys
    parts = _old_parts(model, held)
    return [key for key in keys if key.startswith(parts)]


def _kind(key: str) -> str:
    """The name that a tensor shares with its like in other blocks."""
    return re.sub(r"\.\d+\.", ".*.", key)


def _is_optional(model: PreTrainedModel, key: str, held_kinds: Set[str]) -> bool:
    owner, _, name = key.rpartition(".")
    # Published checkpoints often lack a mask token, a computed table of positions, or a pooler that no head reads.
    if "mask" in name or "Sinusoidal" in type(model.get_submodule(owner)).__name__:
        return True
    if "pooler" in owner.split(".") and "Classification" not in type(model).__name__:
        return True
    # An option can add something to every block: biases, which start at zero, or a decoder's cross-attention.
    is_added = _kind(key) != key and _kind(key) not in held_kinds
    return is_added and (name == "bias" or ("cross" in key and getattr(model.config, "add_cross_attention", False)))


def _old_parts(model: PreTrainedModel, held: Set[str]) -> tuple[str, ...]:
    """The prefixes of what the class that was saved must have had too."""
    saved_as, base, parts = model.config.architectures or (), model.base_model, []
    for name, part in base.named_children():
        prefix = f"{name}." if base is model else f"{model.base_model_prefix}.{name}."
        is_basic = isinstance(part, nn.Embedding) or "Norm" in type(part).__name__ or name == "embeddings"
        if is_basic or any(key.startswith(prefix) for key in held):
            parts.append(prefix)
    if model.can_generate() and (not saved_as or any(name.endswith(_LANGUAGE_MODELS) for name in saved_as)):
        head = model.get_output_embeddings()
        parts += [f"{name}.weight" for name, module in model.named_modules() if module is head]
    return tuple(parts)
