"""Runs one command, and turns its outcome or its failure into output and an exit code."""

import importlib
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

import typer

from dynquant_hf_cli.wording import for_command

TRACEBACK_VARIABLE = "DYNQUANT_TRACEBACK"


def dispatch(command: str, options: dict[str, Any]) -> None:
    as_json = options.pop("as_json")
    # Unwinding, where the default is to die, lets a command remove what it has half written.
    handlers = {number: signal.getsignal(number) for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")}
    for number, handler in handlers.items():
        if handler == signal.SIG_DFL:  # nohup has chosen otherwise
            signal.signal(number, _terminate)
    try:
        with redirect_stdout(sys.stderr), _reworded(options):  # standard output carries the result alone
            outcome = importlib.import_module(f"dynquant_hf.cli.{command}").run(**options)
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE):
            raise
        typer.echo(f"Error: {for_command(_explain(error), options)}", err=True)
        raise typer.Exit(1) from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    typer.echo(json.dumps(outcome.data, indent=2) if as_json or outcome.text is None else outcome.text)
    if not outcome.ok:
        raise typer.Exit(1)


def _explain(error: Exception) -> str:
    if isinstance(error, ValueError | TypeError | OSError | RuntimeError | ImportError):
        return str(error).strip()
    return f"{type(error).__name__}: {error}\nSet {TRACEBACK_VARIABLE}=1 to see where it came from."


@contextmanager
def _reworded(options: Collection[str]) -> Iterator[None]:
    """Inside, warnings and log lines name the command's options."""

    def format_warning(message: object, *args: Any, **kwargs: Any) -> str:
        return f"Warning: {for_command(str(message), options)}\n"

    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = for_command(record.getMessage(), options), ()
        return True

    logger = logging.getLogger("dynquant_hf")
    formatter, warnings.formatwarning = warnings.formatwarning, format_warning
    logger.addFilter(reword)
    try:
        yield
    finally:
        logger.removeFilter(reword)
        warnings.formatwarning = formatter


def _terminate(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)
