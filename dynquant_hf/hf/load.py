"""What every way of loading a packed model has in common."""

import math
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps

from dynquant_hf.checkpoint.origin import LOAD_ARGUMENTS
from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.format import PackedWeight, grid
from dynquant_hf.format.manifest import Manifest
from dynquant_hf.hf.config import DynQuantConfig
from dynquant_hf.hf.needed import needed_tensors
from dynquant_hf.nn.surgery import float_key, packed_modules
from dynquant_hf.nn.target import kept_in_float32

_CHECKED_ROWS = 256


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
        upcast = kept_in_float32(self.model)
        #: The shape and dtype that each tensor has in the loaded float model.
        self.skeleton = {
            key: (tensor.shape, torch.float32 if tensor.is_floating_point() and upcast(key) else tensor.dtype)
            for key, tensor in self.model.state_dict().items()
        }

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

    def source(self) -> list[str] | dict[str, Tensor]:
        """The files, or else the `state_dict` that the caller passed."""
        return self.files or dict(LOAD_ARGUMENTS.get({}).get("state_dict") or {})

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

    def untie_stored_apart(self, checkpoint: Checkpoint) -> None:
        """Like transformers, trust two different stored weights over a config that ties them, as every T5's does."""
        ties = self.model.all_tied_weights_keys
        apart = {
            key.rpartition(".")[0]
            for key, source in ties.items()
            if key.endswith((".weight", ".codes")) and key in checkpoint and source in checkpoint
            if not torch.equal(checkpoint.read(key), checkpoint.read(source))
        }
        for key in [key for key in ties if key.rpartition(".")[0] in apart and not key.endswith(".bias")]:
            del ties[key]

    def require(self, keys: Iterable[str], checkpoint: Checkpoint) -> None:
        """Of these, only the tensors that the model calls optional may be missing."""
        model = self.model
        optional = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
        for key in keys:
            if not any(re.search(pattern, key) for pattern in optional):
                self.stored_as(key, checkpoint)

    def check_stored(self, checkpoint: Checkpoint, converted: Collection[str] = ()) -> None:
        """transformers would fill a missing tensor at random, and cast a large value to infinity.

        `converted` are the tensors that the load supplies itself.
        """
        held = {key for key in self.model.state_dict() if key in converted or key in checkpoint}
        self.require((key for key in needed_tensors(self.model, held) if key not in held), checkpoint)
        for key, _ in self.model.named_parameters():
            if key in checkpoint and key in self.skeleton and self.skeleton[key][1] == torch.float16:
                for source in checkpoint.sources(key):
                    _check_float16(source, checkpoint.stored[source][...])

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
        for key, tensor in self.model.state_dict(keep_vars=True).items():
            shape, dtype = self.skeleton.get(key, (tensor.shape, tensor.dtype))
            if tensor.shape != shape:
                raise ValueError(
                    f"{key} has shape {list(tensor.shape)} in the checkpoint, but the model needs {list(shape)}. "
                    "To replace a head, upgrade transformers and pass ignore_mismatched_sizes=True."
                )
            if dtype.is_floating_point and not tensor.is_floating_point():
                raise ValueError(f"{key} is {tensor.dtype} in the checkpoint, but the model needs floats.")
            if tensor.dtype != dtype:
                tensor.data = tensor.data.to(dtype)
        for name, module in packed_modules(self.model).items():
            # A model casts to the dtype of a weight that it keeps in float32, as T5 does for `wo`.
            module.float_dtype = self.skeleton[float_key(name, module)][1]
            if module.float_dtype == torch.float16 and type(module.codes) is nn.Parameter and not module.codes.is_meta:
                _check_float16(name, _large_rows(module.packed))


def _large_rows(weight: PackedWeight) -> Tensor:
    """The rows with the largest scales, which hold the largest weights."""
    scales = grid.decode_bfloat16(weight.row_scale).abs()
    large = scales.topk(min(len(scales), _CHECKED_ROWS)).indices
    large = large[scales[large] > 1]  # the format's bounds keep the others finite
    return weight.decode(large) if len(large) else scales[:0]


def _check_float16(name: str, values: Tensor) -> None:
    if values.dtype in (torch.bfloat16, torch.float32, torch.float64) and values.numel():
        largest = max(abs(float(bound)) for bound in values.aminmax())
        if torch.finfo(torch.float16).max < largest < math.inf:
            raise ValueError(
                f"{name} holds a value of size {largest:.3g}, which is infinite in float16. Load the model with "
                "dtype=torch.bfloat16 or torch.float32."
            )
