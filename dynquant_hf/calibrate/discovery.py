"""Finds the parts of a model that can be run, and fills each with the user's inputs or with made-up ones."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.inputs import spread
from dynquant_hf.calibrate.made_up import random_text, recipes
from dynquant_hf.calibrate.part import Part
from dynquant_hf.calibrate.running import Batch, ProbeError
from dynquant_hf.calibrate.text import sample_answers, start_token
from dynquant_hf.nn import PackedModule

# Methods that run one tower of a model, and the input that each needs.
TOWERS = {
    "get_text_features": "input_ids",
    "get_image_features": "pixel_values",
    "get_audio_features": "input_features",
}
# Examples are counted by the rows that they send through the busiest layer. A third more are held out.
_MADE_UP_ROWS, _GIVEN_ROWS, _BATCH_ROWS = 1024, 4096, 256
_FEWEST, _MOST = 3, 48
_ANSWER_TOKENS, _ANSWER_LENGTHS = 768, (24, 128)
# A decoder that may not stop repeats one phrase, which would show its layers only a handful of different inputs.
_NO_LOOPS: dict[str, Any] = {"no_repeat_ngram_size": 2}


def entries(model: PreTrainedModel) -> Iterator[Part]:
    """Ways to run `model`, without inputs yet: its towers, all of it, and then the models inside it."""
    for method in TOWERS:
        if owner := next((each for each in (model, model.base_model) if hasattr(each, method)), None):
            yield Part(owner, method)
    yield from (Part(each) for each in model.modules() if isinstance(each, PreTrainedModel))


def fill_made_up(part: Part, generator: Generator, scale: int) -> set[nn.Module]:
    """Give `part` inputs by the first recipe that runs, and return the layers that they reach.

    `scale` multiplies their number.
    """
    main = TOWERS.get(part.method, part.model.main_input_name)
    errors = []
    for recipe in recipes(part.model.config, part.arguments, main):
        try:
            reached, rows = _try(part, _with_random_answer(part, recipe(generator), generator))
        except ProbeError as error:
            errors.append(error)
            continue
        _deal(part, [recipe(generator) for _ in range(scale * _count(_MADE_UP_ROWS, rows))], rows, generator)
        part.made_up = True
        return reached
    raise errors[0] if errors else ProbeError(f"no {main} can be made up from its config")


def fill_given(part: Part, examples: list[Batch], generator: Generator, scale: int) -> set[nn.Module]:
    """The same with the user's `examples`, of which `part` takes the tensors that it has arguments for."""
    if part.model.config.is_encoder_decoder and part.method == "forward":
        examples = [_labels_as_answer(part.model, each) for each in examples]
    taken = part.arguments.keys() - {"labels"}
    examples = [{name: value for name, value in each.items() if name in taken} for each in examples]
    reached, rows = _try(part, _with_random_answer(part, examples[0], generator))
    _deal(
        part, [examples[index] for index in spread(len(examples), scale * _count(_GIVEN_ROWS, rows))], rows, generator
    )
    return reached


def _count(wanted: int, rows: int) -> int:
    return min(_MOST, max(_FEWEST, wanted * 4 // (3 * rows)))


def _try(part: Part, batch: Batch) -> tuple[set[nn.Module], int]:
    """The layers that `batch` reaches, and the most rows that one of them gets."""
    rows: dict[nn.Module, int] = {}

    def check(name: str, layer: Any, args: tuple[Any, ...]) -> None:
        """A wrong input must neither pass for a fault of our kernels, nor trip an assertion on a GPU."""
        if not (args and isinstance(x := args[0], Tensor) and x.numel()):
            return
        if isinstance(layer, nn.Embedding):
            looks_up = isinstance(layer, PackedModule) or type(layer) is nn.Embedding  # a subclass may take anything
            if looks_up and not 0 <= int(x.min()) <= int(x.max()) < layer.num_embeddings:
                raise ProbeError(f"{name} has {layer.num_embeddings} rows, and got ids up to {int(x.max())}")
            rows[layer] = 1
        elif x.shape[-1] != layer.layout.in_features:
            raise ProbeError(f"{name} got {x.shape[-1]} inputs and not {layer.layout.in_features}")
        else:
            rows[layer] = max(rows.get(layer, 1), x.numel() // x.shape[-1])

    with ExitStack() as hooks:
        for name, layer in part.model.named_modules():
            if isinstance(layer, nn.Embedding | PackedModule):
                hooks.enter_context(layer.register_forward_pre_hook(partial(check, name)))
        if not part.run(batch).tensors:
            raise ProbeError("it returns no floats")
    return set(rows), max(rows.values(), default=1)


def _deal(part: Part, examples: list[Batch], rows: int, generator: Generator) -> None:
    """Hold out every fourth example, and stack the others into batches. A lone example serves for both."""
    if _needs_answer(part, examples[0]):
        examples = _answered(part, examples, generator)
    held = examples[len(examples) > 1 :: 4]
    kept = [each for index, each in enumerate(examples) if index % 4 != 1]
    part.batches, part.held_out = (_stacked(each, max(1, _BATCH_ROWS // rows)) for each in (kept, held))


def _stacked(examples: list[Batch], size: int) -> list[Batch]:
    """Examples of equal shapes, `size` at a time."""
    alike: dict[Any, list[Batch]] = {}
    for each in examples:
        alike.setdefault(tuple((name, value.shape) for name, value in each.items()), []).append(each)
    groups = [same[start : start + size] for same in alike.values() for start in range(0, len(same), size)]
    return [{name: torch.cat([each[name] for each in group]) for name in group[0]} for group in groups]


def _needs_answer(part: Part, batch: Batch) -> bool:
    return part.model.config.is_encoder_decoder and "decoder_input_ids" in part.arguments.keys() - batch.keys()


def _with_random_answer(part: Part, batch: Batch, generator: Generator) -> Batch:
    """Without a head to write with, a decoder reads the encoder's text, or random text."""
    if not _needs_answer(part, batch):
        return batch
    config = part.model.config
    if "input_ids" in batch and not part.model.can_generate():
        return batch | {"decoder_input_ids": batch["input_ids"]}
    ids = random_text(getattr(config, "decoder", None) or config, generator)
    return batch | {"decoder_input_ids": ids.repeat(len(next(iter(batch.values()), ids)), 1)}


def _answered(part: Part, examples: list[Batch], generator: Generator) -> list[Batch]:
    """Each example with what the decoder writes for it."""
    if not part.model.can_generate():
        return [_with_random_answer(part, each, generator) for each in examples]
    length = min(max(_ANSWER_TOKENS // len(examples), _ANSWER_LENGTHS[0]), _ANSWER_LENGTHS[1])
    answered = []
    for batch in _stacked(examples, 16):
        inputs: dict[str, Any] = part.placed(batch) | _NO_LOOPS
        batch["decoder_input_ids"] = sample_answers(part.model, inputs, generator, length).cpu()
        answered += [
            {name: value[[row]] for name, value in batch.items()} for row in range(len(batch["decoder_input_ids"]))
        ]
    return answered


def _labels_as_answer(model: PreTrainedModel, example: Batch) -> Batch:
    labels = example.get("labels")
    if labels is None or labels.dim() != 2 or "decoder_input_ids" in example:
        return example
    labels = labels[:, (labels >= 0).all(0)]
    start = labels.new_full((len(labels), 1), start_token(model))
    return example | {"decoder_input_ids": torch.cat([start, labels[:, :-1]], 1)}
