"""Writing a file or a folder so that it appears whole or not at all."""

import errno
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from safetensors import SafetensorError

_PARTIAL = ".dynquant-partial-"
_CONFIGS = ("config.json", "adapter_config.json")
# A weight file, shard or index of transformers or PEFT. Versions differ in where they put the variant.
_WEIGHTS = re.compile(
    r"(?:pytorch_)?(?P<kind>(?:adapter_)?model)(?:-\d{5}-of-\d{5})?(?P<variant>\..+?)??(?:-\d{5}-of-\d{5})?"
    r"\.(?:safetensors|bin)(?:\.index(?P<late_variant>\..+)?\.json)?"
)


def uninterrupted(step: Callable[[], None]) -> None:
    """Start `step` again until no Ctrl-C stops it. It is for undoing work while an exception is on its way up."""
    while True:
        try:
            return step()
        except (KeyboardInterrupt, SystemExit):
            continue


@contextmanager
def _naming_output(output: Path) -> Iterator[None]:
    """A full disk is reported without a file's name."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"Writing {output} failed, and it was left as it was: {error}") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            error.filename = str(output)
        raise


@contextmanager
def staged(output: Path, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """A free path that replaces `output` if the block ends well. `check` raises if `output` must not be replaced."""
    check()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.partial-", dir=output.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")  # with ordinary permissions, which `scratch` lacks
        with _naming_output(output):
            yield new
        check()  # hours may have passed
        if new.is_dir() and output.exists():  # only a file is replaced in one step
            _move([(output, old), (new, output)])
        else:
            new.replace(output)


@contextmanager
def updating(folder: Path) -> Iterator[Path]:
    """An empty folder of the same name. If the block ends well, its files move into `folder`, among the others there.

    They also replace the weights that were saved there under other names, such as in other shards.
    """
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the folder, because that may be a mount point, or the only place that can be written.
    with tempfile.TemporaryDirectory(
        prefix=f"{_PARTIAL}{os.getpid()}-", dir=folder, ignore_cleanup_errors=True
    ) as scratch:
        new, old = Path(scratch, "new", folder.resolve().name), Path(scratch, "old")
        new.mkdir(parents=True)
        with _naming_output(folder):
            yield new
        _move(_moves(new, folder, old))
    for other in folder.iterdir():
        if (found := re.match(rf"{re.escape(_PARTIAL)}(\d+)-", other.name)) and not psutil.pid_exists(int(found[1])):
            shutil.rmtree(other, ignore_errors=True)  # its process was killed


def _moves(new: Path, folder: Path, old: Path) -> list[tuple[Path, Path]]:
    """The config leaves first and arrives last, so that a process killed in between leaves no mixture that loads."""
    old.mkdir()
    inner = [path.name for path in new.iterdir() if path.is_dir() and (folder / path.name).is_dir()]
    arriving = {path.name for path in new.iterdir()}.difference(inner)
    present = {path.name for path in folder.iterdir() if not path.is_dir()}
    saved = set(filter(None, map(_weights_of, arriving)))
    leaving = {name for name in present if name in arriving or _weights_of(name) in saved}
    others = sorted(name for name in present - leaving if (found := _weights_of(name)) and found[0] == "model")
    config = _CONFIGS[0]
    if others and config in arriving & present and (new / config).read_bytes() != (folder / config).read_bytes():
        warnings.warn(
            f"{folder} keeps the weights of another variant, such as {others[0]}, but the {config} that they were "
            "saved with is replaced, so they may no longer load. Give each quantized model a folder of its own.",
            stacklevel=1,
        )
    return [
        *(move for name in inner for move in _moves(new / name, folder / name, old / name)),
        *((folder / name, old / name) for name in sorted(leaving, key=lambda name: name not in _CONFIGS)),
        *((new / name, folder / name) for name in sorted(arriving, key=lambda name: name in _CONFIGS)),
    ]


def _weights_of(file: str) -> tuple[str, str | None] | None:
    """Whether the file holds a model's weights or an adapter's, and of which variant. None for any other file."""
    found = _WEIGHTS.fullmatch(file)
    return (found["kind"], found["variant"] or found["late_variant"]) if found else None


def _move(moves: list[tuple[Path, Path]]) -> None:
    """Make all of the renames or none."""
    begun: list[tuple[Path, Path]] = []

    def undo() -> None:
        while begun:
            source, target = begun[-1]
            if not os.path.lexists(source) and os.path.lexists(target):
                target.replace(source)
            begun.pop()

    try:
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        uninterrupted(undo)
        raise
