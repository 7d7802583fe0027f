"""Layers' names: patterns over them, and errors that give them."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts the layer's name on an error about its tensors."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern`, which may use `*`, covers whole dot-separated parts of `name`."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.').removesuffix('.weight')}.*")


def is_repeated(name: str) -> bool:
    """Whether `name` lies in a numbered block."""
    return any(part.isdigit() for part in name.split("."))
