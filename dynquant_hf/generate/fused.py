"""The fused step: a recognised decoder, run by our own kernels with no Python between them."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from dynquant_hf.blocks.structure import Decoder
from dynquant_hf.generate.cache import Room, attention_layers, steps_that_fit
from dynquant_hf.generate.program import Program
from dynquant_hf.generate.stretch import CACHE_NAMES, Call, Stretch, relative_errors
from dynquant_hf.kernels.cpu.step import CpuStep
from dynquant_hf.kernels.cuda.step import CudaStep
from dynquant_hf.kernels.step import Operation, Unsupported

# Arguments of a forward pass that the step honours, or that only matter for the prompt.
_ARGUMENTS = {
    *CACHE_NAMES,
    *("input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "token_type_ids"),
    *("mm_token_type_ids", "image_hidden_states", "pixel_attention_mask", "image_sizes", "mm_encoder_outputs"),
    *("image_grid_thw", "video_grid_thw", "second_per_grid_ts"),
    "tokenizer",  # is given for `stop_strings`, and transformers hands it on to the forward pass
}
# A GPU's float kernel reads the head again for each sequence, so larger batches use torch's product.
_FLOAT_HEAD_ROWS = 2
# How far the first block's keys and values, the second's, and anything later may be from the model's own.
# Rounding in bfloat16 or to bytes adds up with depth, whereas another structure shows at once.
_TOLERANCES = (0.04, 0.1, 0.3)


class FusedStretch(Stretch):
    def __init__(self, decoder: Decoder, cache: Any, positions: Tensor, mask: Tensor | None, steps: int) -> None:
        """`positions [..., rows, 1]` are those of the first step, and `mask` covers the tokens before it."""
        layers = attention_layers(cache)
        if not len(layers) == len(cache.layers) == len(decoder.blocks):
            raise Unsupported("its cache does not have one layer of keys and values for each block")
        like, length = layers[0].keys, int(cache.get_seq_length())
        if mask is not None and mask.shape != (len(like), length):
            raise Unsupported("its attention mask does not match its cache")
        self.decoder, self.dtype = decoder, decoder.norm.weight.dtype
        self.steps = steps = _within_one_table(decoder, positions, length, steps_that_fit(layers, steps))
        self.hidden = like.new_empty(len(like), len(decoder.norm.weight), dtype=torch.float32)
        program = Program(self.hidden, self._tables(positions), None if mask is None else mask.to(like.device) != 0)
        self.rooms = [Room.make(layer, length, steps) for layer in layers]
        operations: list[Operation] = list(program.blocks(decoder, self.rooms))
        head, self.out = decoder.head_matrix, None
        if head and not (like.is_cuda and isinstance(head.weight, Tensor) and len(like) > _FLOAT_HEAD_ROWS):
            operations.append(last := program.head(decoder.norm, head))
            self.out = last.out
        self.step = (CudaStep if like.is_cuda else CpuStep)(operations, like.device, steps)
        self.runs_ahead = self.step.overlaps

    @classmethod
    def open(cls, decoder: Decoder, call: Call) -> "FusedStretch":
        given = {name: value for name, value in call.inputs.items() if value is not None and value is not False}
        if unknown := given.keys() - _ARGUMENTS:
            raise Unsupported(f"the fused step does not take the argument {min(unknown)}")
        cache, mask = given[str(call.cache_name)], given.get("attention_mask")
        if getattr(mask, "ndim", None) != 2:  # it was expanded for a static cache
            mask = call.state.get("attention_mask")
        positions = given.get("position_ids")
        if positions is None:
            positions = torch.full((1, 1), int(cache.get_seq_length()))
        return cls(decoder, cache, positions, None if mask is None else mask[:, :-1], call.remaining)

    def _tables(self, positions: Tensor) -> dict[tuple[str, ...], Tensor]:
        """The model's own rotary module makes them, so every kind of scaling is the model's."""
        rotary, hidden = self.decoder.rotary, self.hidden
        positions = positions.to(hidden.device) + torch.arange(self.steps, device=hidden.device)
        if hasattr(rotary, "mrope_section"):  # time, height and width, after the position in the text if that is given
            positions = positions[-3:].expand(3, -1, -1) if positions.dim() == 3 else positions.expand(3, -1, -1)
        tables = {}
        for kind in {block.attention.rotary for block in self.decoder.blocks if block.attention.rotary is not None}:
            pair = rotary(hidden, positions, *kind)
            if not isinstance(pair, tuple) or pair[0].dim() != 3:
                raise Unsupported(f"its {type(rotary).__name__} does not give cosines and sines for each token")
            tables[kind] = torch.stack(pair, dim=2).float().expand(len(hidden), -1, -1, -1).transpose(0, 1).contiguous()
        return tables

    def start(self, tokens: Tensor) -> None:
        self.hidden.copy_(self.decoder.embedding(tokens.to(self.hidden.device))[:, 0])
        if self.decoder.embedding_factor != 1:
            self.hidden.mul_(self.decoder.embedding_factor)
        self.step.start(self.started)

    def join(self) -> None:
        self.step.join()

    def logits(self) -> Tensor:
        decoder = self.decoder
        logits = decoder.head(decoder.norm(self.hidden).to(self.dtype)) if self.out is None else self.out
        if decoder.logit_divisor != 1:
            logits = logits / decoder.logit_divisor
        if decoder.logit_cap:
            logits = decoder.logit_cap * (logits / decoder.logit_cap).tanh()
        return logits[:, None]


def _within_one_table(decoder: Decoder, positions: Tensor, length: int, steps: int) -> int:
    """Some rotary modules change their frequencies once the text is long. A stretch ends there."""
    config: Any = decoder.rotary.config
    settings = config.rope_parameters
    for each in [settings] if "rope_type" in settings else filter(None, settings.values()):
        if "dynamic" in each["rope_type"]:
            if (left := config.max_position_embeddings - 1 - int(positions.max())) <= 0:
                raise Unsupported("its dynamic rotary embedding changes with every token at this length")
            steps = min(steps, left)
        elif each["rope_type"] == "longrope":  # Phi-3 also recomputes its cache, which goes by the padded length
            ends = [each["original_max_position_embeddings"] - used for used in (length, int(positions.max()))]
            steps = min([steps, *(end for end in ends if end > 0)])
    return steps


def compare(model: Any, decoder: Decoder, cache_name: str, device: torch.device) -> str:
    """How a fused step differs from the model's own forward pass on a few random tokens; "" if it agrees."""
    config = model.config.get_text_config(decoder=True)
    ids = torch.randint(min(config.vocab_size, 1000), (3, 4), generator=torch.Generator().manual_seed(0), device="cpu")
    # The last position is far from the others, so that the rotation shows.
    ids, positions = ids.to(device), torch.tensor([[0, 1, 2, 13]] * 3, device=device)
    own = DynamicCache(config=model.config)
    model(input_ids=ids[:, :3], position_ids=positions[:, :3], use_cache=True, **{cache_name: own})
    stretch = FusedStretch(decoder, copy.deepcopy(own), positions[:, 3:], None, 1)
    stretch.start(ids[:, 3:])
    stretch.join()
    found = stretch.logits()
    wanted = model(input_ids=ids[:, 3:], position_ids=positions[:, 3:], use_cache=True, **{cache_name: own}).logits
    if found.shape != wanted.shape:
        return f"its own forward pass gives {wanted.shape[-1]} logits, and its head {found.shape[-1]}"
    pairs = {
        f"the {name} of block {index}": (getattr(room, name)[:, :, room.held], getattr(layer, name)[:, :, -1])
        for index, (room, layer) in enumerate(zip(stretch.rooms, own.layers, strict=True))
        for name in ("keys", "values")
    } | {"the logits": (found - found.mean(-1, keepdim=True), wanted.float() - wanted.float().mean(-1, keepdim=True))}
    # The best of the sequences counts, since rounding may send a token to another expert.
    errors = torch.stack([relative_errors(*pair).min() for pair in pairs.values()]).tolist()
    for place, (what, error) in enumerate(zip(pairs, errors, strict=True)):
        if error > _TOLERANCES[min(place // 2, 2)]:
            return f"a fused step differs from its own forward pass by {error:.0%} in {what}"
    return ""
