"""Gives transformers' cache room for some more tokens at fixed addresses. The cache stays the owner of its tensors."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from dynquant_hf.kernels.step import Unsupported

_GROWING, _FIXED = (DynamicLayer, DynamicSlidingWindowLayer), (StaticLayer, StaticSlidingWindowLayer)
# Room is made for this many bytes at a time, within these numbers of tokens.
_BYTES, _FEWEST, _MOST = 2**27, 32, 512


def attention_layers(cache: Any) -> list[Any]:
    """The layers that hold keys and values in a form that we can extend."""
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        raise Unsupported(f"its {type(cache).__name__} is not a DynamicCache or StaticCache on the device")
    layers = [layer for layer in cache.layers if type(layer) in _GROWING + _FIXED]
    if not layers or not all(layer.is_initialized and not getattr(layer, "record_past", False) for layer in layers):
        raise Unsupported("its cache has layers that are unused or of an unknown kind")
    return layers


def steps_that_fit(layers: list[Any], wanted: int) -> int:
    """A large `max_new_tokens` must not take memory that a growing cache would never have needed."""
    each = sum(2 * layer.keys.nbytes // max(1, layer.keys.shape[2]) for layer in layers)
    steps = min(wanted, _MOST, max(_FEWEST, _BYTES // max(1, each)))
    if fixed := [layer for layer in layers if type(layer) in _FIXED]:
        steps = min(steps, min(layer.max_cache_len for layer in fixed) - int(fixed[0].get_seq_length()))
        if steps <= 0:
            raise Unsupported("its static cache is full and has begun to slide")
    return steps


@dataclass
class Room:
    """One layer's keys and values, `[rows, heads, capacity, size]`, of which the first `held` tokens are in use."""

    layer: Any
    keys: Tensor
    values: Tensor
    held: int
    length: int  # of the whole sequence, which is more than `held` past a window

    @classmethod
    def make(cls, layer: Any, length: int, steps: int) -> "Room":
        if type(layer) in _FIXED:
            return cls(layer, layer.keys, layer.values, length, length)
        held, grown = layer.keys.shape[2], []
        for old in (layer.keys, layer.values):
            # Zeros, because a masked NaN would still spoil torch's attention.
            grown.append(layer.keys.new_zeros(*old.shape[:2], held + steps, old.shape[3]))
            grown[-1][:, :, :held] = old
        room = cls(layer, grown[0], grown[1], held, length)
        room.commit(0)  # frees the old tensors before the next layer grows
        return room

    @property
    def window(self) -> int:
        return self.layer.sliding_window if type(self.layer) is DynamicSlidingWindowLayer else 0

    def commit(self, steps: int) -> None:
        """Make the layer look as if `steps` tokens had been added in the usual way."""
        layer, end = self.layer, self.held + steps
        if type(layer) in _FIXED:
            layer.cumulative_length.fill_(end)
            if layer.is_sliding:
                layer.cumulative_length_int = end
            return
        start = max(0, end + 1 - self.window) if self.window else 0
        layer.keys, layer.values = self.keys[:, :, start:end], self.values[:, :, start:end]
        if layer.is_sliding:
            layer.cumulative_length = self.length + steps
