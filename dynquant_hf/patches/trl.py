"""Refuses the trainers of TRL that would copy a packed model's parameters to vLLM. It never imports TRL.

They look for the weight that an adapter belongs to among the parameters. A packed layer has none there, so vLLM would
get its codes, under names that it does not know, and never the adapter.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.patches.wrap import wrap

_CAUSE = "TRL would send vLLM the packed model's integer tensors, which it cannot read, and leave out the adapter"


def check_trainer(kind: type, model: Any, arguments: Any) -> None:
    """Call this as a trainer of that `kind` is made, before it reaches vLLM."""
    if not isinstance(model, nn.Module) or not packed_modules(model):
        return
    classes = [each for each in kind.__mro__ if each.__module__.startswith("trl.")]
    if classes and getattr(arguments, "use_vllm", False):
        message = (
            f"use_vllm=True does not work with a packed model: {_CAUSE}. Set use_vllm=False, so that the packed model "
            "generates the completions itself."
        )
        if "ref" in getattr(model, "peft_config", ()):  # TRL may add it before this check can run
            message += " If TRL added the adapter 'ref', and you did not, call model.delete_adapter('ref') first."
        raise ValueError(message)
    for each in classes:
        if "_init_lora_sync" in vars(each):
            wrap(each, "_init_lora_sync", _syncing_only_adapters)


def _syncing_only_adapters(original: Callable[..., bool], trainer: Any, model: nn.Module) -> bool:
    """An asynchronous trainer asks here whether the server takes the adapter alone. It raises on every rank."""
    takes_adapter = original(trainer, model)
    if not takes_adapter and packed_modules(model):
        raise ValueError(
            f"{type(trainer).__name__} cannot sync this adapter by itself, and merged weights do not work with a "
            f"packed model: {_CAUSE}. Train a plain LoRA adapter and start the server with --enable-lora, or use a "
            "synchronous trainer with use_vllm=False."
        )
    return takes_adapter
