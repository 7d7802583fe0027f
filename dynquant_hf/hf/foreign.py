"""Converting another tool's quantized checkpoint, weight by weight, as transformers loads it."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from dynquant_hf.calibrate.isolation import isolated
from dynquant_hf.checkpoint.folders import find_settings_beside
from dynquant_hf.checkpoint.origin import origin_of
from dynquant_hf.checkpoint.reader import Checkpoint, open_tensors
from dynquant_hf.checkpoint.rounded.settings import METHODS
from dynquant_hf.format import Layout, PackedWeight
from dynquant_hf.format.manifest import Manifest
from dynquant_hf.hf.config import check_options
from dynquant_hf.hf.load import Load
from dynquant_hf.hf.parallel import refuse_splitting
from dynquant_hf.hf.triggers import IGNORED, Call, Convert, Relabel, trigger
from dynquant_hf.interop import dynquant05
from dynquant_hf.interop.awq import AwqReader
from dynquant_hf.interop.convert import decode, joint_layout, repack
from dynquant_hf.interop.gptq import VERSION_FIELDS, GptqReader
from dynquant_hf.interop.pack_quantized import PackQuantizedReader
from dynquant_hf.interop.placement import find_placements
from dynquant_hf.interop.reader import Reader
from dynquant_hf.nn.experts import bank_names
from dynquant_hf.nn.naming import is_repeated
from dynquant_hf.nn.surgery import float_shape, install, is_transposed, tie_packed
from dynquant_hf.plan.select import select

# We would leave these float for accuracy's sake, but they run as well packed.
_PACKABLE = ("tiny projection", "task head")
_READERS: dict[str, type[Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": PackQuantizedReader,
    dynquant05.METHOD: dynquant05.DynQuant05Reader,
}
#: Every `quant_method` of another tool that can be loaded.
READABLE = (*_READERS, *METHODS)


@dataclass
class ForeignLoad(Load):
    """Modules are swapped and every tensor checked first; transformers then asks for the weights one at a time."""

    stored_config: Mapping[str, Any]

    def prepare(self, conversions: list[Any]) -> list[Any]:
        if not self.files:
            raise ValueError("Another tool's checkpoint is converted only from its files, not from a state_dict.")
        refuse_splitting(self.model)
        floats = Checkpoint(self.model, open_tensors(self.files, origin_of(self.model).disable_mmap), conversions)
        reader = open_reader(_completed(self.stored_config, self.files), floats.stored)
        with isolated(self.device):
            self.placements = find_placements(self.model, reader, conversions)
            self._settle_ties(floats)
            self._check_complete(reader, floats)
            self.layouts = self._choose_layouts(reader, floats)
            dropped = self._zero_biases(floats)
        if not self.layouts:
            raise ValueError(f"{type(self.model).__name__} can pack no weight of this {reader.title} checkpoint.")
        self._check_options(reader)
        for key, layout in self.layouts.items():
            for use in self._uses(key):
                install(self.model, use.removesuffix(".weight"), PackedWeight.empty(layout, "meta")).loading = True
        tie_packed(self.model)
        return [*self._transforms(reader, dropped), *conversions]

    def _settle_ties(self, floats: Checkpoint) -> None:
        """A quantized head that is stored beside the table that it was tied to has values of its own."""
        model, placements = self.model, self.placements
        for copy, source in list(model.all_tied_weights_keys.items()):
            if copy not in placements and source not in placements:
                continue
            if all(key in placements or key in floats for key in (copy, source)):
                del model.all_tied_weights_keys[copy]
                model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            elif copy in placements:
                placements[source] = placements.pop(copy)
        self.ties = dict(model.all_tied_weights_keys)

    def _uses(self, key: str) -> list[str]:
        return [key, *(copy for copy, source in self.ties.items() if source == key)]

    def _check_complete(self, reader: Reader, floats: Checkpoint) -> None:
        """transformers would only warn, and run on random or unscaled weights."""
        modules, loaded = set(reader.modules()), floats.loaded()
        for stored in floats.stored.keys() - loaded:
            name, _, tensor = stored.rpartition(".")
            if tensor in reader.tensor_names and name not in modules:
                raise ValueError(
                    f"The checkpoint holds {stored} without {name}.{reader.tensor_names[0]}. Either it is damaged, or "
                    "it scales an activation function, which is not supported; quantize the float model instead."
                )
        if not self.placements:
            raise ValueError(
                f"quantization_config.quant_method says {reader.title}, but the checkpoint has no "
                f"{reader.tensor_names[0]} tensor for any layer of {type(self.model).__name__}."
            )
        for key, parameter in self.model.named_parameters():
            if key in self.placements and key in floats:
                raise ValueError(f"The checkpoint holds {key} both quantized and as floats; it is damaged.")
            in_a_block = parameter.dim() > 1 and is_repeated(key) and key not in self.ties
            if in_a_block and key not in self.placements and not any(use in floats for use in self._uses(key)):
                raise ValueError(
                    f"The checkpoint has nothing that transformers can map to {key}. Download it again, or quantize "
                    "the float model instead."
                )
        self.check_stored(floats, {use for key in self.placements for use in self._uses(key)})

    def _choose_layouts(self, reader: Reader, floats: Checkpoint) -> dict[str, Layout]:
        """Sets `kept_float` too. A quantized weight that gets no layout is decoded to floats."""
        selection = select(self.model, None, (), embeddings=True)
        layouts, reasons = {}, {}
        for key, placement in self.placements.items():
            name, reason = key.removesuffix(".weight"), selection.kept_float.get(key)
            if reason is not None and reason not in _PACKABLE:
                list(placement.parts())  # reading checks the tensors
                reasons[key] = reason
            elif placement.flipped != is_transposed(self.model, name):
                list(placement.parts())
                reasons[key] = "its groups run along the outputs"
            elif layout := joint_layout(placement.parts(), float_shape(self.model, name)):
                layouts[key] = layout
            else:
                reasons[key] = "its parts differ in g_idx"
        for key in list(layouts):
            owner = key.rpartition(".")[0]
            if any(f"{owner}.{bank}" not in layouts for bank in bank_names(self.model.get_submodule(owner))):
                reasons[key] = "the other bank of its experts is float"
                del layouts[key]
        if reasons:
            largest = max(reasons, key=lambda key: self.placements[key].shape.numel())
            warnings.warn(
                f"{len(reasons)} quantized weights cannot be held packed, and are decoded to floats of full size, such "
                f"as {largest} ({reasons[largest]}). dynquant_hf.report(model) lists them.",
                stacklevel=1,
            )
        matrices = (key for key, parameter in self.model.named_parameters() if parameter.dim() > 1)
        self.kept_float = {
            key: f"float in the {reader.title} checkpoint" for key in matrices if key in floats
        } | reasons
        self.packs_vocabulary = all(target.key in layouts for target in selection.targets if target.is_vocabulary)
        return layouts

    def _zero_biases(self, floats: Checkpoint) -> list[str]:
        """AutoGPTQ writes a bias of zeros for layers that have none."""
        names = (f"{source.name}.bias" for placement in self.placements.values() for source in placement.shares)
        unused = sorted((floats.stored.keys() - floats.loaded()).intersection(names))
        for key in unused:
            if floats.stored[key][...].any():
                raise ValueError(
                    f"The checkpoint holds {key}, which is not zero, but that layer of the model has no bias."
                )
        return unused

    def _check_options(self, reader: Reader) -> None:
        layouts = {use.removesuffix(".weight"): each for key, each in self.layouts.items() for use in self._uses(key)}
        portable = reader.integer_zeros and not any(layout.has_perm for layout in layouts.values())
        known = {"calibration": None, "quantize_embeddings": self.packs_vocabulary, "portable": portable}
        check_options(self.config, layouts, known)

    def _transforms(self, reader: Reader, dropped: list[str]) -> list[Any]:
        """transformers would read all its sources ahead, onto their devices; so it is shown only one's scales."""
        batches: dict[str, list[str]] = {}
        names = dict.fromkeys(dropped, IGNORED)
        for key, placement in self.placements.items():
            batches.setdefault(next(iter(placement.shares)).name, []).append(key)
            names |= {f"{each.name}.{tensor}": IGNORED for each in placement.shares for tensor in reader.tensor_names}
        names |= {f"{name}.{reader.tensor_names[1]}": trigger(index) for index, name in enumerate(batches)}
        self.ignore([IGNORED])
        self.batches = {self._first_tensor(keys[0]): keys for keys in batches.values()}
        return [Relabel(names), Convert(list(self.batches), self._convert, force_cpu=True)]

    def _first_tensor(self, key: str) -> str:
        return f"{key.removesuffix('.weight')}.codes" if key in self.layouts else key

    def _convert(self, call: Call) -> dict[str, Tensor]:
        """Tied copies are given too: on disk, transformers does not share what it has converted."""
        tensors: dict[str, Tensor] = {}
        with isolated(self.device):
            for key in self.batches[call.first_tensor]:
                placement = self.placements[key]
                if key in self.layouts:
                    packed = repack(placement.parts(), self.layouts[key], self.device).tensors()
                    for use in self._uses(key):
                        tensors |= {f"{use.removesuffix('.weight')}.{name}": each for name, each in packed.items()}
                else:
                    shape = placement.shape
                    weight = decode(placement.parts(), shape[:-1].numel(), shape[-1], self.skeleton[key][1]).view(shape)
                    tensors |= dict.fromkeys(self._uses(key), weight.mT.contiguous() if placement.flipped else weight)
        return tensors

    def finish(self) -> Manifest:
        """The options that are saved describe the result, and not our defaults."""
        config, layouts = self.config, self.layouts.values()
        if config.bits is None:
            stored = 8 * sum(layout.nbytes for layout in layouts) / sum(layout.numel for layout in layouts)
            config.target_bits = min(16.0, math.ceil(100 * stored) / 100)
        config.calibration, config.quantize_embeddings = None, self.packs_vocabulary
        return Manifest({}, kept_float=self.kept_float)


def _completed(config: Mapping[str, Any], files: list[str]) -> Mapping[str, Any]:
    """config.json may leave out settings, such as GPTQ's version, that the tool's own file beside it holds."""
    beside = find_settings_beside(files) if _method(config) in ("gptq", "awq") else None
    if beside is None or _method(beside) != _method(config):
        return config
    own, other = ({str(each[field]) for field in VERSION_FIELDS if each.get(field)} for each in (config, beside))
    # The zero points of a symmetric checkpoint show its version, and the reader checks them.
    if _method(config) == "gptq" and own and other and own != other and not config.get("sym"):
        raise ValueError(
            f"config.json gives checkpoint_format as {sorted(own)}, but quantize_config.json as {sorted(other)}, and "
            "under the wrong one every weight would be one step off. Correct one of the two files."
        )
    merged = {field: value for field, value in beside.items() if not (own and field in VERSION_FIELDS)}
    merged |= {field: value for field, value in config.items() if value is not None}
    if isinstance(config.get("meta"), dict) and isinstance(beside.get("meta"), dict):
        merged["meta"] = beside["meta"] | config["meta"]
    return merged


def _method(config: Mapping[str, Any]) -> str:
    method = config.get("quant_method")
    if method is None:  # the first GPTQ and AWQ checkpoints name none
        method = "awq" if "w_bit" in config else "gptq" if "desc_act" in config else None
    return str(getattr(method, "value", method)).lower()


def open_reader(config: Mapping[str, Any], stored: Mapping[str, Any]) -> Reader:
    """Raises for a config that no reader takes."""
    method = _method(config)
    if method not in _READERS:
        # transformers passes over a method that it does not know, and fills those layers at random.
        other = ", or load this one without DynQuantConfig" if method in AUTO_QUANTIZATION_CONFIG_MAPPING else ""
        raise ValueError(
            f"The checkpoint is already quantized, with quant_method={config.get('quant_method')!r}, and dynquant-hf "
            f"reads only {', '.join(READABLE)}. Quantize the float model instead{other}."
        )
    return _READERS[method](config, stored)
