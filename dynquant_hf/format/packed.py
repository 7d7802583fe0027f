"""A packed weight: a layout, and the tensors that its encoding stores."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.format.layout import ENCODINGS, Layout


@dataclass(init=False)
class PackedWeight:
    """Each tensor of the encoding is an attribute, such as `codes`, which is None if the layout leaves it out."""

    layout: Layout
    held: dict[str, Any]

    def __init__(self, layout: Layout, *ordered: Tensor | None, held: Any = (), **named: Tensor | None) -> None:
        """Tensors come by name or in the encoding's order, and are not checked. `dataclasses.replace` passes `held`."""
        names = ENCODINGS[layout.encoding].TENSOR_NAMES
        self.layout, self.held = layout, dict.fromkeys(names)
        self.held.update(held or zip(names, ordered, strict=False), **named)

    def __getattr__(self, name: str) -> Any:
        return self.held[name] if name != "held" and name in self.held else object.__getattribute__(self, name)

    @classmethod
    def empty(cls, layout: Layout, device: torch.device | str) -> "PackedWeight":
        specs = layout.tensor_specs().items()
        return cls(layout, **{name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in specs})

    @property
    def device(self) -> torch.device:
        return self.held["codes"].device

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.held.items() if tensor is not None}

    def to(self, device: torch.device | str) -> "PackedWeight":
        return PackedWeight(self.layout, **{name: tensor.to(device) for name, tensor in self.tensors().items()})

    def check_shapes(self) -> None:
        """Raise unless exactly the layout's tensors are here, with its shapes and dtypes, on one device."""
        specs, tensors = self.layout.tensor_specs(), self.tensors()
        if specs.keys() != tensors.keys():
            raise ValueError(f"the layout needs the tensors {list(specs)}, but there are {list(tensors)}.")
        for name, tensor in tensors.items():
            shape, dtype = specs[name]
            if tensor.shape != shape or tensor.dtype != dtype:
                raise ValueError(
                    f"{name} is {tensor.dtype} {list(tensor.shape)}, but {self.layout} needs {dtype} {list(shape)}."
                )
            if tensor.device != self.device:
                raise ValueError(f"{name} is on {tensor.device} and codes on {self.device}; move them together.")

    def check_values(self) -> None:
        """Raise for stored values outside the format's ranges."""
        ENCODINGS[self.layout.encoding].check_values(self)

    def decode(self, rows: Tensor) -> Tensor:
        """The given rows of the weight by the format's definition, as float32 `[len(rows), in_features]`."""
        return ENCODINGS[self.layout.encoding].decode(self, rows)


def require(holds: Tensor, rule: str) -> None:
    if not holds.all():
        first = int((~holds).flatten().nonzero()[0])
        raise ValueError(f"{rule}, which entry {first} breaks.")
