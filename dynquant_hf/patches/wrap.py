"""The one way in which another library's function is replaced."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make a function, method, class or static method, or read-only property call `around(original, ...)`."""
    found = inspect.getattr_static(owner, name)
    current: Any = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
    # A second import replaces the wrapper of the first, unless another library has wrapped that meanwhile.
    is_ours = getattr(current, "dynquant_wrapper", None) is current
    original = current.__wrapped__ if is_ours else current

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper.dynquant_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(owner, name, type(found)(wrapper) if isinstance(found, classmethod | staticmethod | property) else wrapper)
