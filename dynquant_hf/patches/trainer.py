"""The patches of `Trainer`. Importing it is slow, so they are installed only once they may be needed."""

import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from dynquant_hf.generate.loop import is_packed
from dynquant_hf.lora.record import FILES
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.patches import trl
from dynquant_hf.patches.accelerate import only_loss_is_read
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    wrap(transformers.Trainer, "__init__", _init)
    wrap(transformers.Trainer, "_push_from_checkpoint", _push_with_record)
    wrap(transformers.Trainer, "compute_loss", _compute_loss)


def _compute_loss(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    returns_outputs = args[2] if len(args) > 2 else kwargs.get("return_outputs")
    reads_outputs = returns_outputs or trainer.label_smoother or trainer.compute_loss_func
    token = only_loss_is_read.set(not reads_outputs and is_packed(trainer.model))
    try:
        return original(trainer, *args, **kwargs)
    finally:
        only_loss_is_read.reset(token)


def _push_with_record(original: Callable[..., None], trainer: Any, checkpoint_folder: str) -> None:
    """It copies a fixed list of a checkpoint's files into the output folder, and uploads that unless it is busy."""
    is_busy = trainer.push_in_progress is not None and not trainer.push_in_progress.is_done()
    will_push = trainer.args.hub_strategy != "end" and (trainer.args.hub_always_push or not is_busy)
    for name in FILES if will_push and trainer.is_world_process_zero() else ():
        if (file := Path(checkpoint_folder, name)).is_file():
            shutil.copy(file, trainer.args.output_dir)
    original(trainer, checkpoint_folder)


def _init(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    given = dict(zip(("model", "args"), args, strict=False)) | kwargs
    trl.check_trainer(type(trainer), given.get("model"), given.get("args"))
    original(trainer, *args, **kwargs)
    _keep_to_one_gpu(trainer)


def _keep_to_one_gpu(trainer: Any) -> None:
    """With several GPUs and no launcher it would use `nn.DataParallel`, whose replicas lack the packed tensors.

    `Trainer` keeps to one process in the same way for a model that is split over several devices.
    """
    if trainer.args.n_gpu > 1 and packed_modules(trainer.model):
        warnings.warn(
            f"{trainer.args.n_gpu} GPUs are visible, but a packed model cannot use nn.DataParallel, so it trains on "
            "one. To use all of them, start the program with torchrun or accelerate launch.",
            stacklevel=1,
        )
        trainer.args._n_gpu = 1
        trainer._train_batch_size = trainer.args.train_batch_size
