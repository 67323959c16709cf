"""The tools of docs/debugging.md. They follow a compile from outside, as its watcher."""

import os
from contextvars import ContextVar
from typing import Any

from torch_gcd import _watcher
from torch_gcd._debug.trial import Trial
from torch_gcd._settings import is_set

# While it is set, each compile is watched, and its notes join the list.
collected: ContextVar[list[Any] | None] = ContextVar("collected", default=None)


def _is_wanted() -> bool:
    is_asked = os.environ.get("GCD_DUMP") or is_set("GCD_VERIFY") or Trial.of_this_process()
    return bool(is_asked) or collected.get() is not None


def _debugger_of(module: Any) -> _watcher.Watcher | None:
    if not _is_wanted():
        return None
    from torch_gcd._debug.bisector import Bisector
    from torch_gcd._debug.debugger import Debugger

    notes, trial = collected.get(), Trial.of_this_process()
    debugger = Bisector(module, trial) if trial else Debugger(module)
    if notes is not None:
        notes.append(debugger.notes)
    return debugger


_watcher.candidates.append(_debugger_of)
_watcher.interests.append(_is_wanted)
