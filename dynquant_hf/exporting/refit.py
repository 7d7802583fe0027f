"""Makes a second packed model that compressed-tensors can hold, by loading the wanted weights with `portable=True`."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.draft import free_bytes
from dynquant_hf.exporting.wanted import Lazy, Wanted
from dynquant_hf.format import WIDTHS, trellis
from dynquant_hf.hf import DynQuantConfig
from dynquant_hf.interop.exporter import check_structure
from dynquant_hf.interop.portable import grid_of, served_as_floats
from dynquant_hf.nn import PackedModule, QuantExperts
from dynquant_hf.nn.experts import IMPLEMENTATION, bank_names
from dynquant_hf.nn.surgery import float_key, install, is_transposed, packed_modules
from dynquant_hf.plan.recipe import recipe_of
from dynquant_hf.solve.symmetric import fit_symmetric

# Every model can be made portable at this many bits per weight.
_FEWEST_BITS = 2.75


def float_skeleton(wanted: Wanted) -> PreTrainedModel:
    """The model as its config builds it, on the meta device. Raises if the export could not be loaded as that."""
    model, config = wanted.model, copy.deepcopy(wanted.model.config)
    for part in {id(each): each for each in (config, config.get_text_config(), *_sub_configs(config))}.values():
        vars(part).pop("quantization_config", None)
        if getattr(part, "_experts_implementation_internal", None) == IMPLEMENTATION:
            part._experts_implementation_internal = None
    with torch.device("meta"):
        skeleton = type(model)._from_config(config)
    ties = [pair for pair in skeleton.all_tied_weights_keys.items() if pair[0].endswith(".weight")]
    if not all(wanted.is_tied(*(key.removesuffix(".weight") for key in pair)) for pair in ties):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        with torch.device("meta"):
            skeleton = type(model)._from_config(config)
    shapes = {key: tuple(tensor.shape) for key, tensor in skeleton.state_dict().items()}
    for key in (*shapes, *wanted.tensors):
        if shapes.get(key) != (found := wanted.tensors[key].shape if key in wanted.tensors else None):
            raise ValueError(
                f"The model no longer matches its config, so an export would not load: {key} has the shape {found}, "
                f"and the config gives {shapes.get(key)}. Bring model.config up to date."
            )
    return skeleton


def _sub_configs(config: Any) -> list[Any]:
    return [each for name in config.sub_configs if (each := getattr(config, name, None)) is not None]


def layers_to_pack(wanted: Wanted, skeleton: PreTrainedModel) -> list[str]:
    """Raises if compressed-tensors cannot hold them."""
    tied = {key.removesuffix(".weight") for pair in skeleton.all_tied_weights_keys.items() for key in pair}
    tables = {name for name, module in skeleton.named_modules() if isinstance(module, nn.Embedding)}
    names = [name for name in (*wanted.packed, *wanted.unpacked) if name not in tied | tables]
    names = [name for name in names if not served_as_floats(skeleton, name)]
    check_structure(skeleton, names)
    return names


def refit(wanted: Wanted, skeleton: PreTrainedModel, bits: int | None, calibration: Any) -> PreTrainedModel:
    model, names = wanted.model, layers_to_pack(wanted, skeleton)
    modules = dict(skeleton.named_modules())
    floats = [name for name, each in modules.items() if isinstance(each, nn.Linear | nn.Embedding)]
    floats += [f"{name}.{bank}" for name, each in modules.items() for bank in bank_names(each)]
    head, table = skeleton.get_output_embeddings(), _input_table(skeleton)
    packs_head = any(modules.get(name) is head for name in names if head is not None)
    # The vocabulary stays float by default, and the draft is smaller if it is not named.
    skip = [name for name in floats if name not in names and (packs_head or modules.get(name, 0) not in (head, table))]
    config = DynQuantConfig(
        **{"bits": bits} if bits else _size_of(wanted, names),
        calibration=calibration,
        quantize_embeddings=packs_head,
        modules_to_not_convert=skip,
        portable=True,
    )
    aims = _aims(wanted, config.bits)
    stored = {key: each for key, each in aims.items() if key not in skeleton.all_tied_weights_keys}
    place = {"": _room_for(model)}
    result = type(model).from_pretrained(
        None, config=skeleton.config, state_dict=stored, quantization_config=config, dtype=model.dtype, device_map=place
    )
    _make_symmetric(result, aims)
    if model.can_generate():
        result.generation_config = model.generation_config
    return result


def _input_table(model: PreTrainedModel) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def _size_of(wanted: Wanted, names: list[str]) -> dict[str, Any]:
    """An affine model of one width keeps one width. A trellis is as accurate as something between two of them."""
    layouts = [wanted.packed[name].layout for name in names if name in wanted.packed]
    if len(widths := {each.bits for each in layouts}) == 1 and all(each.encoding != trellis.NAME for each in layouts):
        least = max(widths) + (wanted.original is None)
        return {"bits": min((each for each in WIDTHS if each >= least), default=max(WIDTHS))}
    return {"target_bits": max(wanted.bits_needed(names), _FEWEST_BITS)}


def _aims(wanted: Wanted, bits: int | None) -> dict[str, Lazy]:
    """The wanted tensors, with noise of one step where packed values plus a small update would find their old grid.

    On that grid the update would round away. With the noise it survives on average.
    """

    def spread(name: str, layer: PackedModule) -> Tensor:
        weight, layout = wanted.tensors[float_key(name, layer)].read(), layer.layout
        steps = grid_of(layer.packed)[0].repeat_interleave(layout.group_length, 1)[:, : layout.in_features]
        noise = torch.rand(weight.shape, generator=torch.Generator().manual_seed(0), device="cpu") - 0.5
        return weight + steps.view_as(weight).to(weight.device) * noise.to(weight.device)

    tensors = dict(wanted.tensors)
    for name, layer in wanted.packed.items() if wanted.original is None else ():
        is_changed = name in wanted.adapters or getattr(layer, "dense", None) is not None
        has_plain_grid = not (layer.layout.has_col_scale or layer.layout.has_perm)
        if is_changed and has_plain_grid and layer.bits == bits and not isinstance(layer, nn.Embedding):
            key = float_key(name, layer)
            tensors[key] = replace(tensors[key], read=partial(spread, name, layer))
    return tensors


def _room_for(model: PreTrainedModel) -> torch.device:
    """The model's device, if the second model and its draft fit there beside it."""
    size = sum(tensor.nbytes for tensor in model.parameters())
    return model.device if free_bytes(model.device) > 2 * size else torch.device("cpu")


def _make_symmetric(model: PreTrainedModel, aims: dict[str, Lazy]) -> None:
    """transformers reads no zero points of experts, and Marlin none at 8 bits."""
    recipe = recipe_of(model)
    statistics = recipe.findings.statistics if recipe else {}
    for name, layer in packed_modules(model).items():
        if isinstance(layer, QuantExperts) or layer.bits == 8:
            weight = aims[float_key(name, layer)].read().to(layer.packed.device)
            weight = weight.mT if is_transposed(model, name) else weight
            importance = statistics[name].inputs.float() + 0.01 if name in statistics else None
            install(model, name, fit_symmetric(weight.reshape(-1, *weight.shape[-2:]), layer.layout, importance))
