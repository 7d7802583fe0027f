"""Attributes that hold for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(owner: object, **values: Any) -> Iterator[None]:
    """Sets instance attributes past any `__setattr__`, and afterwards restores or removes them."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
