"""Tells the user how far a job has come, and its result. transformers' switch for progress bars hides the first."""

import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from transformers.utils.logging import is_progress_bar_enabled, tqdm

DRAFT = "making a rough copy of the model"
MEASURE = "measuring which weights matter"
CHOOSE = "choosing the bits of each layer"
QUANTIZE = "quantizing the weights"
REDRAFT = "making a rough copy of the model, to follow the plan of an earlier load"
REPEAT = "quantizing the weights with the plan of an earlier load"

# In a log file, work that takes long gives a sign of life after this many seconds.
_QUIET_SECONDS = 30
_LOGGER = logging.getLogger("dynquant_hf")
_Item = TypeVar("_Item")
# One clock serves all bars, or a run of short ones would never be heard of.
_last_heard = time.monotonic()


def restart_clock() -> None:
    """For each line, and at the start of a job that opens with none."""
    global _last_heard
    _last_heard = time.monotonic()


class Steps:
    """Those that one load takes, in their order."""

    def __init__(self, *titles: str) -> None:
        self.titles, self.done = titles, 0

    def begin(self, title: str) -> None:
        """Work that has no step of its own in this load, or that is done again, belongs to the step in progress."""
        if title in self.titles[self.done :]:
            self.done = self.titles.index(title) + 1
            say(f"step {self.done} of {len(self.titles)}: {title}")


def track(items: Collection[_Item], doing: str) -> Iterator[_Item]:
    with counting(len(items), doing) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def counting(total: int, doing: str) -> Iterator[Callable[[], None]]:
    """A bar that vanishes where someone is watching, and plain lines elsewhere: a bar would garble a log file."""
    is_watched = _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
    bar = tqdm(total=total, desc=doing.capitalize(), leave=False, disable=not is_watched)
    done = 0

    def advance() -> None:
        nonlocal done
        done += 1
        bar.update(1)
        if time.monotonic() - _last_heard >= _QUIET_SECONDS:
            say(f"{doing}, {done} of {total} done", shown=not is_watched)

    try:
        yield advance
    finally:
        bar.close()


def _in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def say(text: str, shown: bool = True) -> None:
    restart_clock()
    _LOGGER.info(text)
    stream = sys.stdout if _in_notebook() else sys.stderr  # a notebook paints its stderr red
    if shown and stream is not None and is_progress_bar_enabled():
        record = logging.makeLogRecord({"name": _LOGGER.name, "levelno": logging.INFO, "msg": text})
        _LOGGER.filter(record)  # the command line restates advice in its own options there
        print(f"dynquant-hf: {record.getMessage()}", file=stream, flush=True)


def say_result(result: object) -> None:
    """Good news, which is shown with no logging set up. In a notebook a logged line would be red, like an error."""
    if _in_notebook() and _LOGGER.isEnabledFor(logging.WARNING):
        _LOGGER.info("%s", result)
        print(result, flush=True)
    else:
        _LOGGER.warning("%s", result)
