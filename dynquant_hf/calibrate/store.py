"""A fine-tune's statistics on disk: one safetensors file, which also says what model they are of."""

import os
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dynquant_hf.calibrate.statistics import LayerStatistics
from dynquant_hf.checkpoint.staging import staged

FILE_NAME = "dynquant_statistics.safetensors"
VERSION = "1"
SKETCH_ROWS, SKETCH_COLUMNS = 2, 256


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
