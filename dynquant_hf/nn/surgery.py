"""Puts packed weights into a model, and takes them out again."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from dynquant_hf.format import TENSOR_NAMES, PackedWeight
from dynquant_hf.nn.embedding import QuantEmbedding
from dynquant_hf.nn.experts import IMPLEMENTATION, QuantExperts, bank_names
from dynquant_hf.nn.linear import QuantLinear
from dynquant_hf.nn.matrix import PackedMatrix, _say_float
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.nn.packed import PackedModule


def packed_modules(model: nn.Module) -> dict[str, PackedModule]:
    """Under every name that they have."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, PackedModule)}


def uncounted_weights(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """What to add to the elements of `model.parameters()` for the number of weights that they stand for."""
    modules = packed_modules(model).values()
    tables = {id(each.packed.codes) for each in modules if exclude_embeddings and isinstance(each, QuantEmbedding)}
    weights = {id(each.packed.codes): each.packed for each in modules}
    return sum(
        (0 if key in tables else weight.layout.numel) - sum(tensor.numel() for tensor in weight.tensors().values())
        for key, weight in weights.items()
    )


def float_key(name: str, module: PackedModule) -> str:
    """The name of the float parameter that a packed module replaced."""
    return name if isinstance(module, QuantExperts) else f"{name}.weight"


def float_shape(model: nn.Module, name: str) -> tuple[int, int, int]:
    """`(experts, out, in)` of the layer or bank `name`. Raises if it is nothing that can be packed."""
    parent, attribute = _owner(model, name)
    layer = getattr(parent, attribute)
    if isinstance(layer, PackedModule):
        return layer.layout.experts, layer.layout.out_features, layer.layout.in_features
    if attribute in bank_names(parent):
        experts, rows, columns = layer.shape
    elif isinstance(layer, nn.Linear | nn.Embedding | Conv1D) and layer.weight.dim() == 2:
        experts, (rows, columns) = 1, layer.weight.shape
    else:
        raise ValueError(f"a {type(layer).__name__} cannot hold a packed weight.")
    return (experts, columns, rows) if is_transposed(model, name) else (experts, rows, columns)


def is_transposed(model: nn.Module, name: str) -> bool:
    """Whether the float form of `name` has its inputs first."""
    parent, attribute = _owner(model, name)
    if attribute in bank_names(parent):
        return bool(parent.is_transposed)
    layer = getattr(parent, attribute)
    return issubclass(getattr(layer, "float_class", type(layer)), Conv1D)


def install(model: nn.Module, name: str, weight: PackedWeight) -> PackedModule:
    """Make the layer or bank `name` hold `weight`."""
    layout, expected = weight.layout, float_shape(model, name)
    if (layout.experts, layout.out_features, layout.in_features) != expected:
        raise ValueError(f"the model needs (experts, out_features, in_features) = {expected}, not {layout}.")
    parent, attribute = _owner(model, name)
    layer = getattr(parent, attribute)
    if attribute not in bank_names(parent):
        return (QuantEmbedding if isinstance(layer, nn.Embedding) else QuantLinear).take_over(layer, weight)
    bank = QuantExperts(weight, layer.float_dtype if isinstance(layer, QuantExperts) else layer.dtype)
    bank.backend_choice = getattr(layer, "backend_choice", bank.backend_choice)
    delattr(parent, attribute)
    setattr(parent, attribute, bank.train(parent.training))
    return bank


def route_experts(model: PreTrainedModel) -> None:
    """Send the calls of experts modules with packed banks to our implementation."""
    for name, module in model.named_modules():
        packed = [isinstance(getattr(module, bank), QuantExperts) for bank in bank_names(module)]
        if any(packed):
            if not all(packed):
                raise ValueError(f"Only one of the two expert banks of {name} is packed; they go together.")
            module.config._experts_implementation_internal = IMPLEMENTATION


def tie_packed(model: PreTrainedModel) -> None:
    """Restate transformers' table of tied weights in terms of the tensors that the layers now hold."""
    ties = {}
    for pair in model.all_tied_weights_keys.items():
        (target, tensor), (source, _) = (key.rpartition(".")[::2] for key in pair)
        layers = model.get_submodule(target), model.get_submodule(source)
        layouts = [layer.layout if isinstance(layer, PackedModule) else None for layer in layers]
        if tensor in TENSOR_NAMES and layouts == [None, None]:
            ties[f"{target}.weight"] = f"{source}.weight"
        elif tensor not in ("weight", *TENSOR_NAMES) or layouts == [None, None]:
            ties[pair[0]] = pair[1]
        elif layouts[0] is not None and layouts[0] == layouts[1]:
            ties |= {f"{target}.{name}": f"{source}.{name}" for name in layouts[0].tensor_specs()}
    model.all_tied_weights_keys = ties
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            try:
                part.get_expanded_tied_weights_keys()
            except ValueError:  # a table of patterns, which are matched against parameters; `weight` is none now
                held = rf".(weight|{'|'.join(TENSOR_NAMES)})$"
                pairs = part._tied_weights_keys.items()
                part._tied_weights_keys = {t.replace(".weight", held): s.replace(".weight", held) for t, s in pairs}


def settle(model: PreTrainedModel) -> None:
    """Layers that were written to become float, and the config stops tying what is no longer tied."""
    for module in packed_modules(model).values():
        if isinstance(module, PackedMatrix) and module.dense is not None:
            module.become_float()
    settle_banks(model)
    for pair in model.all_tied_weights_keys.items():
        if pair[0].endswith(".codes"):
            layers = [model.get_submodule(key.removesuffix(".codes")) for key in pair]
            first, second = (layer.codes if isinstance(layer, PackedMatrix) else layer.weight for layer in layers)
            if first is not second and not (first.is_meta or second.is_meta):
                forget_ties(model)
    tie_packed(model)


def settle_banks(model: nn.Module) -> None:
    """Banks with a merged adapter become float, and so does the other bank of their module."""
    merged = [name for name, each in packed_modules(model).items() if isinstance(each, QuantExperts) and each.merged]
    if merged:
        _say_float()
        _unpack_banks(model, {_owner(model, name)[0] for name in merged}, None, trainable=False)


@torch.no_grad()
def _unpack_banks(model: nn.Module, owners: set[Any], dtype: torch.dtype | None, trainable: bool) -> None:
    for experts in owners:
        floats: dict[str, Tensor] = {}
        for name, bank in list(experts.named_children()):
            if isinstance(bank, QuantExperts):
                weight = bank.decode_bank(dtype or bank.float_dtype)
                floats[name] = nn.Parameter(weight.mT.contiguous() if experts.is_transposed else weight, trainable)
        for name in floats:
            delattr(experts, name)
        set_float_banks(experts, floats)
    packed = [name for name, each in packed_modules(model).items() if isinstance(each, QuantExperts)]
    still_used = {id(getattr(_owner(model, name)[0], "config", None)) for name in packed}
    for experts in owners:
        if id(experts.config) not in still_used:
            experts.config._experts_implementation_internal = "grouped_mm"


def set_float_banks(experts: Any, banks: dict[str, Tensor]) -> None:
    """Give `experts` these parameters in the float class's order, by which PEFT nests and names their adapters."""
    held = experts._parameters | banks
    order = [bank + suffix for bank in ("gate_up_proj", "up_proj", "down_proj") for suffix in ("", "_bias")]
    experts._parameters.clear()
    experts._parameters.update({name: held[name] for name in order if name in held} | held)


@contextmanager
def unscaled(model: nn.Module) -> Iterator[None]:
    """RWKV divides some weights for inference. Inside this context they are, and stay, as in its checkpoint."""
    part: Any
    with ExitStack() as undo:
        for part in model.modules():
            if "layers_are_rescaled" in vars(part):
                with overriding(part, training=True):
                    part._rescale_layers()
                undo.enter_context(overriding(part, _rescale_layers=lambda: None))
        yield


def forget_ties(model: PreTrainedModel) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = {}


@torch.no_grad()
def unpack_model(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Turn every packed layer back into its float class, in place. Tied layers stay tied."""
    decoded: dict[int, Any] = {}
    modules = packed_modules(model)
    identities = {name: id(module.packed.codes) for name, module in modules.items()}
    owners = {_owner(model, name)[0] for name, module in modules.items() if isinstance(module, QuantExperts)}
    _unpack_banks(model, owners, dtype, trainable=True)
    for name, module in modules.items():
        if isinstance(module, PackedMatrix):  # no longer so if it was met under another name
            shared = module.dense is None
            module.become_float(decoded.get(identities[name]) if shared else None, dtype)
            module.weight.requires_grad_()
            if shared:
                decoded[identities[name]] = module.weight


def _owner(model: nn.Module, name: str) -> tuple[Any, str]:
    """Adapters on banks wrap their owner, and `name` may leave those wrappers out."""
    path, _, attribute = name.rpartition(".")
    parent: Any = model.get_submodule(path)
    while not hasattr(parent, attribute) and "base_layer" in parent._modules:
        parent = parent.base_layer
    return parent, attribute
