"""Keeps `Trainer` from `nn.DataParallel`, which it uses when several GPUs are visible and there is no launcher.

Replicas would lack the packed tensors and share each layer's bound kernel. Importing `Trainer` is slow, so this patch
is installed only once it may be needed.
"""

import warnings
from collections.abc import Callable
from typing import Any

import transformers

from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    wrap(transformers.Trainer, "__init__", _on_one_gpu)


def _on_one_gpu(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    """`Trainer` does the same for a model that is split over several devices."""
    original(trainer, *args, **kwargs)
    if trainer.args.n_gpu > 1 and packed_modules(trainer.model):
        warnings.warn(
            f"{trainer.args.n_gpu} GPUs are visible, but a packed model cannot use nn.DataParallel, so it trains on "
            "one. To use all of them, start the program with torchrun or accelerate launch.",
            stacklevel=1,
        )
        trainer.args._n_gpu = 1
        trainer._train_batch_size = trainer.args.train_batch_size
