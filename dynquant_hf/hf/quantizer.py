"""The `HfQuantizer`: transformers' hooks, each passed on to the kind of load in progress."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer

from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.checkpoint.folders import holds_foreign_codes, settings_beside
from dynquant_hf.hf.config import DynQuantConfig
from dynquant_hf.hf.foreign import ForeignLoad
from dynquant_hf.hf.fresh import FreshLoad
from dynquant_hf.hf.load import Load, default_gpu, work_device
from dynquant_hf.hf.saved import SavedLoad, describe_modules, packed_state_dict
from dynquant_hf.kernels import registry
from dynquant_hf.nn.surgery import packed_modules, route_experts, settle, tie_packed, unpack_model
from dynquant_hf.patches.peft import mark_quantized
from dynquant_hf.patches.transformers import allow_no_float_parameters


class DynQuantizer(HfQuantizer):
    pre_quantized: bool
    requires_calibration = False  # True would forbid quantizing on load

    def __init__(self, quantization_config: DynQuantConfig, **kwargs: Any) -> None:
        quantization_config._request()
        super().__init__(copy.copy(quantization_config), **kwargs)  # the user's object may serve another load
        self.load: Load | None = None
        self.prepared = False
        #: The `quantization_config` of another tool's checkpoint that is being converted.
        self.foreign: dict[str, Any] | None = None

    def update_device_map(self, device_map: Any) -> Any:
        """Like bitsandbytes, use the GPU unless told otherwise."""
        if device_map is None and self.quantization_config.backend != "cpu" and (gpu := default_gpu()):
            return {"": gpu}
        return device_map

    def _new_load(self, model: PreTrainedModel, files: list[str] | None, device: torch.device) -> Load:
        if not self.pre_quantized and files and holds_foreign_codes(files):
            self.foreign, self.pre_quantized = settings_beside(files), True
        if self.foreign is not None:
            return ForeignLoad(self.quantization_config, model, files, device, self.foreign)
        return (SavedLoad if self.pre_quantized else FreshLoad)(self.quantization_config, model, files, device)

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        device = work_device(kwargs.get("device_map"))
        registry.resolve(self.quantization_config.backend, device)  # a backend that cannot run raises now
        self.load, self.prepared = self._new_load(model, kwargs.get("checkpoint_files"), device), False

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        """Planning happens here: the one hook outside the meta device that comes before `device_map` is resolved.

        Loading an adapter calls it again.
        """
        if self.load is None or self.prepared:
            return weight_conversions
        self.prepared = True
        return self.load.prepare(weight_conversions)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return self.load is not None and self.load.element_size(param_name) is not None

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        return (self.load and self.load.element_size(param_name)) or param.element_size()

    def get_quantize_ops(self) -> ConversionOps | None:
        return self.load and self.load.operation()

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        load, self.load, config = self.load, None, self.quantization_config
        if load is None or not self.prepared:
            raise RuntimeError(
                "This version of transformers skipped a hook that dynquant-hf needs; upgrade dynquant-hf."
            )
        load.check_floats()
        config._manifest = load.finish()
        load.share_offloaded_ties()
        config.calibration = config.to_dict()["calibration"]
        for module in packed_modules(model).values():
            vars(module).update(loading=False, backend_choice=config.backend)
        if not any(parameter.is_floating_point() for parameter in model.parameters()):
            allow_no_float_parameters()
        describe_modules(model, config._manifest)
        route_experts(model)
        mark_quantized(model, True)
        # Saved names are the model's own: reversing a merge of experts would cut up their packed tensors.
        model._weight_conversions = []
        trim_heap()
        return model

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is being saved
            return None, {}
        settle(model)
        if not packed_modules(model):  # every layer was merged into floats, so this is an ordinary model again
            self.remove_quantization_config(model)
            return None, {}
        describe_modules(model, model.config.quantization_config._manifest)
        return packed_state_dict(model), {}

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        settle(model)
        unpack_model(model, dtype)
        tie_packed(model)
        return model

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """By default each layer takes its present dtype, which `config.dtype` does not follow through `.to()`."""
        self._dequantize(model, dtype)
        self.remove_quantization_config(model)
        return model if dtype is None else model.to(dtype)

    def remove_quantization_config(self, model: PreTrainedModel) -> None:
        super().remove_quantization_config(model)
        model._weight_conversions = None
        mark_quantized(model, False)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                vars(module.config).pop("_is_quantized", None)
                vars(module.config).pop("quantization_config", None)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
