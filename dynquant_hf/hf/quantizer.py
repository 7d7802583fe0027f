"""The `HfQuantizer`: transformers' hooks, each passed on to the kind of load in progress."""

import copy
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, auto

from dynquant_hf.calibrate.heap import trim_heap
from dynquant_hf.checkpoint.folders import holds_foreign_codes, settings_beside
from dynquant_hf.checkpoint.origin import forget_origin, record_origin
from dynquant_hf.checkpoint.reader import open_tensors
from dynquant_hf.checkpoint.rounded import rounding_beside
from dynquant_hf.checkpoint.rounded.settings import is_rounded
from dynquant_hf.format.manifest import Manifest
from dynquant_hf.hf.config import DEFAULT_BITS, DynQuantConfig, check_options
from dynquant_hf.hf.foreign import ForeignLoad
from dynquant_hf.hf.fresh import FreshLoad
from dynquant_hf.hf.load import Load, default_gpu, work_device
from dynquant_hf.hf.rounded import RoundedLoad
from dynquant_hf.hf.saved import SavedLoad, packed_state_dict
from dynquant_hf.kernels import registry
from dynquant_hf.nn.surgery import packed_modules, route_experts, settle, tie_packed, unpack_model
from dynquant_hf.patches import trainer
from dynquant_hf.patches.deepspeed import hiding_zero_3, refuse_zero_init
from dynquant_hf.patches.peft import mark_quantized
from dynquant_hf.patches.transformers import QUANT_METHOD, allow_no_float_parameters, rescale_outside_graphs


def register(method: str, config: type, quantizer: type) -> None:
    """A second import, as by a notebook's autoreload, replaces the classes of the first."""
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING.pop(method, None)
    auto.AUTO_QUANTIZER_MAPPING.pop(method, None)
    auto.register_quantization_config(method)(config)
    auto.register_quantizer(method)(quantizer)


class DynQuantizer(HfQuantizer):
    pre_quantized: bool
    requires_calibration = False  # True would forbid quantizing on load
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: DynQuantConfig, **kwargs: Any) -> None:
        quantization_config._request()
        super().__init__(copy.copy(quantization_config), **kwargs)  # the user's object may serve another load
        self.load: Load | None = None
        self.prepared = False
        #: The `quantization_config` of another tool's checkpoint that is being converted.
        self.foreign: dict[str, Any] | None = None

    @staticmethod
    def config_for_checkpoint(passed: Any, stored: dict[str, Any]) -> DynQuantConfig:
        """The config to load with, when the user has `passed` ours for a checkpoint that has one `stored`."""
        if isinstance(passed, dict):
            passed = DynQuantConfig.from_dict(passed)
            passed._default_size = passed.target_bits == DEFAULT_BITS  # a dictionary cannot tell
        if stored.get("quant_method") != QUANT_METHOD:
            return copy.copy(passed)
        merged = DynQuantConfig.from_dict(stored, backend=passed.backend)
        if merged._manifest is not None:
            check_options(passed, merged._manifest.modules, merged.to_dict())
        return merged

    @classmethod
    def attach(cls, model: PreTrainedModel) -> None:
        """Give a model that we did not load what it needs to save its packed layers."""
        model.hf_quantizer, model._weight_conversions = cls(DynQuantConfig(calibration=None)), []
        model.config.quantization_config = model.hf_quantizer.quantization_config
        model.config.quantization_config._manifest = Manifest({})

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        refuse_zero_init()

    def update_device_map(self, device_map: Any) -> Any:
        """Like bitsandbytes, use the GPU unless told otherwise."""
        if device_map is None and self.quantization_config.backend != "cpu" and (gpu := default_gpu()):
            return {"": gpu}
        return device_map

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        device = work_device(kwargs.get("device_map"))
        registry.resolve(self.quantization_config.backend, device)  # a backend that cannot run raises now
        if _may_keep_no_floats(model):  # now, because the draft is run before the model loads
            allow_no_float_parameters()
        files, config = kwargs.get("checkpoint_files"), self.quantization_config
        stored = open_tensors(files or [], disable_mmap=True)
        record_origin(model, files or [], stored)
        if not self.pre_quantized and files and holds_foreign_codes(stored):
            self.foreign, self.pre_quantized = settings_beside(files), True
        elif not self.pre_quantized and files:
            self.foreign = rounding_beside(files, stored)
        if self.foreign is not None and is_rounded(self.foreign):
            self.pre_quantized = False  # or transformers would place the float weights as they are
            self.load = RoundedLoad(config, model, files, device, self.foreign)
        elif self.foreign is not None:
            self.load = ForeignLoad(config, model, files, device, self.foreign)
        else:
            self.load = (SavedLoad if self.pre_quantized else FreshLoad)(config, model, files, device)
        self.prepared = False

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        """Planning happens here: the one hook outside the meta device that comes before `device_map` is resolved.

        Loading an adapter calls it again.
        """
        if self.load is None or self.prepared:
            return weight_conversions
        self.prepared = True
        with hiding_zero_3():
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
            module.loading, module.backend_choice = False, config.backend
        _describe(model, config)
        route_experts(model)
        rescale_outside_graphs(model)
        mark_quantized(model, True)
        if "transformers.trainer" in sys.modules:  # an adapter that is loaded frozen may be trained all the same
            trainer.install()
        # Saved names are the model's own: reversing a merge of experts would cut up their packed tensors.
        model._weight_conversions = []
        trim_heap()
        return model

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """What this changes in the model is undone by our patch of `save_pretrained`."""
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is being saved
            return None, {}
        self.follow_changes(model)
        return packed_state_dict(model) if packed_modules(model) else None, {}

    def follow_changes(self, model: PreTrainedModel) -> None:
        """Layers that were written to become float, and the config describes the model as it then is."""
        settle(model)
        if packed_modules(model):
            model.config.quantization_config = copy.copy(model.config.quantization_config)
            _describe(model, model.config.quantization_config)
        else:  # every layer was merged into floats, so this is an ordinary model again
            self.remove_quantization_config(model)

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        """By default each layer takes its present dtype, which `config.dtype` does not follow through `.to()`."""
        settle(model)
        unpack_model(model, dtype)
        tie_packed(model)
        self.remove_quantization_config(model)
        return model if dtype is None else model.to(dtype)

    def remove_quantization_config(self, model: PreTrainedModel) -> None:
        super().remove_quantization_config(model)
        model._weight_conversions = None
        mark_quantized(model, False)
        forget_origin(model)
        for module in model.modules():
            for name in ("_is_quantized", "quantization_config"):
                if isinstance(module, PreTrainedModel) and hasattr(module.config, name):
                    delattr(module.config, name)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True


def _may_keep_no_floats(model: PreTrainedModel) -> bool:
    """Whether the model, or a model within it, has only matrices. OLMo's norms have no weights, for example."""
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    return any(all(each.dim() > 1 for each in part.parameters()) for part in parts)


def _describe(model: PreTrainedModel, config: Any) -> None:
    """Give `config` a manifest that lists the modules that are packed now."""
    modules, before = packed_modules(model), config._manifest
    layouts = {name: module.layout for name, module in modules.items()}
    errors = {name: module.fit_error for name, module in modules.items() if module.fit_error is not None}
    unpacked = before.unpacked | (before.modules.keys() - modules.keys())
    config._manifest = replace(before, modules=layouts, errors=errors, unpacked=frozenset(unpacked), last_saved=None)
