"""A part of a model that can be run by itself: its inputs, its outputs, and how far those have moved."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Generator, Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.calibrate.isolation import PrivateRandomness
from dynquant_hf.calibrate.running import LOGITS_AT_ONCE, Batch, as_batch, batches, kl_divergence, running_foreign_code
from dynquant_hf.calibrate.text import draw_tokens, vocabulary_size

# An output with fewer values, such as a single score, may be near zero by chance, so its relative error says little.
_FEW_VALUES = 256
# Tokens in one backward pass of a decoder.
_BATCH_TOKENS = 64


@dataclass
class Outputs:
    """Either the logits `[positions, vocabulary]` of a model that predicts tokens, or all that another returns."""

    tensors: list[Tensor]
    predicts: bool
    #: How many positions each row of logits stands for.
    stride: int = 1

    def sampled_loss(self, generator: Generator) -> Tensor:
        """A loss whose squared gradients are, on average, the curvature of the KL divergence or of the squared error.

        For tokens, labels are drawn from the model's own distribution, which gives the Fisher information. Other
        outputs are projected on Gaussian noise, each relative to its own size.
        """
        if self.predicts:
            labels = draw_tokens(logits := self.tensors[0], generator)
            return nn.functional.cross_entropy(logits.float(), labels, reduction="sum") * self.stride**0.5
        size = max(each.numel() for each in self.tensors) ** 0.5  # keeps gradients within the range of float16
        terms = []
        for values in (each.float().nan_to_num(torch.nan, 0, 0) for each in self.tensors):
            noise = torch.randn(values.shape, generator=generator, dtype=torch.float32, device="cpu")
            floor = 0.5 * (values.numel() ** 0.5 if values.numel() < _FEW_VALUES else 1e-20)
            terms.append((values * noise.to(values.device)).sum() * size / values.detach().norm().clamp(min=floor))
        return torch.stack(terms).sum()

    def on_cpu(self) -> "Outputs":
        return Outputs([each.cpu() for each in self.tensors], self.predicts)


def distance(wanted: list[Outputs], found: list[Outputs]) -> float:
    """The KL divergence in nats between predictions, or else the outputs' relative error."""
    ours, theirs = ([[tensor.flatten() for tensor in each.tensors] for each in outputs] for outputs in (found, wanted))
    if wanted[0].predicts:
        return kl_divergence([each.tensors[0] for each in wanted], [each.tensors[0] for each in found])
    errors = {}
    for index, pair in enumerate(zip(zip(*ours, strict=False), zip(*theirs, strict=False), strict=True)):
        a, b = (torch.cat(each).float().nan_to_num(torch.nan, 0, 0) for each in pair)
        if a.shape == b.shape and not torch.equal(a, b):
            errors[len(b) >= _FEW_VALUES, index] = float(torch.dist(a, b) / b.norm())
    counted = [error for (large, _), error in errors.items() if large] or list(errors.values())
    return (sum(error**2 for error in counted) / max(1, len(counted))) ** 0.5


@dataclass(eq=False)
class Part:
    """The whole model, or one of its towers. Losses of different parts have no common unit."""

    model: PreTrainedModel
    method: str = "forward"
    batches: list[Batch] = field(default_factory=list)
    #: What the result is judged on.
    held_out: list[Batch] = field(default_factory=list)
    #: The targets whose statistics come from this part.
    names: list[str] = field(default_factory=list)
    #: Those in the encoder, if inputs are made up. They are underrated, because a decoder soon ignores nonsense.
    encoder: list[str] = field(default_factory=list)
    #: Whether it is a decoder that reads text, whose measured losses are trusted without a trial.
    writes: bool = False
    made_up: bool = False

    @classmethod
    def reading(cls, model: PreTrainedModel, sequences: list[Tensor]) -> "Part":
        """A decoder with its text."""
        opened = [_opened(model, ids) for ids in sequences]
        return cls(model, batches=[as_batch(ids) for ids in batches(opened, _BATCH_TOKENS)], writes=True)

    @property
    def arguments(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(getattr(self.model, self.method)).parameters

    def placed(self, batch: Batch) -> Batch:
        device, dtype = self.model.device, self.model.dtype
        return {name: each.to(device, dtype if each.is_floating_point() else None) for name, each in batch.items()}

    def run(self, batch: Batch) -> Outputs:
        """Raises a `ProbeError` if the model's own code fails."""
        model, arguments = self.model, self.arguments
        inputs: dict[str, Any] = self.placed(batch) | ({"use_cache": False} if "use_cache" in arguments else {})
        scored, stride = self._scored(inputs)
        if scored is not None and not scored.all() and "logits_to_keep" in arguments:
            inputs["logits_to_keep"] = scored.any(0).nonzero()[:, 0]
            scored = scored[:, inputs["logits_to_keep"]]
        hidden: list[Any] = []
        with ExitStack() as during:
            if model.base_model is not model and not self.writes:  # a task head alone shows too little
                during.enter_context(model.base_model.register_forward_hook(lambda *call: hidden.append(call[2])))
            during.enter_context(PrivateRandomness())
            function: Callable[..., Any] = model if self.method == "forward" else getattr(model, self.method)
            with running_foreign_code():
                output = function(**inputs | ({"return_dict": True} if _takes_any(arguments) else {}))
        if self.method != "forward" and _placeholders(model) and getattr(output, "pooler_output", None) is not None:
            # The decoder reads what the connector returns, which ignores much of what the tower's last layer holds.
            output = {name: each for name, each in output.items() if name != "last_hidden_state"}
        logits = getattr(output, "logits", None)
        if scored is not None and isinstance(logits, Tensor) and logits.dim() == 3:
            if logits.shape[:2] != scored.shape or scored.all():  # such as where the model adds positions of its own
                return Outputs([logits.flatten(0, 1)], True, stride if "logits_to_keep" in inputs else 1)
            return Outputs([logits[scored]], True, stride)
        return Outputs([*_floats(output), *(tensor for each in hidden for tensor in _floats(each)[:1])], False)

    def _scored(self, inputs: Batch) -> tuple[Tensor | None, int]:
        """The positions `[B, T]` whose predictions count, if the model has any, and how many each stands for."""
        config, head = self.model.config, self.model.get_output_embeddings()
        prefix = "decoder_" if config.is_encoder_decoder else ""
        ids = inputs.get(f"{prefix}input_ids")
        if self.method != "forward" or not hasattr(head, "out_features") or ids is None or ids.dim() != 2:
            return None, 1
        scored = inputs.get(f"{prefix}attention_mask", torch.ones_like(ids)) != 0
        for token in () if self.writes else _placeholders(self.model):  # what follows these is not trained
            scored &= ids != token
        stride = -(-int(scored.sum()) // max(64, LOGITS_AT_ONCE // head.out_features)) or 1
        return scored & (scored.flatten().cumsum(0).view_as(scored) % stride == 0), stride


def _placeholders(model: PreTrainedModel) -> list[int]:
    """The tokens in whose place a decoder reads a tower's features."""
    tokens = (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [token for token in tokens if isinstance(token, int)]


def _opened(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """`ids` behind the start token, for a multimodal model, whose prompts always come from a template.

    Without it, a sequence may find no attention sink, and then makes the first blocks seem thirty times as sensitive.
    """
    start = getattr(model.config.get_text_config(), "bos_token_id", None)
    if not _placeholders(model) or not isinstance(start, int) or not 0 <= start < vocabulary_size(model):
        return ids
    return ids if ids[0] == start else torch.cat([ids.new_tensor([start]), ids[:-1]])


def _takes_any(arguments: Mapping[str, inspect.Parameter]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in arguments.values()) or "return_dict" in arguments


def _floats(output: Any) -> list[Tensor]:
    """The float tensors among a model's results, without those of its inner layers."""
    if isinstance(output, Mapping):
        inner = ("hidden_states", "attentions", "loss", "router_logits")
        output = [each for name, each in output.items() if not (name.endswith(inner) or isinstance(each, Mapping))]
    if isinstance(output, list | tuple):
        return [tensor for each in output for tensor in _floats(each)]
    return [output] if isinstance(output, Tensor) and output.is_floating_point() and output.numel() else []
