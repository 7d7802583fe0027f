"""The patch of transformers' `generate`, which has no hook for a quantizer. Other models pass straight through."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import GenerationMixin

from dynquant_hf.blocks.paths import PLAIN, record_of
from dynquant_hf.generate.loop import is_packed, sample
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    wrap(GenerationMixin, "_sample", sample)
    wrap(GenerationMixin, "_beam_search", partial(_noting, "it used beam search"))
    wrap(GenerationMixin, "_assisted_decoding", partial(_noting, "it used assisted decoding"))


def _noting(reason: str, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """These run as they are. The report says so."""
    try:
        return original(model, *args, **kwargs)
    finally:
        if is_packed(model):
            record_of(model).last_call = PLAIN, reason
