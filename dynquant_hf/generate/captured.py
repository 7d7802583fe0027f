"""The model's own forward pass on a static cache, captured in a CUDA graph."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import EncoderDecoderCache, StaticCache
from transformers.cache_utils import Cache, StaticLayer

from dynquant_hf.generate.cache import Room, attention_layers, steps_that_fit
from dynquant_hf.generate.constants import HeldConstants
from dynquant_hf.generate.stretch import Call, Stretch, relative_errors
from dynquant_hf.kernels.cuda.graph import Graph
from dynquant_hf.kernels.cuda.step import CAPTURING, capture_stream
from dynquant_hf.kernels.step import Unsupported

#: A capture takes about as long as this many plain steps.
FEWEST_STEPS = 4
# A replay runs the very kernels of an eager call, but a growing cache takes others.
_REPLAY_TOLERANCE, _CACHE_TOLERANCE = 1e-3, 0.2


class _FixedLayer(StaticLayer):
    """A static layer over a `Room`. It never slides, which transformers counts in Python; the mask keeps the window."""

    def __init__(self, room: Room, used: Tensor) -> None:
        super().__init__(room.keys.shape[2])
        self.keys, self.values, self.cumulative_length, self.offset = (
            room.keys,
            room.values,
            used,
            room.length - room.held,
        )
        self.is_sliding, self.is_initialized = room.layer.is_sliding, True
        self.dtype, self.device = room.keys.dtype, room.keys.device

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        place = self.cumulative_length[None]
        self.keys.index_copy_(2, place, keys.to(self.dtype))
        self.values.index_copy_(2, place, values.to(self.dtype))
        self.cumulative_length.add_(1)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, self.offset

    def get_seq_length(self) -> Any:
        return self.cumulative_length + self.offset


class CapturedStretch(Stretch):
    def __init__(self, model: Any, call: Call, device: torch.device) -> None:
        self.model, self.call, self.device = model, call, device
        self.whole = call.inputs[str(call.cache_name)]
        cache = self.whole.self_attention_cache if isinstance(self.whole, EncoderDecoderCache) else self.whole
        layers = attention_layers(cache)
        # Recurrent layers change their state in place, and cannot take a step back.
        self.recurrent = [layer for layer in cache.layers if layer not in layers]
        if not all(layer.is_compileable for layer in self.recurrent):
            raise Unsupported("its cache has layers that cannot be captured")
        self.length = length = int(layers[0].get_seq_length())
        config = model.config.get_text_config(decoder=True)
        limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", 0)
        # A step that is started early must not run past a table of positions.
        self.steps = steps_that_fit(layers, min(call.remaining, limit - length) if limit > length else call.remaining)
        self.runs_ahead = not self.recurrent
        self.rooms = [Room.make(layer, length, self.steps) for layer in layers]
        self.index = torch.zeros((), dtype=torch.int64, device=device)
        self.held = torch.tensor([room.held for room in self.rooms], device=device)
        self.used, self.tokens = self.held.clone(), call.input_ids[:, -1:].to(device, copy=True)
        fixed = {id(room.layer): _FixedLayer(room, used) for room, used in zip(self.rooms, self.used, strict=True)}
        static = StaticCache.__new__(StaticCache)
        Cache.__init__(static, layers=[fixed.get(id(layer), layer) for layer in cache.layers])
        self.state = {
            name: value.to(device) if isinstance(value, Tensor) else value for name, value in call.state.items()
        }
        self.state[str(call.cache_name)] = self._around(static)
        self.graph: Graph | None = None

    def _around(self, cache: Cache) -> Cache:
        if not isinstance(self.whole, EncoderDecoderCache):
            return cache
        whole = copy.copy(self.whole)
        whole.self_attention_cache = cache
        return whole

    def _forward(self) -> Tensor:
        """The step with the number in `index`. Everything that depends on that is computed on the device."""
        state, prefix = dict(self.state), "decoder_" if self.model.config.is_encoder_decoder else ""
        torch.add(self.held, self.index, out=self.used)
        if (positions := state.get(f"{prefix}position_ids")) is not None:
            state[f"{prefix}position_ids"] = positions[..., -1:] + self.index
        mask = state.get(f"{prefix}attention_mask")
        size = max(room.keys.shape[2] + room.length - room.held for room in self.rooms)
        seen = (torch.arange(size, device=self.device) <= self.index + self.length).long().expand(len(self.tokens), -1)
        if mask is not None:
            state[f"{prefix}attention_mask"] = seen * nn.functional.pad(mask, (0, size - mask.shape[1]), value=1)
        inputs = self.model.prepare_inputs_for_generation(self.tokens, **state)
        return self.model(**inputs, return_dict=True).logits

    def capture(self) -> None:
        stream, self.constants = capture_stream(self.device), HeldConstants(torch.cuda.current_stream(self.device))

        def queue() -> None:
            with self.constants:
                self.out = self._forward()

        with CAPTURING, torch.cuda.stream(stream):
            # cuBLAS takes a lasting workspace for each thread and stream, which must not come from the graph's memory.
            square = torch.zeros(16, 16, dtype=self.model.dtype, device=self.device)
            nn.functional.linear(square @ square, square, square[0])
            self.pool = torch.cuda.MemPool()
            with torch.cuda.use_mem_pool(self.pool, self.device):
                self.graph = Graph(stream, queue)

    def compare(self) -> str:
        """Captures, and says how a replay differs from the model's own steps; "" if it agrees."""
        states = [(tensor, tensor.clone()) for tensor in self._states()]

        def two_steps(step: Any) -> list[Tensor]:
            for tensor, before in states:
                tensor.copy_(before)
            return [step(index).clone() for index in range(2)]

        def eager(index: int) -> Tensor:
            self.index.fill_(index)
            return self._forward()

        def replayed(index: int) -> Tensor:
            self.started = index
            self.start(self.tokens)
            self.join()
            return self.out

        try:
            cache = copy.copy(getattr(self.whole, "self_attention_cache", self.whole))
            cache.layers = [copy.copy(layer) for layer in cache.layers]
            plain = self.model(
                **self.call.inputs | {str(self.call.cache_name): self._around(cache)}, return_dict=True
            ).logits
            del cache
            wanted = two_steps(eager)
            self.capture()
            found = two_steps(replayed)
        finally:
            self.started = 0
            for tensor, before in states:
                tensor.copy_(before)
            self.commit()
        centred = [each.float() - each.float().mean(-1, keepdim=True) for each in (wanted[0], plain)]
        if (error := float(relative_errors(*centred).min())) > _CACHE_TOLERANCE:
            return f"its logits differ by {error:.0%} on a static cache"
        if (error := float(relative_errors(found[1], wanted[1]).max())) > _REPLAY_TOLERANCE:
            return f"a replay of its forward pass differs by {error:.1%}"
        return ""

    def _states(self) -> Iterator[Tensor]:
        return (each for each in tree_leaves([vars(layer) for layer in self.recurrent]) if isinstance(each, Tensor))

    def start(self, tokens: Tensor) -> None:
        self.tokens.copy_(tokens)
        self.index.fill_(self.started)
        if self.graph:
            self.graph.start()

    def join(self) -> None:
        if self.graph:
            self.graph.join()

    def logits(self) -> Tensor:
        return self.out

    def release(self) -> None:
        """torch must not free a pool while another is being filled."""
        with CAPTURING:
            self.graph = None
            for name in ("out", "constants", "pool"):
                vars(self).pop(name, None)
