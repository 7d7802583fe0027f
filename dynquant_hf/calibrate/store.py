"""A fine-tune's statistics on disk: one safetensors file, and its match to the model that is being quantized."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from dynquant_hf.calibrate.statistics import LayerStatistics, Statistics, by_target
from dynquant_hf.checkpoint.staging import staged
from dynquant_hf.nn.naming import is_repeated
from dynquant_hf.nn.target import Target

FILE_NAME = "dynquant_statistics.safetensors"
VERSION = "1"
SKETCH_ROWS, SKETCH_COLUMNS = 2, 256
# Fine-tuned and quantized weights stay above 0.9; independently trained ones are near 0.
_SAME_MODEL_COSINE = 0.5


@dataclass(frozen=True)
class StoredStatistics:
    model_type: str
    layers: dict[str, LayerStatistics]
    #: The top left corner of each weight. A fine-tune or a quantization keeps its direction; another model does not.
    sketches: dict[str, Tensor]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Readers see the old file or the new one, never a part."""
        tensors = {f"{name}.sketch": sketch for name, sketch in self.sketches.items()}
        for name, layer in self.layers.items():
            tensors |= {f"{name}.inputs": layer.inputs, f"{name}.outputs": layer.outputs}
        metadata = {"format_version": VERSION, "model_type": self.model_type}
        with staged(Path(folder, FILE_NAME)) as path:
            save_file({key: value.contiguous() for key, value in tensors.items()}, path, metadata)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "StoredStatistics":
        path = Path(folder, FILE_NAME)
        if not path.is_file():
            raise ValueError(f"{folder} holds no {FILE_NAME}; pass the folder that DynQuantCallback wrote to.")
        try:
            with safe_open(path, framework="pt") as reader:
                metadata = reader.metadata() or {}
                tensors = {key: reader.get_tensor(key).float().clone() for key in reader.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}); record the statistics again.") from None
        if (version := metadata.get("format_version")) != VERSION:
            raise ValueError(
                f"{path} has format_version={version!r}, but this dynquant-hf reads {VERSION}; upgrade it."
            )
        layers, sketches = {}, {}
        for key, values in tensors.items():
            name, _, kind = key.rpartition(".")
            complete = f"{name}.inputs" in tensors and f"{name}.outputs" in tensors
            if not complete or not values.isfinite().all() or (kind != "sketch" and (values < 0).any()):
                raise ValueError(f"{path} is damaged at {key}; record the statistics again.")
            if kind == "sketch":
                sketches[name] = values
            layers[name] = LayerStatistics(tensors[f"{name}.inputs"], tensors[f"{name}.outputs"])
        return cls(metadata.get("model_type", ""), layers, sketches)


def recorded(
    folder: Path, model: PreTrainedModel, targets: list[Target], read: Callable[[Target], Tensor] | None
) -> Statistics:
    """The statistics that a fine-tune left in `folder`. Raises if they are of another model."""
    stored, prefix = StoredStatistics.load(folder), f"{model.base_model_prefix}."

    def refuse(cause: str) -> ValueError:
        return ValueError(f"The statistics in {folder} are of another model: {cause}. Record them on this one.")

    if stored.model_type != model.config.model_type:
        raise refuse(f"its type is {stored.model_type!r}, not {model.config.model_type!r}")
    # The fine-tune may have used another head, and with it another prefix.
    own = {name.removeprefix(prefix): name for name in (*dict(model.named_modules()), *(each.name for each in targets))}
    names = {saved: own.get(saved.removeprefix(prefix)) for saved in stored.layers}
    if strangers := [saved for saved, name in names.items() if name is None and is_repeated(saved)]:
        raise refuse(f"it has a layer {strangers[0]}")
    found = {name: stored.layers[saved] for saved, name in names.items() if name}
    sketches = {names[saved]: sketch for saved, sketch in stored.sketches.items()}
    cosines: list[float] = []
    for target in targets:
        experts, n, k = target.shape
        for name in found.keys() & {target.name, *target.tied}:
            if (found[name].inputs.shape, found[name].outputs.shape) != ((experts, k), (experts * n,)):
                raise refuse(
                    f"its {name} has {found[name].inputs.shape[-1]} inputs and {found[name].outputs.numel()} outputs"
                )
        if read and target.name in sketches and len(cosines) < 16:
            corner = read(target)[0, :SKETCH_ROWS, :SKETCH_COLUMNS].float()
            if corner.shape == sketches[target.name].shape and corner.any():
                cosines.append(float(torch.cosine_similarity(corner.flatten(), sketches[target.name].flatten(), 0)))
    if cosines and (cosine := sum(cosines) / len(cosines)) < _SAME_MODEL_COSINE:
        raise refuse(f"its weights are unrelated to these (cosine {cosine:.2f})")
    # A fused loss, such as TRL's, never calls the head. A table's own statistics would underrate one tied to it.
    head = model.get_output_embeddings()
    unseen = {name for name, module in model.named_modules() if module is head} - found.keys()
    if not (statistics := by_target(found, [target for target in targets if unseen.isdisjoint(target.tied)])):
        raise refuse("it has none of this model's layers")
    return statistics


def filled_in(known: Statistics, probed: Statistics) -> Statistics:
    """`known`, and `probed` for the other layers, brought to one unit by the layers that both cover."""
    ratios = [(known[name].cost / probed[name].cost).log() for name in known if name in probed]
    if not ratios:
        return known or probed
    unit = torch.stack(ratios).mean().exp()
    both = {
        name: replace(probed[name], inputs=each.inputs, outputs=each.outputs)
        for name, each in known.items()
        if name in probed
    }
    return {name: replace(layer, outputs=layer.outputs * unit) for name, layer in probed.items()} | known | both
