"""Trains a factor for each row and each column of packed layers, so that the model predicts as its original does."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.probe import recomputing
from dynquant_hf.calibrate.progress import track
from dynquant_hf.calibrate.running import predict, running_foreign_code
from dynquant_hf.format import PackedWeight, grid
from dynquant_hf.refine.stack import Batch

#: The text is cut into about this many batches, and read once.
BATCHES = 48
# Adam's highest rate, over the model's typical relative error, with a token or more for each factor. With fewer the
# gradients are mostly noise, and the rate falls with the square root.
_RATE = 0.015
_WARM_UP = 0.1


class _Factors:
    """The logarithms of one layer's factors, and the hooks that apply them."""

    def __init__(self, weight: PackedWeight) -> None:
        layout, self.weight = weight.layout, weight
        self.rows, self.columns = (
            torch.zeros(layout.experts, size, dtype=torch.float32, device=weight.device, requires_grad=True)
            for size in (layout.out_features, layout.in_features)
        )
        self.columns.requires_grad_(layout.has_col_scale)
        self._slots = 1

    def before(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(args) == 1:
            return ((args[0] * self.columns[0].exp()).to(args[0].dtype),)
        (x, experts), self._slots = args, args[1].shape[1]  # each expert scales a token in its own way
        return (x[:, None] * _of(experts, self.columns)).to(x.dtype).flatten(0, 1), experts.reshape(-1, 1)

    def after(self, layer: Any, args: tuple[Any, ...], out: Tensor) -> Tensor:
        if len(args) == 2:
            return (out * _of(args[1], self.rows)).to(out.dtype).view(-1, self._slots, out.shape[2])
        product = out if layer.bias is None else out - layer.bias
        return torch.addcmul(out, product, self.rows[0].expm1()).to(out.dtype)

    def applied(self) -> PackedWeight:
        weight, scales = self.weight, {}
        rows = grid.decode_bfloat16(weight.row_scale).view_as(self.rows) * self.rows.exp()
        if weight.col_scale is not None:
            columns = grid.decode_bfloat16(weight.col_scale).view_as(self.columns) * self.columns.exp()
            excess = columns.abs().amax(1, keepdim=True).clamp(min=1)
            rows, columns = rows * excess, (columns.abs() / excess).clamp(*grid.COL_SCALE_RANGE).copysign(columns)
            scales["col_scale"] = grid.encode_bfloat16(columns.flatten())
        return replace(weight, held=weight.held | scales | {"row_scale": grid.encode_bfloat16(rows.flatten())})


def _of(experts: Tensor, logarithms: Tensor) -> Tensor:
    return nn.functional.embedding(experts, logarithms).exp()


def distil(
    model: PreTrainedModel,
    errors: dict[str, float],
    batches: Sequence[Batch],
    teach: Callable[[Tensor, Tensor], Tensor],
) -> dict[str, PackedWeight]:
    """New weights for the linear layers and banks whose relative `errors` are given. `model` is left as it was.

    `teach` gives the original's logits for a batch's token ids and hidden states.
    """
    layers: dict[str, Any] = {name: model.get_submodule(name) for name in errors}
    factors = {name: _Factors(layer.packed) for name, layer in layers.items()}
    trained = [each for own in factors.values() for each in (own.rows, own.columns) if each.requires_grad]
    evidence = sum(batch.ids.numel() for batch in batches) / sum(each.numel() for each in trained)
    highest = _RATE * min(1, evidence) ** 0.5 * sorted(errors.values())[len(errors) // 2]
    optimizer = torch.optim.Adam(trained, foreach=True)
    with ExitStack() as hooks, recomputing(model):
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(factors[name].before))
            hooks.enter_context(layer.register_forward_hook(factors[name].after))
        for step, batch in enumerate(track(batches, "tuning the scales")):
            done = (step + 0.5) / len(batches)
            wanted = teach(batch.ids, batch.hidden).float().softmax(-1)
            with torch.enable_grad(), running_foreign_code():
                logits = predict(model, batch.ids)
                # The gradient of the KL divergence, summed over tokens so that float16 does not lose it.
                logits.backward(logits.detach().float().softmax(-1).sub_(wanted).to(logits.dtype))
            del logits, wanted
            if nn.utils.clip_grad_norm_(trained, 1.0).isfinite():
                optimizer.param_groups[0]["lr"] = highest * min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)
                optimizer.step()
            optimizer.zero_grad()
    return {name: own.applied() for name, own in factors.items()}
