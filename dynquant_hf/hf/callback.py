"""The Trainer callback."""

import os
from typing import Any

from transformers.trainer_callback import TrainerCallback

from dynquant_hf.calibrate.tracking import Tracker


class DynQuantCallback(TrainerCallback):
    """Records which weights matter during a fine-tune with `Trainer`, so that quantizing afterwards protects them.

    The statistics are written to `output_dir` with every checkpoint and at the end. A resumed run adds to them.

    Example:
        Trainer(model, args, train_dataset=data, callbacks=[DynQuantCallback("statistics")]).train()
        config = DynQuantConfig(calibration="statistics")
    """

    def __init__(self, output_dir: str | os.PathLike[str]) -> None:
        self.output_dir = output_dir
        self._tracker: Tracker | None = None

    def on_train_begin(self, args: Any, state: Any, *rest: Any, **kwargs: Any) -> None:
        if self._tracker:  # an earlier run was interrupted
            self._tracker.close()
        self._tracker = Tracker(kwargs["model"], self.output_dir, state.global_step)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._tracker:
            self._tracker.step()

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        if self._tracker:
            self._tracker.save()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            tracker.finish()
