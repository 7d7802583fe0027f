"""The float weights that an export aims at: the original of each packed layer, plus whatever was trained."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import PeftMixedModel, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.checkpoint.banks import OriginalBanks
from dynquant_hf.checkpoint.original import Base, Original, Unavailable
from dynquant_hf.checkpoint.source import CHANGED
from dynquant_hf.format import trellis
from dynquant_hf.format.manifest import manifest_of
from dynquant_hf.kernels import ops
from dynquant_hf.lora.banks import original_bank
from dynquant_hf.lora.experts import bank_of
from dynquant_hf.lora.merged_bank import merged_experts
from dynquant_hf.lora.merged_layer import merged_weights, without_old_error
from dynquant_hf.nn import PackedModule, QuantExperts
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.nn.surgery import float_key

# An affine grid needs about this many more bits per weight to be as accurate as a trellis.
_TRELLIS_GAIN = 0.75
# Of a bank. One small expert alone is too little to tell whether an adapter undoes the quantization error.
_WEIGHTS_AT_ONCE = 2**25


@dataclass(frozen=True)
class Lazy:
    """A tensor that is computed when it is indexed, as one in a safetensors file is read."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def inner_model(model: Any) -> PreTrainedModel:
    """The transformers model under any wrappers. Raises for an adapter that no weights can stand for."""
    model = getattr(model, "_orig_mod", model)  # torch.compile
    for config in (getattr(model, "peft_config", None) or {}).values():
        unmergeable = getattr(config, "alora_invocation_tokens", None) or config.peft_type == "XLORA"
        if config.is_prompt_learning or config.is_adaption_prompt or unmergeable:
            raise ValueError(
                f"This {type(config).__name__} does not act as a fixed change of the weights, so an export cannot hold "
                "it. Load the base model without the adapter and export that, then serve the adapter beside it."
            )
    if isinstance(model, PeftModel | PeftMixedModel):
        model = model.base_model.model
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"export takes a transformers model or a PEFT model on one, not {type(model).__name__}.")
    return model


class Wanted:
    """Names are those of the model without adapters. The model is never changed, and no weight is kept."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        #: The modules that do the work, and the adapter layers around some of them.
        self.modules: dict[str, nn.Module] = {}
        self.adapters: dict[str, Any] = {}
        self.tensors: dict[str, Lazy] = {}
        #: Whether any module is wrapped, even by an adapter that is already merged or not active.
        self.is_wrapped = False
        self.original: Original | None = None
        self.banks: OriginalBanks | None = None
        #: Why there is no original.
        self.lack: Unavailable | None = None
        self._walk("", model)
        self.packed = {name: each for name, each in self.modules.items() if isinstance(each, PackedModule)}
        manifest = manifest_of(model.config)
        self.was_merged = manifest is not None and manifest.source == CHANGED
        former = {*manifest.modules, *manifest.unpacked} if manifest else set()
        #: The layers that became float after they were rounded, as by `merge_and_unload`.
        self.unpacked = [name for name in (*self.modules, *self.tensors) if name in former and name not in self.packed]

    def _walk(self, name: str, module: Any) -> None:
        if isinstance(module, ModulesToSaveWrapper | TrainableTokensWrapper | BaseTunerLayer):
            self.is_wrapped = True
            self._walk(name, self._unwrap(name, module))
            return
        self.modules[name], prefix = module, f"{name}." if name else ""
        own = module._parameters | module._buffers
        left_out = module._non_persistent_buffers_set
        if isinstance(module, PackedModule):
            layout, left_out = module.layout, {*left_out, *module.packed.held, "dense"}
            shape = (layout.experts,) * isinstance(module, QuantExperts) + (layout.out_features, layout.in_features)
            self.tensors[float_key(name, module)] = Lazy(shape, partial(self._packed_weight, name))
        for key, tensor in own.items():
            if tensor is not None and key not in left_out:
                self.tensors[prefix + key] = Lazy(tuple(tensor.shape), partial(self._float_tensor, name, key))
        for child, each in module._modules.items():
            if each is not None:
                self._walk(prefix + child, each)

    def _unwrap(self, name: str, wrapper: Any) -> nn.Module:
        if wrapper.disable_adapters:
            raise ValueError(
                "The adapter is disabled; call export outside disable_adapter(), or after enable_adapters(). To export "
                "the base model, load it without the adapter."
            )
        if isinstance(wrapper, TrainableTokensWrapper):
            return wrapper.token_adapter
        if isinstance(wrapper, ModulesToSaveWrapper):
            copies = [
                wrapper.modules_to_save[each] for each in wrapper.active_adapters if each in wrapper.modules_to_save
            ]
            return copies[0] if copies else wrapper.original_module
        layer = wrapper
        while isinstance(layer, BaseTunerLayer):  # those on parameters nest
            if bank_of(layer) is not None:
                self.adapters[f"{name}.{layer.parameter_name}"] = layer
            elif not wrapper.merged:
                self.adapters[name] = wrapper
            layer = layer.base_layer
        return wrapper.get_base_layer()

    def check_readable(self) -> None:
        for name, tensor in self.model.named_parameters():
            if tensor.is_meta or type(tensor) is not nn.Parameter:
                raise ValueError(
                    f"This export must fit the weights again, but {name} is offloaded or sharded. Load the model "
                    "whole in one process, as with device_map='cpu', and export that."
                )

    def find_original(self, base: Base) -> None:
        matrices = {name: layer for name, layer in self.packed.items() if isinstance(layer, PackedMatrix)}
        banks = {name: layer for name, layer in self.packed.items() if isinstance(layer, QuantExperts)}
        try:
            self.original = Original(self.model, matrices, base)
            self.banks = OriginalBanks(self.model, self.original, banks) if banks else None
        except Unavailable as error:
            self.lack = error
        except ValueError as error:
            raise ValueError(str(error).replace(" to merge_lora", "")) from None

    def bits_needed(self, names: Collection[str]) -> float:
        """Per weight of these layers, for affine grids to be as accurate as the model.

        One more bit makes a second rounding cost a quarter of the first, and moves the levels off the old ones.
        """
        layouts = [self.packed[name].layout for name in names if name in self.packed]
        layouts = layouts or [layer.layout for layer in self.packed.values()]
        bits = sum(8 * each.nbytes + _TRELLIS_GAIN * each.numel * (each.encoding == trellis.NAME) for each in layouts)
        return bits / sum(each.numel for each in layouts) + (self.original is None)

    def _packed_weight(self, name: str) -> Tensor:
        layer: Any = self.packed[name]
        adapter = self.adapters.get(name)
        if not isinstance(layer, PackedMatrix):
            bank = self._bank(name, layer, adapter)
            return bank.mT if self.modules[name.rpartition(".")[0]].is_transposed else bank
        with naming(name):
            if adapter is None and layer.dense is None and self.original:
                return self.original.read(name)
            weight = layer.dequantize() if adapter is None else merged_weights(adapter)[0]
            if self.original is None:
                return weight
            if adapter is None:  # it was written to
                return weight - ops.dequantize(layer.packed) + self.original.read(name)
            return without_old_error(adapter, weight, self.original.read(name))

    def _bank(self, name: str, layer: QuantExperts, adapter: Any) -> Tensor:
        """`[experts, out, in]`. A small update would be lost in 16 bits, so an adapted bank is float32."""
        original = original_bank(self.banks, name) if self.banks else None
        if adapter is None:
            return layer.decode_bank(layer.float_dtype) if original is None else original
        layout = layer.layout
        bank = torch.empty(layout.experts, layout.out_features, layout.in_features, dtype=torch.float32, device="cpu")
        with naming(name):
            step = max(1, _WEIGHTS_AT_ONCE // bank[0].numel())
            for some in (slice(start, start + step) for start in range(0, layout.experts, step)):
                bank[some] = merged_experts(adapter, original, some)
        return bank

    def _float_tensor(self, name: str, key: str) -> Tensor:
        module, adapter = self.modules[name], self.adapters.get(name)
        with naming(name):
            if adapter is not None and name in self.packed and key == "bias":
                return merged_weights(adapter)[1]  # type: ignore[return-value]
            if adapter is not None and name not in self.packed:
                module = _merged_copy(adapter)
        return getattr(module, key).detach()

    def is_tied(self, first: str, second: str) -> bool:
        """Whether two weights are equal. An adapter on one of a tied pair, or a trained copy of it, unties them."""
        modules: list[Any] = [self.modules[name] for name in (first, second)]
        held = [each.codes if isinstance(each, PackedMatrix) else each.weight for each in modules]
        is_plain = all(getattr(each, "dense", None) is None for each in modules)
        if held[0] is held[1] and is_plain and self.adapters.keys().isdisjoint((first, second)):
            return True
        a, b = (self.tensors[f"{name}.weight"].read().float().cpu() for name in (first, second))
        return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=1e-6)

    @contextmanager
    def as_floats(self) -> Iterator[None]:
        """Inside, the model computes with the wanted weights. Each is in memory for the length of one call."""
        with ExitStack() as undo, ExitStack() as call:

            def begin(name: str, layer: Any, _: Any) -> None:
                weight = self._packed_weight(name).to(layer.packed.device)
                if isinstance(layer, QuantExperts) and self.modules[name.rpartition(".")[0]].is_transposed:
                    weight = weight.mT
                call.enter_context(layer.computing_with(weight.reshape(-1, *weight.shape[-2:])))

            for name, layer in {layer: (name, layer) for name, layer in self.packed.items()}.values():
                undo.enter_context(layer.register_forward_pre_hook(partial(begin, name)))
                undo.enter_context(layer.register_forward_hook(lambda *_: call.close()))
                if name in self.adapters and isinstance(layer, QuantExperts):
                    undo.enter_context(overriding(self.adapters[name], forward=self.adapters[name].base_layer))
                elif name in self.adapters:
                    undo.enter_context(overriding(self.adapters[name], forward=layer))
                    if layer._parameters.get("bias") is not None:
                        bias = {"bias": self._float_tensor(name, "bias")}
                        undo.enter_context(overriding(layer, _parameters=layer._parameters | bias))
            yield

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """PEFT's own switch would also change which parameters are trainable."""
        with ExitStack() as undo:
            for name, adapter in self.adapters.items():
                if (bank := bank_of(adapter)) is not None:
                    undo.enter_context(overriding(adapter, forward=adapter.base_layer))
                    undo.enter_context(overriding(bank, merged=()))
                elif not hasattr(adapter, "parameter_name"):
                    undo.enter_context(overriding(adapter, forward=self.modules[name]))
            yield


def _merged_copy(adapter: Any) -> nn.Module:
    """A float layer with its adapter merged by PEFT, in float32."""
    twin = copy.deepcopy(adapter).float()
    if hasattr(twin, "unload_and_optionally_merge_module"):
        return twin.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
    twin.merge(safe_merge=True)
    return twin.get_base_layer()
