"""Ctrl-C at a chosen moment."""

import sys


def calls_made(work, stop_at=None, counted=lambda frame: True):
    """Runs `work`, and counts its `counted` calls. Interrupts call `stop_at`, and then returns None."""
    count, previous = 0, sys.gettrace()

    def on_call(frame, event, argument):
        nonlocal count
        if counted(frame):
            count += 1
            if count == stop_at:
                raise KeyboardInterrupt

    sys.settrace(on_call)
    try:
        work()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(previous)
    return count
