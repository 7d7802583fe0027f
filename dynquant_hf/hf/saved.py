"""Saving a packed model, and loading it again. A checkpoint is untrusted: all of it is checked before any is used."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightRenaming, rename_source_key

from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.format import TENSOR_NAMES, Layout, PackedWeight
from dynquant_hf.format.manifest import Manifest
from dynquant_hf.hf.load import Load
from dynquant_hf.hf.parallel import allow_splitting, keep_own_part, ranks
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.surgery import float_key, install, packed_modules, tie_packed

# Where we are not imported, transformers' report of the failed load prints the names of the tensors that it cannot
# place, in any order, and nothing else that a checkpoint holds.
_NOTICE = "NEEDS dynquant-hf: "
_ADVICE = (
    "install it, and `import dynquant_hf` before loading",
    "start other programs with `dynquant run -- COMMAND`",
    "ignore_mismatched_sizes=True would give random weights",
)


def packed_state_dict(model: PreTrainedModel) -> dict[str, Tensor]:
    state, modules = model.state_dict(), packed_modules(model)
    for key in model.all_tied_weights_keys:
        if key.rpartition(".")[0] in modules:
            del state[key]
    # Without our package transformers would skip the quantization and fill these weights at random. One of the
    # wrong shape makes it raise.
    markers = [*(float_key(name, module) for name, module in modules.items()), *(_NOTICE + line for line in _ADVICE)]
    return state | {key: torch.zeros(1, device="cpu") for key in markers}


class SavedLoad(Load):
    def prepare(self, conversions: list[Any]) -> list[Any]:
        manifest, model = self.config._manifest, self.model
        if manifest is None:
            raise ValueError("quantization_config has no format_version or modules, so the checkpoint is unreadable.")
        # We save tensors in the model's own form, so only their names may still need to change.
        renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        for saved_name, layout in manifest.modules.items():
            # A module that this class lacks, such as the head, is left out; transformers reports its tensors.
            if name := self._model_name(saved_name, renamings):
                # A head that is tied to a packed table is packed too, even if the class that was saved had none.
                heads = [head for head, table in model.all_tied_weights_keys.items() if table == f"{name}.weight"]
                for each in (name, *(head.removesuffix(".weight") for head in heads)):
                    with naming(f"quantization_config.modules[{saved_name!r}]"):
                        module = install(model, each, PackedWeight.empty(layout, "meta"))
                    module.loading, module.fit_error = True, manifest.errors.get(saved_name)
        if ranks(model, "tp", "ep") > 1:
            for name, module in packed_modules(model).items():
                allow_splitting(model, name, module)
        tie_packed(model)
        self.ignore(re.escape(name) + r"(\.weight)?$" for name in (*manifest.modules, *packed_modules(model)))
        self.ignore([_NOTICE])
        self.checkpoint = Checkpoint(model, self.source(), renamings)
        self.untie_stored_apart(self.checkpoint)
        self._check(renamings)
        return renamings

    def _model_name(self, saved_name: str, renamings: list[WeightRenaming]) -> str | None:
        """The same module in this class, which may add or drop the base model's prefix."""
        for key in (f"{saved_name}.weight", saved_name):
            if key not in self.skeleton:
                key = rename_source_key(key, renamings, [], self.model.base_model_prefix, self.skeleton)[0]
            if key in self.skeleton:
                return key.removesuffix(".weight")
        return None

    def _stored(self, name: str, layout: Layout) -> PackedWeight:
        keys = {tensor: self.stored_as(f"{name}.{tensor}", self.checkpoint) for tensor in layout.tensor_specs()}
        return PackedWeight(layout, **{tensor: self.checkpoint.read(key) for tensor, key in keys.items()})

    def _check(self, renamings: list[WeightRenaming]) -> None:
        modules = packed_modules(self.model)
        for name, module in modules.items():
            _check_weight(name, self._stored(name, module.layout))
        if type(self.model).__name__ in (self.model.config.architectures or ()):
            self.require(self.model.state_dict(), self.checkpoint)
        self.check_stored(self.checkpoint)
        for stored in self.checkpoint.stored:
            saved_name, _, tensor = stored.rpartition(".")
            own = self._model_name(saved_name, renamings) if tensor in TENSOR_NAMES else None
            if own and (own not in modules or tensor not in modules[own].layout.tensor_specs()):
                raise ValueError(
                    f"The checkpoint holds {stored}, but quantization_config.modules does not describe it; "
                    "config.json belongs to other weights."
                )

    def finish(self) -> Manifest:
        if ranks(self.model, "tp") > 1:
            for name, module in packed_modules(self.model).items():
                with naming(name):
                    keep_own_part(module, self._stored(name, module.layout))
        saved = self.config._manifest or Manifest({})
        return Manifest({}, kept_float=saved.kept_float, source=saved.source, flagged=saved.flagged)


def _check_weight(name: str, weight: PackedWeight) -> None:
    try:
        weight.check_shapes()
        weight.check_values()
    except ValueError as error:
        raise ValueError(f"The checkpoint is damaged: {name}.{error}") from None
