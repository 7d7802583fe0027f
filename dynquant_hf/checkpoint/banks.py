"""The float originals of packed expert banks."""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from dynquant_hf.checkpoint.original import Original
from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.checkpoint.source import key_mapping
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.nn import QuantExperts
from dynquant_hf.nn.surgery import is_transposed

# Unrelated weights are about 1.4 away from the packed ones, and the original at 2 bits about 0.4.
_FARTHEST = 0.75
_CHECKED_ROWS = 64


class OriginalBanks:
    """Reads them from the checkpoint in which `original` has recognised the model's other layers."""

    def __init__(self, model: PreTrainedModel, original: Original, banks: Mapping[str, QuantExperts]) -> None:
        manifest = manifest_of(model.config)
        conversions = get_model_conversion_mapping(model, key_mapping(manifest.source if manifest else {}))
        keys = dict.fromkeys(banks, torch.empty(0))
        self.checkpoint = Checkpoint(model, original.checkpoint.stored, conversions, keys)
        self.model, self.name, self.banks = model, original.name, banks
        self._checked: set[str] = set()
        if missing := next((name for name in banks if name not in self.checkpoint), None):
            raise self._mismatch(missing, "is missing")

    def read(self, name: str) -> Tensor:
        """In the form and dtype of the float parameter, on the CPU. It may be mapped: do not write to it."""
        stored, bank = self.checkpoint.read(name), self.banks[name]
        if name not in self._checked:  # not beforehand, because joining a bank reads all of it
            layout, weight = bank.layout, stored.mT if is_transposed(self.model, name) else stored
            if weight.shape != (layout.experts, layout.out_features, layout.in_features):
                raise self._mismatch(name, f"has the shape {list(stored.shape)}")
            rows = torch.arange(0, layout.rows, max(1, layout.rows // _CHECKED_ROWS))
            decoded = bank.packed.decode(rows.to(bank.packed.device)).cpu()
            found = weight[rows // layout.out_features, rows % layout.out_features].float()
            if not torch.dist(found, decoded) <= _FARTHEST * decoded.norm():
                raise self._mismatch(name, "has other values")
            self._checked.add(name)
        return stored

    def _mismatch(self, name: str, fault: str) -> ValueError:
        return ValueError(
            f"{self.name} is not the checkpoint that this model was quantized from: its {name} {fault}. Name the "
            "right one with base=, or pass base=False to work from the packed weights."
        )
