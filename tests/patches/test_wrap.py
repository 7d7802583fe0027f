"""The wrapper that every patch goes through."""

from functools import wraps
from types import SimpleNamespace

from dynquant_hf.patches.wrap import wrap


def doubled(original, *args):
    return 2 * original(*args)


def test_each_kind_of_member_is_wrapped_once():
    class Owner:
        def method(self):
            return 1

        made = classmethod(method)
        value = property(method)

    for name in ("method", "made", "value") * 2:
        wrap(Owner, name, doubled)
    assert (Owner().method(), Owner.made(), Owner().value) == (2, 2, 2)


def test_another_librarys_wrapper_is_kept():
    module, calls = SimpleNamespace(function=lambda: 1), []
    wrap(module, "function", doubled)
    ours = module.function
    module.function = wraps(ours)(lambda: calls.append("theirs") or ours())
    wrap(module, "function", doubled)
    module.function()
    assert calls == ["theirs"]
