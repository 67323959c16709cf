"""One line on a terminal that says what a slow compile is doing. A log or a pipe gets nothing."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

QUIET_SECONDS = 3.0
_REDRAW_SECONDS = 0.25
_STDERR = 2
_ERASE = "\r\x1b[K"

_local = threading.local()


def _draw(subject: str, activities: list[str], done: threading.Event) -> None:
    started = time.monotonic()
    if done.wait(QUIET_SECONDS):
        return
    with suppress(OSError):  # the terminal may hang up
        while not done.is_set():
            line = f"gcd: {time.monotonic() - started:.0f} s, {activities[-1]} {subject}"
            # A line that wrapped could not be erased.
            width = (os.get_terminal_size(_STDERR).columns or 80) - 1
            os.write(_STDERR, f"{_ERASE}{line[:width]}\r".encode(errors="replace"))
            done.wait(_REDRAW_SECONDS)
        os.write(_STDERR, _ERASE.encode())


def _is_watched() -> bool:
    with suppress(AttributeError, OSError, ValueError):  # sys.stderr may be anything
        is_terminal = sys.stderr.fileno() == _STDERR and os.isatty(_STDERR)
        return is_terminal and os.environ.get("TERM") != "dumb"
    return False


@contextmanager
def showing(activity: str, subject: str = "a graph") -> Iterator[None]:
    """The innermost gives the activity. The outermost gives the subject, and starts the clock."""
    activities = vars(_local).setdefault("activities", [])
    activities.append(activity)
    done, drawer = threading.Event(), None
    try:
        if len(activities) == 1 and _is_watched():
            thread = threading.Thread(target=_draw, args=(subject, activities, done), daemon=True)
            thread.start()
            drawer = thread
        yield
    finally:
        done.set()
        try:
            if drawer:
                drawer.join()
        finally:
            activities.pop()
