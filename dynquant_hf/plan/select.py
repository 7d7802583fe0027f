"""Which weights are packed, found by inspecting the model, and why each of the others is not."""

import copy
import warnings
from collections.abc import Container, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dynquant_hf.nn.experts import bank_names
from dynquant_hf.nn.naming import is_repeated, matches
from dynquant_hf.nn.surgery import float_shape, is_transposed
from dynquant_hf.nn.target import Target, kept_in_float32

EMBEDDING_REASON = "embedding or output head; quantize_embeddings=True packs it"
USER_REASON = "named in modules_to_not_convert"
_HEAD_REASON = "task head"
_NEW_REASON = "not in the checkpoint"
# A warning is due when more than this share of all weights stays float for other reasons than these.
_EXPECTED_REASONS = (EMBEDDING_REASON, USER_REASON, _HEAD_REASON, _NEW_REASON, "lookup table")
_UNEXPECTED_SHARE = 0.1
# Serving engines run these as one product, so `portable=True` stores them in one scheme.
# Engines fuse by name, whatever a model's code does, so inspection cannot replace this list.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


@dataclass(frozen=True)
class Selection:
    targets: list[Target]
    kept_float: dict[str, str]  # parameter name: reason


def select(
    model: PreTrainedModel, stored_keys: Container[str] | None, skip: Sequence[str], embeddings: bool
) -> Selection:
    """`model` is a float skeleton. `stored_keys` are its parameters that the checkpoint holds, if known."""
    ties: dict[str, list[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        ties.setdefault(source, [source]).append(target)
    sharing = {key: keys for keys in ties.values() for key in keys}
    vocabulary = _vocabulary_keys(model)
    targets, kept = [], {}
    for key, parameter in model.named_parameters():
        keys = sharing.get(key, [key])
        if parameter.dim() < 2 or key != keys[0]:
            continue
        is_vocabulary = not vocabulary.isdisjoint(keys)
        stored = [other for other in keys if stored_keys is None or other in stored_keys]
        if any(matches(pattern, name) for pattern in skip for other in keys for name in _skip_names(model, other)):
            reason = USER_REASON
        elif not stored:
            reason = _NEW_REASON
        elif is_vocabulary and not embeddings:
            reason = EMBEDDING_REASON
        elif len(keys) > 1 and not is_vocabulary:
            reason = "shared between modules"
        else:
            reason = next(filter(None, (_reason(model, other, is_vocabulary) for other in keys)), "")
        if reason:
            kept[key] = reason
        else:
            name, *tied = (other.removesuffix(".weight") for other in sorted(keys, key=lambda k: k != stored[0]))
            shape, transposed = float_shape(model, name), is_transposed(model, name)
            targets.append(Target(name, stored[0], shape, transposed, is_vocabulary, tuple(tied)))
    return Selection(targets, kept)


def warn_about(model: PreTrainedModel, selection: Selection, skip: Sequence[str]) -> None:
    """Say what a user would not expect of this selection."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    if unmatched := [pattern for pattern in skip if not any(matches(pattern, name) for name in names)]:
        warnings.warn(
            f"modules_to_not_convert has {unmatched}, which matches no module of {type(model).__name__}. "
            "A name must cover whole parts of a module's path, as 'mlp.gate_proj' or 'layers.0' do.",
            stacklevel=1,
        )
    sizes = {key: model.get_parameter(key).numel() for key in selection.kept_float}
    unexpected = {key: size for key, size in sizes.items() if selection.kept_float[key] not in _EXPECTED_REASONS}
    share = sum(unexpected.values()) / max(1, sum(sizes.values()) + sum(target.numel for target in selection.targets))
    if share > _UNEXPECTED_SHARE:
        largest = max(unexpected, key=lambda key: unexpected[key])
        warnings.warn(
            f"{share:.0%} of the weights of {type(model).__name__} cannot be packed and stay float, such as "
            f"{largest} ({selection.kept_float[largest]}). dynquant_hf.report(model) lists them.",
            stacklevel=1,
        )


def _vocabulary_keys(model: PreTrainedModel) -> set[str]:
    """The token tables and the output head, but not small tables such as positions."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        table = None
    rows, head = getattr(table, "num_embeddings", None), model.get_output_embeddings()
    return {
        f"{name}.weight"
        for name, module in model.named_modules()
        if module is head or (isinstance(module, nn.Embedding) and module.num_embeddings == rows)
    }


def _skip_names(model: nn.Module, key: str) -> list[str]:
    """The two banks of an experts module stay float together."""
    owner, _, attribute = key.rpartition(".")
    banks = bank_names(model.get_submodule(owner))
    return [f"{owner}.{bank}" for bank in banks] if attribute in banks else [key]


def _reason(model: PreTrainedModel, key: str, is_vocabulary: bool) -> str:
    """Why the parameter `key` stays float, or nothing."""
    name, _, attribute = key.rpartition(".")
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if attribute in bank_names(module):
        return ""
    if attribute != "weight" or not isinstance(module, nn.Linear | Conv1D | nn.Embedding) or module.weight.dim() != 2:
        routes = module.get_parameter(attribute).dim() == 2 and _is_router(
            model, name, len(module.get_parameter(attribute))
        )
        return "router" if routes else f"no packed form of {type(module).__name__}"
    if isinstance(module, nn.Embedding):
        return "" if is_vocabulary and module.max_norm is None else "lookup table"
    if isinstance(parent, nn.MultiheadAttention):
        return "read directly by MultiheadAttention"
    if not _is_plain_linear(module):
        return f"{type(module).__name__} has a forward of its own"
    if is_vocabulary:
        return ""
    _, n, k = float_shape(model, name)
    if kept_in_float32(model)(key):
        return "the model keeps it in float32"
    if model.base_model is not model and not is_repeated(name) and not _inside(model.base_model, module):
        return _HEAD_REASON
    if _is_router(model, name, n):
        return "router"
    if min(n, k) < 16 or (n < 64 and 16 * n <= k):
        return "tiny projection"
    return ""


def _inside(container: nn.Module, module: nn.Module) -> bool:
    return any(other is module for other in container.modules())


def _is_router(model: nn.Module, name: str, outputs: int) -> bool:
    """A projection with one output for each expert of a module beside it, or beside its parent."""
    parts = name.split(".")
    for depth in (1, 2):
        experts = getattr(model.get_submodule(".".join(parts[:-depth])), "experts", None)
        if isinstance(experts, nn.Module):
            count = getattr(experts, "num_experts", None) or len(list(experts.children()))
            return count == outputs and "experts" not in parts[-depth:]
    return False


def _is_plain_linear(module: nn.Module) -> bool:
    """Whether the module computes just `x @ W.T + bias`. A subclass's own forward is tried on large inputs."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return "forward" not in vars(module)
    own_state = vars(module).keys() - vars(nn.Linear(1, 1, device="meta")).keys() - {"_is_hf_initialized"}
    if own_state or module._modules or module._buffers or module._parameters.keys() != {"weight", "bias"}:
        return False
    generator, trial = torch.Generator().manual_seed(0), copy.copy(module)
    x, weight = torch.randn(2, 3, 8, generator=generator, dtype=torch.float32, device="cpu")
    bias = None if module.bias is None else x[:, 0]
    vars(trial)["_parameters"] = {"weight": weight, "bias": bias}
    try:
        return torch.allclose(trial.forward(x * 1e4), nn.functional.linear(x * 1e4, weight, bias), rtol=1e-5, atol=0.01)
    except Exception:  # whatever it needs beyond one input, a QuantLinear would not provide
        return False


def fused_sets(targets: list[Target]) -> list[list[Target]]:
    """Every target, in sets. All expert banks form one, because transformers reads them with a single scheme."""
    sets: dict[object, list[Target]] = {}
    for target in targets:
        parent, _, leaf = target.name.rpartition(".")
        siblings = next((names for names in _SIBLINGS if leaf in names), leaf)
        sets.setdefault("banks" if target.key == target.name else (parent, siblings), []).append(target)
    return list(sets.values())
