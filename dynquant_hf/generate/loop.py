"""Runs transformers' own sampling loop with our steps in place of the model's forward pass.

The loop is handed a stand-in for the model. So logits processors, stopping criteria, streamers and outputs are the
stock ones, and the model itself is never changed.
"""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, StoppingCriteriaList

from dynquant_hf.blocks.obstacles import native_device
from dynquant_hf.blocks.paths import PLAIN, record_of
from dynquant_hf.generate.attention import without_cudnn_attention
from dynquant_hf.generate.choice import Choice
from dynquant_hf.generate.stretch import Call, Stretch
from dynquant_hf.kernels.step import Unsupported
from dynquant_hf.nn import PackedModule

# The packages through which a call of `generate` passes on its way here.
_ON_THE_WAY = ("dynquant_hf.", "transformers.", "torch.", "peft.")


def is_packed(model: Any) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def sample(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of `GenerationMixin._sample`, which `generate` calls with all but the tokens by name."""
    if "generation_config" not in kwargs or "stopping_criteria" not in kwargs or not is_packed(model):
        return original(model, *args, **kwargs)
    config, criteria = kwargs["generation_config"], kwargs["stopping_criteria"]
    try:
        _check_call(model, config, kwargs.get("synced_gpus", False))
        device = native_device(model)
    except Unsupported as reason:
        record_of(model).last_call = PLAIN, str(reason)
        return original(model, *args, **kwargs)
    stand_in = _StandIn(model, config, device)
    if device.type == "cuda":
        # As early as can be, but after any criterion that might change the tokens or the model.
        stock = all(type(each) in (EosTokenCriteria, MaxLengthCriteria) for each in criteria)
        kwargs["stopping_criteria"] = criteria = StoppingCriteriaList(criteria)
        criteria.insert(0 if stock else len(criteria), stand_in.start_early)
    try:
        with without_cudnn_attention(device):
            return original(stand_in, *args, **kwargs)
    finally:
        stand_in.close()


def _check_call(model: Any, config: GenerationConfig, synced_gpus: bool) -> None:
    if config.disable_compile and (model.generation_config.disable_compile or not _is_rollout()):
        raise Unsupported("disable_compile was set")
    for name in ("compile_config", "output_attentions", "output_hidden_states"):
        if getattr(config, name):
            raise Unsupported(f"{name} was set")
    if not config.use_cache:
        raise Unsupported("use_cache was off")
    if config.is_assistant or synced_gpus:
        raise Unsupported("it ran in step with other GPUs" if synced_gpus else "it assisted another model")


def _is_rollout() -> bool:
    """TRL's trainers always set `disable_compile`, to keep `torch.compile` away, and offer no way to unset it."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    caller = next((name for name in modules if not name.startswith(_ON_THE_WAY)), "")
    return caller.startswith("trl.") and caller.endswith("_trainer")


def _adapters(layer: Any) -> object:
    return None if layer is None else (tuple(layer.active_adapters), layer.disable_adapters, layer.merged)


class _Output(dict[str, Any]):
    """The loop updates its masks before it reads the logits, and on a GPU that need not wait for the step."""

    def __init__(self, stretch: Stretch) -> None:
        self.stretch = stretch

    @property
    def logits(self) -> Tensor:
        self.stretch.join()
        return self.stretch.logits()


class _StandIn:
    def __init__(self, model: Any, config: GenerationConfig, device: torch.device) -> None:
        self.model, self.call_config, self.choice = model, config, Choice(model, device)
        self.stretch: Stretch | None = None
        self.plain: Callable[..., Any] = model
        self.is_watched = False
        # PEFT switches all layers together, so one tells whether a processor or a criterion has done so.
        self.adapted = next((each for each in model.modules() if "merged_adapters" in vars(each)), None)
        self.adapters = _adapters(self.adapted)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def _valid_auto_compile_criteria(self, *args: Any) -> bool:
        return False

    def prepare_inputs_for_generation(self, input_ids: Tensor, **state: Any) -> dict[str, Any]:
        if (adapters := _adapters(self.adapted)) != self.adapters:
            self.close()
            self.adapters, self.choice = adapters, Choice(self.model, self.choice.device)
        if self.stretch and self.stretch.taken == self.stretch.steps:
            self.close()
        if self.stretch is None:
            inputs, config = self.model.prepare_inputs_for_generation(input_ids, **state), self.call_config
            call = Call(input_ids, state, inputs, max(1, config.max_length - input_ids.shape[1]))
            self.stretch = self.choice.open(call)
            if self.stretch is None:
                compiles = self.choice.paths[0] == PLAIN and self.model._valid_auto_compile_criteria(state, config)
                self.plain = self.model.get_compiled_call(config.compile_config) if compiles else self.model
                return inputs
            # The caller's own cache may be looked at by a processor or a criterion.
            self.is_watched = getattr(inputs[str(call.cache_name)], "_is_user_defined", False)
        return {"input_ids": input_ids}

    def __call__(self, **inputs: Any) -> Any:
        if (stretch := self.stretch) is None:
            return self.plain(**inputs)
        if stretch.started == stretch.taken:
            stretch.start(inputs["input_ids"][:, -1:])
            stretch.started += 1
        stretch.taken += 1
        if self.is_watched:
            stretch.commit()
        return _Output(stretch)

    def start_early(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> bool:
        """A stopping criterion that never stops. The loop next waits for the GPU, which meanwhile has work."""
        if (stretch := self.stretch) and stretch.runs_ahead and stretch.taken == stretch.started < stretch.steps:
            stretch.start(input_ids[:, -1:])
            stretch.started += 1
        return False

    def close(self) -> None:
        stretch, self.stretch = self.stretch, None
        if stretch:
            stretch.join()
            stretch.commit()
            stretch.release()
