"""The per-layer report, as text and as HTML."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from dynquant_hf.blocks.paths import describe_path
from dynquant_hf.format.manifest import Manifest, manifest_of
from dynquant_hf.nn import PackedModule
from dynquant_hf.reporting.plot import plot_widths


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


@dataclass(frozen=True)
class FloatLayer:
    name: str
    shape: tuple[int, ...]
    nbytes: int
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` returns. It prints as a table, and `plot()` draws the widths.

    `layers` describes each packed layer, and `float_layers` each matrix that stayed float. `bits_per_weight` counts
    every packed tensor. `nbytes` is the size of the whole model, with tied tensors counted once. `generation` says
    which path `generate` takes, and why it takes no faster one.
    """

    layers: tuple[PackedLayer, ...]
    float_layers: tuple[FloatLayer, ...]
    bits_per_weight: float
    nbytes: int
    generation: str = ""

    def plot(self) -> Any:
        """A matplotlib figure of the widths, by layer and projection."""
        return plot_widths({layer.name: layer.bits for layer in self.layers}, self._summary())

    def _summary(self) -> str:
        bits = self.bits_per_weight
        summary = f"{len(self.layers)} packed layers at {bits:.2f} bits per weight; {_size(self.nbytes)} in all"
        if flagged := sum(layer.flagged for layer in self.layers):
            return f"{summary}; {flagged} flagged as too coarse"
        return summary

    def _tables(self) -> list[list[tuple[str, ...]]]:
        packed: list[tuple[str, ...]] = [("Packed", "Shape", "Bits", "Group", "Size", "Error", "Backend")]
        for layer in self.layers:
            group = "row" if layer.group_size == -1 else str(layer.group_size)
            error = "" if layer.error is None else f"{layer.error:.1%}"
            error = f"(flagged) {error}" if layer.flagged else error
            packed.append(
                (layer.name, _shape(layer.shape), str(layer.bits), group, _size(layer.nbytes), error, layer.backend)
            )
        floats: list[tuple[str, ...]] = [("Float", "Shape", "Size", "Why")]
        floats += [(layer.name, _shape(layer.shape), _size(layer.nbytes), layer.reason) for layer in self.float_layers]
        return [table for table in (packed, floats) if len(table) > 1]

    def __repr__(self) -> str:
        tables = [[[c if c.isprintable() else ascii(c) for c in row] for row in table] for table in self._tables()]
        return "\n\n".join(
            [*(columns(table, numbers=True) for table in tables), self._summary(), f"Generation: {self.generation}"]
        )

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            sides = ["left", *["right"] * (len(cells) - 2), "left"]
            pairs = zip(sides, map(html.escape, cells), strict=True)
            return (
                "<tr>" + "".join(f'<{tag} style="text-align:{side}">{cell}</{tag}>' for side, cell in pairs) + "</tr>"
            )

        tables = "".join(
            f'<div style="max-height:24em;overflow:auto"><table><thead>{row(header, "th")}</thead>'
            f"<tbody>{''.join(row(cells, 'td') for cells in body)}</tbody></table></div>"
            for header, *body in self._tables()
        )
        return f"<p><b>{self._summary()}</b></p><p>Generation: {html.escape(self.generation)}</p>{tables}"


def report(model: nn.Module) -> Report:
    """List each packed layer's width, size, error and backend, and say which matrices stayed float and why.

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
        name = name.removesuffix(".base_layer")
        if isinstance(module, PackedModule) and id(module.codes) not in seen and f"{name}.codes" not in copies:
            layout = module.layout
            seen.add(id(module.codes))
            weights += layout.numel
            shape = (layout.experts,) * (layout.experts > 1) + (layout.out_features, layout.in_features)
            scheme, flagged = (layout.bits, layout.group_size), manifest is not None and name in manifest.flagged
            layers.append(PackedLayer(name, shape, *scheme, layout.nbytes, module.fit_error, module.backend, flagged))
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no packed layer. Load it with quantization_config=DynQuantConfig()."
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
    return Report(
        tuple(layers), tuple(floats), 8 * sum(layer.nbytes for layer in layers) / weights, nbytes, describe_path(model)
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
        return "changed after it was packed"
    return "adapter" if "lora_" in key or "modules_to_save" in key else "float in the checkpoint, or added since"


def _shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _size(nbytes: int) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if nbytes >= pair[1]), ("kB", 1e3))
    return f"{nbytes / scale:.{2 if unit == 'GB' else 1}f} {unit}"
