"""Quantizing a checkpoint in FP8, MXFP4 or a format of bitsandbytes, whose weights are decoded as they are needed."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dynquant_hf.checkpoint.decoded import FOR_ACTIVATIONS, check_understood, forget_settings, joining_experts
from dynquant_hf.checkpoint.origin import origin_of
from dynquant_hf.checkpoint.reader import Checkpoint, open_tensors
from dynquant_hf.checkpoint.rounded import Rounded, as_floats, formats_in
from dynquant_hf.hf.fresh import FreshLoad
from dynquant_hf.hf.triggers import IGNORED, Call, Convert, Relabel, trigger


@dataclass
class RoundedLoad(FreshLoad):
    """The load of the float checkpoint that the files stand for. Only the way in which weights arrive differs."""

    stored_config: Mapping[str, Any]

    def prepare(self, conversions: list[Any]) -> list[Any]:
        if not self.files:
            raise ValueError("Another tool's checkpoint is converted only from its files, not from a state_dict.")
        origin = replace(origin_of(self.model), rounding=self.stored_config)
        origin.attach(self.model)
        forget_settings(self.model.config)
        conversions = [*conversions, *joining_experts(self.model)]
        stored = open_tensors(self.files, origin.disable_mmap)
        self.decoded = decoded = Checkpoint(self.model, as_floats(stored, self.stored_config), conversions)
        unloaded = decoded.stored.keys() - decoded.loaded()
        check_understood(decoded)
        conversions = super().prepare(conversions)
        warnings.warn(
            f"The checkpoint's weights were already rounded, to {formats_in(decoded.stored)}. They are decoded and "
            "quantized again, so the two errors add up. If the model is also published in 16 bits, load that instead.",
            stacklevel=1,
        )
        return [*self._transforms(unloaded, stored.keys() - decoded.stored.keys()), *conversions]

    def _transforms(self, unloaded: set[str], scales: set[str]) -> list[Any]:
        """All the stored tensors of a parameter that has a rounded source go to one trigger."""
        stored, names = self.decoded.stored, {key: IGNORED for key in unloaded if FOR_ACTIVATIONS.search(key)}
        names |= dict.fromkeys(scales, IGNORED)
        #: For the first parameter of each trigger, a stored tensor that is small.
        self.scales: dict[str, str] = {}
        for key in self.decoded.first_outputs():
            sources = self.decoded.sources(key)
            if rounded := [stored[source] for source in sources if isinstance(stored[source], Rounded)]:
                parts = [*sources, *(part for weight in rounded for part in weight.parts)]
                names |= dict.fromkeys(parts, trigger(len(self.scales)))
                self.scales[key] = rounded[0].parts[1]
        self.ignore([IGNORED])
        return [Relabel(names), Convert(list(self.scales), self._convert, force_cpu=False)]

    def _convert(self, call: Call) -> dict[str, Tensor]:
        # transformers shows which device it has chosen only by putting what it reads there.
        device = call.readers[self.scales[call.first_tensor]]().device
        decoded = self.decoded.read_all(call.first_tensor)
        floats = {
            key: decoded.pop(key).to(device, self.skeleton[key][1]) for key in list(decoded) if key in self.skeleton
        }
        return self.operation().convert(floats, missing_keys=call.missing_keys)
