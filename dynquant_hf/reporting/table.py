"""The per-layer report, as text and as HTML."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from dynquant_hf.blocks.paths import describe_path
from dynquant_hf.blocks.trained import describe_training
from dynquant_hf.format import affine, trellis
from dynquant_hf.format.manifest import Manifest, manifest_of
from dynquant_hf.nn import PackedModule
from dynquant_hf.reporting import page
from dynquant_hf.reporting.plot import plot_widths

_CHANGED = "changed after it was packed"
#: The summary mentions the float matrices that were kept for one reason if they take this share of the model.
_LARGE_SHARE = 0.2


@dataclass(frozen=True)
class PackedLayer:
    name: str
    shape: tuple[int, ...]
    bits: int
    group_size: int
    nbytes: int
    #: ‖W − Q(W)‖ / ‖W‖ with inputs weighed by their importance; None for weights that were converted, not fitted.
    error: float | None
    backend: str
    #: Whether the load found the model far from its original, with this layer among the most to blame.
    flagged: bool = False
    #: "affine" or "trellis", as in `DynQuantConfig`. A trellis has no groups, so its `group_size` is -1.
    encoding: str = "affine"


@dataclass(frozen=True)
class FloatLayer:
    name: str
    shape: tuple[int, ...]
    nbytes: int
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` returns. It prints as a summary and a table, and `plot()` draws the widths.

    `layers` describes each packed layer, and `float_layers` each matrix that stayed float. `bits_per_weight` counts
    every packed tensor. `nbytes` is the size of the whole model, with tied tensors counted once, and `float_nbytes`
    is its size without quantization. `generation` and `training` say which paths `generate` and a training step take,
    and why they take no faster one.
    """

    layers: tuple[PackedLayer, ...]
    float_layers: tuple[FloatLayer, ...]
    bits_per_weight: float
    nbytes: int
    generation: str = ""
    float_nbytes: int = 0
    training: str = field(default="", compare=False)  # it depends on the steps that were taken

    def plot(self) -> Any:
        """A matplotlib figure of the widths, by layer and projection."""
        return plot_widths({layer.name: layer.bits for layer in self.layers}, self._summary())

    def _summary(self) -> str:
        bits, count = self.bits_per_weight, self._each("encoding").count(trellis.NAME)
        kind = f" ({count} trellis)" if count else ""
        summary = f"{len(self.layers)} packed layers{kind} at {bits:.2f} bits per weight; {_size(self.nbytes)} in all"
        if flagged := sum(layer.flagged for layer in self.layers):
            return f"{summary}; {flagged} flagged as too coarse"
        return summary

    def _facts(self) -> list[tuple[str, str]]:
        widths = ", ".join(f"{count} at {bits} bits" for bits, count in sorted(Counter(self._each("bits")).items()))
        size = f"{_size(self.nbytes)}, from {_size(self.float_nbytes)} unquantized"
        return [
            ("Size", size),
            ("Bits", f"{self.bits_per_weight:.2f} per packed weight, in {len(self.layers)} layers: {widths}"),
            *([("Encoding", self._encodings())] if self._has_trellis() else []),
            ("Backend", " and ".join(dict.fromkeys(self._each("backend")))),
            ("Generation", self.generation),
            ("Training", self.training),
            *([("Warning", text) for text in self._warnings()] or [("Warnings", "none")]),
            *(("Still float", text) for text in self._large_floats()),
        ]

    def _has_trellis(self) -> bool:
        """The default encoding is named only beside another."""
        return trellis.NAME in self._each("encoding")

    def _encodings(self) -> str:
        counts = Counter(self._each("encoding")).most_common()
        return " and ".join(f"{name} in {count} layer{'s' * (count > 1)}" for name, count in counts)

    def _each(self, attribute: str) -> list[Any]:
        return [getattr(layer, attribute) for layer in self.layers]

    def _warnings(self) -> Iterator[str]:
        if flagged := [layer.name for layer in self.layers if layer.flagged]:
            count = f"{len(flagged)} of its layers flagged as too coarse, such as {flagged[0]}"
            yield f"The model may be far from the original, with {count}. Load it with more bits."
        if "reference" in self._each("backend"):
            yield "The reference backend is many times slower than the others. Run `dynquant doctor`."

    def _large_floats(self) -> Iterator[str]:
        for reason in dict.fromkeys(layer.reason for layer in self.float_layers):
            layers = [layer for layer in self.float_layers if layer.reason == reason]
            nbytes, which = sum(layer.nbytes for layer in layers), layers[0].name
            if reason == _CHANGED or (reason != "adapter" and nbytes > _LARGE_SHARE * self.nbytes):
                which += f" and {len(layers) - 1} more" * (len(layers) > 1)
                yield f"{_size(nbytes)} in {which} ({reason})"

    def _tables(self) -> list[list[tuple[str, ...]]]:
        scheme: tuple[str, ...]
        scheme = ("Encoding", "Bits", "Group") if (named := self._has_trellis()) else ("Bits", "Group")
        packed: list[tuple[str, ...]] = [("Packed", "Shape", *scheme, "Size", "Error", "Backend")]
        for layer in self.layers:
            group = "" if layer.encoding == trellis.NAME else "row" if layer.group_size == -1 else str(layer.group_size)
            scheme = (*[layer.encoding] * named, str(layer.bits), group)
            error = "" if layer.error is None else f"{layer.error:.1%}"
            error = f"(flagged) {error}" if layer.flagged else error
            packed.append((layer.name, _shape(layer.shape), *scheme, _size(layer.nbytes), error, layer.backend))
        floats: list[tuple[str, ...]] = [("Float", "Shape", "Size", "Why")]
        floats += [(layer.name, _shape(layer.shape), _size(layer.nbytes), layer.reason) for layer in self.float_layers]
        return [table for table in (packed, floats) if len(table) > 1]

    def __repr__(self) -> str:
        def printable(table: Sequence[Sequence[str]]) -> list[list[str]]:
            return [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in table]

        tables = (columns(printable(table), numbers=True) for table in self._tables())
        return "\n\n".join([columns(printable(self._facts())), *tables])

    def _repr_html_(self) -> str:
        flagged = {layer.name for layer in self.layers if layer.flagged}
        widths = page.width_map({layer.name: layer.bits for layer in self.layers}, flagged)
        tables = (page.folded(f"{table[0][0]} layers ({len(table) - 1})", table) for table in self._tables())
        return page.facts(self._facts()) + widths + "".join(tables)


def report(model: nn.Module) -> Report:
    """Summarize a quantized model, list each packed layer's width, size and error, and say what stayed float and why.

    `model` is a quantized model, with or without an adapter. The result is a `Report`.

    Example:
        print(report(model))
        widths = {layer.name: layer.bits for layer in report(model).layers}
    """
    manifest = manifest_of(getattr(model, "config", None))
    model = getattr(model, "get_base_model", lambda: model)()
    # transformers names the second of two tied tensors. Offloaded ones are no longer one object.
    copies = set(getattr(model, "all_tied_weights_keys", ()))
    layers, seen, weights = [], set(), 0
    for name, module in model.named_modules():
        name = name.replace(".base_layer", "")
        if isinstance(module, PackedModule) and id(module.codes) not in seen and f"{name}.codes" not in copies:
            layout = module.layout
            seen.add(id(module.codes))
            weights += layout.numel
            shape = (layout.experts,) * (layout.experts > 1) + (layout.out_features, layout.in_features)
            stored = layout.bits, layout.group_size, layout.nbytes
            flagged = manifest is not None and name in manifest.flagged
            encoding = "affine" if layout.encoding in affine.NAMES else layout.encoding
            layers.append(PackedLayer(name, shape, *stored, module.fit_error, module.backend, flagged, encoding))
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no packed layer. Load it with quantization_config=DynQuantConfig(). "
            "A pipeline ignores that argument unless it is in model_kwargs."
        )
    offloaded_copies = {key for key, tensor in model.named_parameters() if key in copies and tensor.is_meta}
    tensors = {key: tensor for key, tensor in model.named_parameters() if key not in offloaded_copies}
    floats = []
    for key, tensor in (*tensors.items(), *((k, v) for k, v in model.named_buffers() if k.endswith(".dense"))):
        if tensor.is_floating_point() and tensor.dim() > 1:
            key = key.replace(".base_layer.", ".")
            reason = _reason(key, manifest)
            floats.append(FloatLayer(key.removesuffix(".weight"), tuple(tensor.shape), tensor.nbytes, reason))
    nbytes = sum(tensor.nbytes for tensor in (*tensors.values(), *model.buffers()))
    packed, dtype = sum(layer.nbytes for layer in layers), getattr(model, "dtype", torch.float32)
    written = sum(tensor.nbytes for key, tensor in model.named_buffers() if key.endswith(".dense"))
    float_nbytes = nbytes - packed - written + weights * dtype.itemsize
    bits = 8 * packed / weights
    return Report(
        tuple(layers), tuple(floats), bits, nbytes, describe_path(model), float_nbytes, describe_training(model)
    )


def columns(rows: Sequence[Sequence[str]], indent: str = "", numbers: bool = False) -> str:
    """Rows as aligned text. With `numbers`, the columns between the first and the last are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'>' if numbers and 0 < index < len(widths) - 1 else '<'}{width}" for index, width in enumerate(widths)]
    return "\n".join((indent + "  ".join(map(format, row, specs))).rstrip() for row in rows)


def _reason(key: str, manifest: Manifest | None) -> str:
    if manifest and key in manifest.kept_float:
        return manifest.kept_float[key]
    if key.endswith(".dense") or (manifest and key.removesuffix(".weight") in {*manifest.modules, *manifest.unpacked}):
        return _CHANGED
    return "adapter" if "lora_" in key or "modules_to_save" in key else "float in the checkpoint, or added since"


def _shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _size(nbytes: int) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if nbytes >= pair[1]), ("kB", 1e3))
    return f"{nbytes / scale:.{2 if unit == 'GB' else 1}f} {unit}"
