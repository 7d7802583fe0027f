"""Ctrl-C at a chosen moment."""

import sys


def calls_made(work, stop_at=None, counted=lambda frame: True):
    """Runs `work`, and counts its `counted` calls. Interrupts call `stop_at`, and then returns None.

    Python drops an interrupt that falls in a finaliser or in a callback of the collector. Like a user, this then
    interrupts again. One that the work itself swallows is not repeated.
    """
    count, previous, report = 0, sys.gettrace(), sys.unraisablehook

    def on_call(frame, event, argument):
        nonlocal count
        if counted(frame):
            count += 1
            if stop_at is not None and count >= stop_at:
                raise KeyboardInterrupt  # which also ends the tracing

    def on_dropped(dropped):
        if dropped.exc_type is KeyboardInterrupt:
            sys.settrace(on_call)
        else:
            report(dropped)

    sys.unraisablehook = on_dropped
    sys.settrace(on_call)
    try:
        work()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(previous)
        sys.unraisablehook = report
    return count
