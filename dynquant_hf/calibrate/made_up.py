"""Inputs for any model, made up from its config and from the names of its arguments.

A config does not say how inputs are laid out. So there are several recipes, and the caller takes the first that runs.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from inspect import Parameter
from itertools import product
from typing import Any

import torch
from torch import Generator, Tensor
from transformers import PreTrainedConfig

from dynquant_hf.calibrate import signals
from dynquant_hf.calibrate.running import Batch

#: Makes a batch of one example.
Recipe = Callable[[Generator], Batch]
Arguments = Mapping[str, Parameter]

_TOKENS, _FRAMES = 48, 300
# Models with larger images than this are first tried at half their size, which takes a quarter of the work.
_PIXELS = 256


def recipes(config: PreTrainedConfig, arguments: Arguments, main: str) -> Iterator[Recipe]:
    """For a function with these `arguments`: first its `main` input alone, then every kind that it takes."""
    kinds = {"input_ids": _text, "pixel_values": _images, "input_features": _sound, "input_values": _sound}
    found = {name: list(kind(config, arguments, name)) for name, kind in kinds.items() if name in arguments}
    yield from found.get(main, ())
    if found.keys() - {main}:
        for together in product(*found.values()):
            yield partial(_joined, together)


def _joined(parts: tuple[Recipe, ...], generator: Generator) -> Batch:
    return {name: tensor for recipe in parts for name, tensor in recipe(generator).items()}


def _setting(config: PreTrainedConfig, part: str, *names: str) -> Any:
    """The first of `names` in the config of that `part`, or else in the model's own, or in that of its encoder."""
    holders = [getattr(config, name, None) for name in (part, "encoder", "encoder_config", "backbone_config")]
    values = (getattr(holder, name, None) for holder in (holders[0], config, *holders[1:]) for name in names)
    return next((value for value in values if value is not None), None)


def random_text(config: PreTrainedConfig, generator: Generator) -> Tensor:
    """Ids `[1, T]`, between the first and last tokens that the config names."""
    setting = partial(_setting, config, "text_config")
    limit = setting("max_position_embeddings", "max_target_positions") or 0
    vocabulary = setting("vocab_size")
    ids = signals.tokens(generator, min(_TOKENS, limit - 2) if limit > 3 else _TOKENS, vocabulary)
    ends = setting("cls_token_id", "bos_token_id"), setting("sep_token_id", "eos_token_id")
    for place, token in zip((0, -1), ends, strict=True):
        if isinstance(token, int) and 0 <= token < vocabulary:
            ids[ids == token] = vocabulary // 2  # some heads count these tokens
            ids[place] = token
    return ids[None]


def _text(config: PreTrainedConfig, arguments: Arguments, name: str) -> Iterator[Recipe]:
    def make(choices: tuple[int, ...], generator: Generator) -> Batch:
        ids = random_text(config, generator)
        ids = ids.view(1, *choices, -1)
        return {name: ids} | ({"attention_mask": torch.ones_like(ids)} if "attention_mask" in arguments else {})

    if _setting(config, "text_config", "vocab_size"):
        yield partial(make, ())
        yield partial(make, (1,))  # for a multiple-choice head


def _images(config: PreTrainedConfig, arguments: Arguments, name: str) -> Iterator[Recipe]:
    setting = partial(_setting, config, "vision_config")
    channels, size = setting("num_channels", "in_channels") or 3, setting("image_size") or 224
    height, width = size[-2:] if isinstance(size, list | tuple) else (size, size)

    def make(frames: tuple[int, ...], height: int, width: int, generator: Generator) -> Batch:
        batch = {name: signals.image(generator, channels, height, width).repeat(1, *frames, 1, 1, 1)}
        sizes = torch.tensor([[height, width]], device="cpu")
        return batch | ({"image_sizes": sizes} if _is_required(arguments, "image_sizes") else {})

    def make_patches(patch: int, side: int, generator: Generator) -> Batch:
        """A list of patches, in which those that are later merged follow each other."""
        merge, frames = setting("spatial_merge_size") or 1, setting("temporal_patch_size") or 1
        pixels = signals.image(generator, channels, side * merge * patch, side * merge * patch)
        pixels = pixels.view(channels, 1, side, merge, patch, side, merge, patch).expand(-1, frames, *[-1] * 6)
        grid = torch.tensor([[1, side * merge, side * merge]], device="cpu")
        return {name: pixels.permute(2, 5, 3, 6, 0, 1, 4, 7).flatten(0, 3).flatten(1), "image_grid_thw": grid}

    if "image_grid_thw" in arguments and isinstance(patch := setting("patch_size"), int):
        yield partial(make_patches, patch, 8)
    video = setting("num_frames")
    for frames in [(video,)] * bool(video) + [(), (1,), (2,)]:  # a second axis counts frames, images or tiles
        for shrink in (2, 1) if max(height, width) > _PIXELS else (1,):
            yield partial(make, frames, height // shrink, width // shrink)


def _sound(config: PreTrainedConfig, arguments: Arguments, name: str) -> Iterator[Recipe]:
    setting = partial(_setting, config, "audio_config")
    bins = setting("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_feat_size")

    def with_mask(values: Tensor, length: int) -> Batch:
        masks = [each for each in arguments if each.endswith("mask") and _is_required(arguments, each)]
        return {name: values[None]} | dict.fromkeys(masks, torch.ones(1, length, dtype=torch.bool, device="cpu"))

    def make_wave(channels: tuple[int, ...], generator: Generator) -> Batch:
        return with_mask(signals.speech(generator, _FRAMES).view(*channels, -1), _FRAMES * signals.HOP)

    def make_window(frames: int, generator: Generator) -> Batch:
        spoken = 0.3 + 0.7 * float(torch.rand((), generator=generator, device="cpu"))
        return with_mask(signals.log_mel(generator, bins, frames, spoken), frames)

    def make_frames(frames: int, generator: Generator) -> Batch:
        values = signals.log_mel(generator, bins, frames).T
        return with_mask((values - values.mean()) / values.std(), frames)

    if name == "input_values":
        yield partial(make_wave, ())
        yield partial(make_wave, (1,))
    if bins:
        if positions := setting("max_source_positions"):  # of a fixed window, whose frames are halved
            yield partial(make_window, 2 * positions)
        yield partial(make_frames, setting("max_length") or _FRAMES)


def _is_required(arguments: Arguments, name: str) -> bool:
    return name in arguments and arguments[name].default is Parameter.empty
