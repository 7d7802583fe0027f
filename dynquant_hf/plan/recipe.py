"""What a load measured and chose: a small record from which another load rebuilds the same bytes, with no probe.

It holds none of the user's data and no path. Later releases must keep reading every version of its file.

To keep it beside an adapter:

    recipe = recipe_of(model)  # also of a PeftModel; None unless this process quantized the float checkpoint
    if recipe and recipe.describes(model):  # not after a merge, or after a layer was written to or replaced
        recipe.save(folder / FILE_NAME)

To rebuild the base from that file, whatever the cache holds:

    config = DynQuantConfig._from_recipe(Recipe.load(folder / FILE_NAME))
    model = AutoModelForCausalLM.from_pretrained(float_checkpoint, quantization_config=config)

That load raises a ValueError if the checkpoint has other layers or other weights. It compares each packed layer with
its checksum, and warns once if any differs, as some may on another kind of device or with another release.
Error feedback cannot be kept in a few megabytes, so layers that had it (`fed_back`) go through it again, on the same
inputs. If those were the user's (`needs_data`), pass them again, as in `_from_recipe(recipe, calibration=data)`.

To get each layer's second moments and sensitivity from memory, else from the cache, else by probing the original:

    statistics = dynquant_hf.quantize.statistics_of(model, base)
"""

import hashlib
import json
import os
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from dynquant_hf.calibrate.findings import Findings, ProbedPart
from dynquant_hf.calibrate.statistics import LayerStatistics
from dynquant_hf.checkpoint.staging import staged
from dynquant_hf.format import Layout, PackedWeight
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.plan.price import Option
from dynquant_hf.plan.review import Measurement

FILE_NAME = "dynquant_recipe.safetensors"
VERSION = 1
# The tensor that holds all that is not a tensor, as JSON.
_TABLE = "table"


@dataclass(frozen=True)
class Proof:
    """What one layer was made from, what came of it, and on which type of device."""

    original: str
    packed: str
    device: str


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """Its tensors are on the CPU, and its tables go by the names of modules. It never changes, so copies share it."""

    #: The arguments of `DynQuantConfig`, with `USER_DATA` in place of any data.
    options: dict[str, Any]
    #: That of the load, such as "bfloat16". Only error feedback on a GPU depends on it.
    dtype: str
    findings: Findings
    #: Each weight's `Profile.col_rms`, in bfloat16.
    col_rms: dict[str, Tensor]
    prices: dict[str, list[Option]]
    chosen: dict[str, Option]
    measurements: list[Measurement]
    #: The layers whose bytes come from error feedback: by `compensate`, and by a `Refinement`.
    compensated: list[str]
    refined: list[str]
    #: Empty until the weights have been fitted.
    proofs: dict[str, Proof]
    #: Whether the refined layers' scales were then distilled. The first recipes do not say, and were not.
    distilled: bool = False

    @property
    def fed_back(self) -> bool:
        return bool(self.compensated or self.refined)

    @property
    def needs_data(self) -> bool:
        """Whether error feedback ran on the user's calibration data."""
        given = any(not (part.writes or part.made_up) for part in self.findings.parts)
        return self.fed_back and (given or bool(self.refined and not self.findings.text))

    def describes(self, model: nn.Module) -> bool:
        """Whether the packed layers of `model`, which may have adapters, are still the ones that this builds."""
        layers = packed_modules(model).values()
        if any(getattr(layer, "dense", None) is not None for layer in layers):
            return False
        # An offloaded layer cannot be read, but neither can it have been changed.
        present = {packed_checksum(layer.packed) for layer in layers if layer.packed.device.type != "meta"}
        made = {proof.packed for proof in self.proofs.values()}
        return present == made or (present < made and any(layer.packed.device.type == "meta" for layer in layers))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Readers see the old file or the new one, never a part."""
        with staged(Path(path)) as new:
            new.write_bytes(self.to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Raises a ValueError that names the file if it is damaged or too new."""
        try:
            return from_bytes(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} {error}") from None

    def to_bytes(self, seal: str = "") -> bytes:
        """Only who knows the `seal` can read it back."""
        found = self.findings
        tensors = {f"{name}.col_rms": values for name, values in self.col_rms.items()}
        for name, each in found.statistics.items():
            tensors |= {f"{name}.inputs": each.inputs, f"{name}.outputs": each.outputs}
        if found.text:
            tensors["text"] = torch.cat(found.text).int()
        distinct = dict.fromkeys(each.layout for options in self.prices.values() for each in options)
        layouts = {layout: index for index, layout in enumerate(distinct)}
        table = {
            "options": self.options,
            "dtype": self.dtype,
            "first_token": {name: each.first_token for name, each in found.statistics.items()},
            "recorded": found.recorded,
            "parts": [asdict(part) for part in found.parts],
            "text_lengths": [len(ids) for ids in found.text],
            "layouts": [layout.to_dict() for layout in layouts],
            "prices": {
                name: [(layouts[each.layout], each.loss, each.stake) for each in options]
                for name, options in self.prices.items()
            },
            "chosen": {name: layouts[option.layout] for name, option in self.chosen.items()},
            "measurements": [asdict(each) for each in self.measurements],
            "compensated": self.compensated,
            "refined": self.refined,
            "distilled": self.distilled,
            "proofs": {name: asdict(proof) for name, proof in self.proofs.items()},
        }
        tensors[_TABLE] = torch.frombuffer(bytearray(json.dumps(table), "ascii"), dtype=torch.uint8)
        tensors = {key: values.clone(memory_format=torch.contiguous_format) for key, values in tensors.items()}
        return safetensors.torch.save(tensors, {"format_version": str(VERSION), "sha256": _digest(tensors, seal)})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recipe":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model holds the versioned file, so these classes are free to change."""
        return from_bytes, (self.to_bytes(),)


def recipe_of(model: Any) -> Recipe | None:
    """It is kept beside the manifest, and so goes when the model stops being packed."""
    return getattr(getattr(model.config, "quantization_config", None), "_made_by", None)


def packed_checksum(weight: PackedWeight) -> str:
    """Of a sum over each row of each tensor, which is the same on every device and needs little to be copied."""
    sums = [each.reshape(len(each), -1).sum(1, dtype=torch.int32) for each in weight.tensors().values()]
    return f"{zlib.crc32(torch.cat(sums).cpu().numpy().tobytes()):08x}"


def from_bytes(data: bytes, seal: str = "") -> Recipe:
    """Pickles refer to this function by its name. The text of its ValueError follows the name of a file."""
    try:
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        if (version := metadata["format_version"]) == str(VERSION):
            tensors = safetensors.torch.load(data)
            if metadata["sha256"] != _digest(tensors, seal):
                raise ValueError("its checksum is wrong")
            return _from_tensors(tensors)
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"is damaged ({error!r:.120}); download or save it again.") from None
    raise ValueError(f"has format_version={version!r:.20}, but this dynquant-hf reads {VERSION}; upgrade it.")


def _from_tensors(tensors: dict[str, Tensor]) -> Recipe:
    table = json.loads(tensors[_TABLE].numpy().tobytes())
    layouts = [Layout.from_dict(each) for each in table["layouts"]]
    prices = {
        name: {index: Option(layouts[index], loss, stake) for index, loss, stake in options}
        for name, options in table["prices"].items()
    }
    statistics = {
        name: LayerStatistics(tensors[f"{name}.inputs"], tensors[f"{name}.outputs"], first_token)
        for name, first_token in table["first_token"].items()
    }
    text = list(tensors["text"].long().split(table["text_lengths"])) if table["text_lengths"] else []
    return Recipe(
        table["options"],
        table["dtype"],
        Findings(statistics, table["recorded"], [ProbedPart(**each) for each in table["parts"]], text),
        {name: tensors[key] for name in prices if (key := f"{name}.col_rms") in tensors},
        {name: list(options.values()) for name, options in prices.items()},
        {name: prices[name][index] for name, index in table["chosen"].items()},
        [Measurement(**each) for each in table["measurements"]],
        table["compensated"],
        table["refined"],
        {name: Proof(**each) for name, each in table["proofs"].items()},
        table.get("distilled", False),
    )


def _digest(tensors: dict[str, Tensor], seal: str) -> str:
    digest = hashlib.sha256(seal.encode())
    for key, values in sorted(tensors.items()):
        digest.update(f"{key} {values.dtype} {list(values.shape)}".encode())
        digest.update(values.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
