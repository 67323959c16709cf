"""This process's counters and timers."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torch_gcd import _native

_COUNTS = (
    "direct",
    "via_aot",
    "fallbacks",
    "early_calls",
    "opaque_steps",
    "misses",
    "hits",
    "joined",
    "frames_restored",
    "frames_traced",
)
_PHASES = ("passes", "connect", "record", "aot", "request", "load", "restore")

_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_values: dict[str, float] = dict.fromkeys(_COUNTS, 0) | {f"{p}_seconds": 0.0 for p in _PHASES}


def stats() -> dict[str, float]:
    """Counts of graphs by the way they took, and seconds by phase. docs/pytorch.md lists them."""
    with _lock:
        return _values | _native.replay_counts()


def add(name: str, amount: float = 1) -> None:
    with _lock:
        _values[name] += amount


def _total_seconds() -> float:
    return sum(_values[f"{phase}_seconds"] for phase in _PHASES)


@contextmanager
def timed(phase: str) -> Iterator[None]:
    """Charges a phase with the time that no phase inside it is charged with."""
    started = time.perf_counter() - _total_seconds()
    try:
        yield
    finally:
        add(f"{phase}_seconds", max(time.perf_counter() - _total_seconds() - started, 0))
