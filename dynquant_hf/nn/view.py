"""The `weight` of a packed layer: a tensor with a float shape and dtype, and no storage.

Reading it decodes the packed weight. Writing to it, as PEFT does to merge an adapter, goes through to the layer.
A plain decoded copy would lose such a write silently.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class Owner(Protocol):
    loading: bool

    def read_weight(self) -> Tensor: ...

    def weight_to_change(self) -> Tensor: ...

    def write_weight(self, values: Tensor) -> None: ...


class _Decoded(Tensor):
    """Runs every operator on the decoded values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # Keeps transformers from initialising it: a parent's `_init_weights` reaches into its children.
    _is_hf_initialized = True
    owner: Owner

    def __init__(self, *args: Any) -> None:
        pass

    def read(self) -> Tensor:
        raise NotImplementedError

    def read_to_change(self) -> Tensor:
        return self.read().clone()

    def write(self, values: Tensor) -> None:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, schema = kwargs or {}, func._schema
        if func in _ALIASES and isinstance(args[0], WeightView):
            return WeightView(args[0].owner, args[0].shape, args[0].dtype, args[0].device)
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        written: dict[int, _Decoded] = {}
        for argument in schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                tree_map_only(_Decoded, lambda view: written.setdefault(id(view), view), given.get(argument.name))
        values = {key: view.read_to_change() for key, view in written.items()}
        plain_args, plain_kwargs = tree_map_only(
            _Decoded, lambda view: values[id(view)] if id(view) in values else view.read(), (args, kwargs)
        )
        result = func(*plain_args, **plain_kwargs)
        for key, view in written.items():
            # While a model loads, a write can only be an initialiser that missed `_is_hf_initialized`.
            if not view.owner.loading:
                view.write(values[key])
            if result is values[key]:
                result = view
        if func.is_view and isinstance(args[0], _Decoded):
            return tree_map_only(Tensor, lambda part: _Part(args[0].owner, part), result)
        return result

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self and not self.owner.loading:
            self.write(values.read() if isinstance(values, _Decoded) else values.detach())

    def data_ptr(self) -> int:
        raise NotImplementedError("A packed weight has no float storage to point at; call the layer's dequantize().")

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"


class WeightView(_Decoded):
    _is_param = True  # so that `get_parameter("….weight")` finds it, which tying needs

    def __new__(cls, owner: Owner, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        view.owner = owner
        return view

    def read(self) -> Tensor:
        return self.owner.read_weight()

    def read_to_change(self) -> Tensor:
        return self.owner.weight_to_change()

    def write(self, values: Tensor) -> None:
        self.owner.write_weight(values)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, mode: bool = True) -> "WeightView":
        if mode:
            raise RuntimeError("A packed weight cannot be trained. Add a LoRA adapter, or dequantize the model first.")
        return self


class _Part(_Decoded):
    """A slice or transpose of a `WeightView`."""

    values_of: Callable[[], Tensor]

    def __new__(cls, owner: Owner, values: Tensor) -> "_Part":
        part = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=values.device
        )
        part.owner, part.values_of = owner, lambda: values
        return part

    def read(self) -> Tensor:
        return self.values_of()

    def write(self, values: Tensor) -> None:
        raise RuntimeError(
            "A slice or transpose of a packed weight cannot be written to. "
            "Change a copy from dequantize(), then assign all of it to weight.data."
        )
