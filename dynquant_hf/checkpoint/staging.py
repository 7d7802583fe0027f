"""Writing a file or a folder so that it appears whole or not at all."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(output: Path, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """A free path that replaces `output` if the block ends well. `check` raises if `output` must not be replaced."""
    check()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.partial-", dir=output.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")  # with ordinary permissions, which `scratch` lacks
        yield new
        check()  # hours may have passed
        try:
            if new.is_dir() and output.exists():  # only a file is replaced in one step
                output.rename(old)
            new.replace(output)
        finally:
            if old.exists() and not output.exists():
                old.rename(output)
