"""Errors that say which layer they are about."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts the layer's name on an error about its tensors."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
