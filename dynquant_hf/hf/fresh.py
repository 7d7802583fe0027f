"""Quantizing a float checkpoint, tensor by tensor, as transformers loads it."""

from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps

from dynquant_hf.checkpoint.reader import Checkpoint
from dynquant_hf.checkpoint.source import describe_source
from dynquant_hf.format import PackedWeight
from dynquant_hf.format.manifest import Manifest
from dynquant_hf.hf.load import Load
from dynquant_hf.hf.parallel import refuse_splitting
from dynquant_hf.nn.surgery import install, tie_packed
from dynquant_hf.nn.target import Target
from dynquant_hf.plan.request import USER_DATA
from dynquant_hf.quantize import quantize


class FreshLoad(Load):
    """Modules stay float until their weight arrives: transformers 5.17 casts a weight to its placeholder's dtype."""

    def prepare(self, conversions: list[Any]) -> list[Any]:
        refuse_splitting(self.model)
        request, recipe = self.config._request(), self.config._recipe
        self.config._recipe = None  # the config is this load's own copy, and will be the model's
        lacks_data = isinstance(self.config.calibration, str) and self.config.calibration == USER_DATA
        if lacks_data and recipe is None:
            raise ValueError(
                "This config comes from a quantized model, which keeps no calibration data. Set its calibration to "
                "that data again, or to 'auto'."
            )
        if lacks_data and recipe and recipe.needs_data:
            options = {name: value for name, value in recipe.options.items() if name != "calibration"}
            raise ValueError(
                "This model was quantized with error feedback on calibration data, which its recipe does not keep. "
                f"Pass the same data again, as calibration in a DynQuantConfig with the options {options}."
            )
        stored = self.source()
        checkpoint = Checkpoint(self.model, stored, conversions) if stored else None
        if checkpoint is not None:
            self.untie_stored_apart(checkpoint)
            self.check_stored(checkpoint)
        self.quantization = quantize(self.model, checkpoint, self.files or [], request, self.device, recipe)
        self.plan = self.quantization.plan
        # A tied copy that the checkpoint also stores arrives like any weight, and is dropped.
        self.copies = {f"{name}.weight": target for target in self.plan.targets.values() for name in target.tied}
        return conversions

    def element_size(self, key: str) -> float | None:
        target = self.plan.targets.get(key) or self.copies.get(key)
        return self.plan.layouts[target.name].nbytes / target.numel if target else None

    def operation(self) -> ConversionOps:
        return _Quantize(self)

    def pack(self, target: Target, stored: Tensor, missing_keys: set[str]) -> dict[str, Tensor]:
        """Swap the modules, and return the tensors that transformers is to place in them."""
        fit = self.quantization.fit(target, stored)
        missing_keys.discard(target.key)
        for name in (target.name, *target.tied):
            module = install(self.model, name, PackedWeight.empty(fit.weight.layout, "meta"))
            module.loading, module.fit_error = True, fit.error
        for name in target.tied:
            missing_keys.discard(f"{name}.weight")
            missing_keys.update(f"{name}.{tensor}" for tensor in fit.weight.tensors())
        if target.tied:
            tie_packed(self.model)
        return {f"{target.name}.{name}": tensor for name, tensor in fit.weight.tensors().items()}

    def finish(self) -> Manifest:
        # One float tensor that is still mapped from the checkpoint keeps the whole file resident.
        for tensor in (*self.model.parameters(), *self.model.buffers()) if self.files else ():
            if tensor.is_cpu and not tensor.untyped_storage().resizable():
                tensor.data = tensor.data.clone()
        source = describe_source(self.model, self.files, self.quantization.checksums) if self.files else {}
        self.config._made_by, flagged = self.quantization.finish()
        return Manifest({}, kept_float=self.plan.kept_float, source=source, flagged=flagged)


class _Quantize(ConversionOps):
    def __init__(self, load: FreshLoad) -> None:
        self.load = load

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Quantize":
        return self

    def convert(self, input_dict: dict[str, Any], missing_keys: set[str], **kwargs: Any) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, value in input_dict.items():
            if target := self.load.plan.targets.get(key):
                converted |= self.load.pack(target, value[0] if isinstance(value, list) else value, missing_keys)
            elif key not in self.load.copies:
                converted[key] = value
        return converted
