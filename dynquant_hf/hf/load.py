"""What every way of loading a packed model has in common."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps

from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.format.manifest import Manifest
from dynquant_hf.hf.config import DynQuantConfig
from dynquant_hf.nn.naming import matches


def default_gpu() -> torch.device | None:
    """Under a distributed launcher, this process's own."""
    if not torch.cuda.is_available():
        return None
    rank = int(os.environ.get("LOCAL_RANK", -1))
    return torch.device("cuda", rank if 0 <= rank < torch.cuda.device_count() else torch.cuda.current_device())


def work_device(device_map: Any) -> torch.device:
    """Where to probe and price: the first GPU that the model will use."""
    if not isinstance(device_map, dict):
        return (device_map and default_gpu()) or torch.device("cpu")
    for device in (torch.device(place) for place in device_map.values() if place != "disk"):
        if device.type == "cuda":
            return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@dataclass
class Load:
    """The state of one `from_pretrained` call, dropped when it returns. `model` starts as a float skeleton."""

    config: DynQuantConfig
    model: PreTrainedModel
    files: list[str] | None
    device: torch.device

    def __post_init__(self) -> None:
        self.skeleton = {key: (tensor.shape, tensor.dtype) for key, tensor in self.model.state_dict().items()}

    def prepare(self, conversions: list[Any]) -> list[Any]:
        """Runs before devices are assigned. Returns the conversions that transformers is to apply."""
        raise NotImplementedError

    def element_size(self, key: str) -> float | None:
        """Bytes per element of a float parameter that is packed as it loads; None for any other."""
        return None

    def operation(self) -> ConversionOps:
        """What packs such a parameter."""
        raise NotImplementedError

    def finish(self) -> Manifest:
        """Runs when all weights are in place. The modules and errors of the result are filled in afterwards."""
        raise NotImplementedError

    def stored_as(self, key: str, checkpoint: Checkpoint) -> str:
        """`key`, or the name of a tied twin that the checkpoint holds in its place."""
        if key in checkpoint:
            return key
        ties = self.model.all_tied_weights_keys
        source = ties.get(key, key)
        for twin in (source, *(target for target in ties if ties[target] == source)):
            if twin in checkpoint:
                return twin
        raise ValueError(f"The checkpoint lacks the tensor {key}; download or save the model again.")

    def require(self, keys: Iterable[str], checkpoint: Checkpoint) -> None:
        """transformers would fill a missing tensor at random, which is right only under a new head."""
        model = self.model
        if type(model).__name__ in (model.config.architectures or ()):
            optional = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
            for key in keys:
                if not any(re.search(pattern, key) for pattern in optional):
                    self.stored_as(key, checkpoint)

    def ignore(self, patterns: Iterable[str]) -> None:
        """Keep transformers from reporting these stored tensors as unexpected."""
        model = self.model
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}

    def share_offloaded_ties(self) -> None:
        """transformers indexes tied tensors on disk before loading, when packed ones do not have their names yet."""
        for target, source in self.model.all_tied_weights_keys.items():
            hook = getattr(self.model.get_submodule(target.rpartition(".")[0]), "_hf_hook", None)
            loader = getattr(getattr(hook, "weights_map", None), "dataset", None)
            if loader is not None and target not in loader.all_keys and source in loader.index:
                loader.index[target] = loader.index[source]
                loader.all_keys.append(target)

    def check_floats(self) -> None:
        """With a quantizer, transformers 5.17 checks no shapes, and does not cast tensors that it renamed."""
        upcast = self.model._get_dtype_plan(self.model.config.dtype)
        for key, tensor in self.model.state_dict(keep_vars=True).items():
            shape, dtype = self.skeleton.get(key, (tensor.shape, tensor.dtype))
            if tensor.shape != shape:
                raise ValueError(
                    f"{key} has shape {list(tensor.shape)} in the checkpoint, but the model needs {list(shape)}. "
                    "To replace a head, upgrade transformers and pass ignore_mismatched_sizes=True."
                )
            if dtype.is_floating_point and not tensor.is_floating_point():
                raise ValueError(f"{key} is {tensor.dtype} in the checkpoint, but the model needs floats.")
            if tensor.dtype != dtype and not any(matches(pattern, key) for pattern in upcast):
                tensor.data = tensor.data.to(dtype)
