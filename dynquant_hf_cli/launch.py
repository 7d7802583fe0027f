"""`dynquant run`. The command replaces this process, so signals, streams and the exit code are its own."""

import os
import shlex
import signal
from pathlib import Path
from typing import NoReturn

import typer

# Every Python that starts with this folder on its path runs the sitecustomize.py in it.
_STARTUP = Path(__file__).resolve().with_name("startup")


def launch(command: list[str]) -> NoReturn:
    path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
    for number in signal.Signals:
        if number.name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | {"PYTHONPATH": path})
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        hint = (
            f" For a script, use `dynquant run -- python {shlex.join(command)}`." if command[0].endswith(".py") else ""
        )
        typer.echo(f"Error: {command[0]!r} cannot be run: {cause}.{hint}", err=True)
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None  # as a shell does
