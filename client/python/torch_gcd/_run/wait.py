"""What goes on while the daemon compiles a graph's kernels. Dynamo finishes the frame, and under
options={"wait": False} the graph also runs, uncompiled."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from torch_gcd import _daemon, _native, _stats
from torch_gcd._daemon import Program
from torch_gcd._errors import GcdError, fall_back
from torch_gcd._install import nvrtc_dir
from torch_gcd._private.frames import backend_failure
from torch_gcd._private.modes import is_inside_function
from torch_gcd._progress import showing

_LINKED = ("mutated", "opaque", "outputs")  # what the client has made use of in a plan


class Pending:
    """A program whose plan is known, and whose kernels a thread is waiting for.

    The thread loads nothing: on a GPU that could spoil another's capture, or meet a collective.
    """

    def __init__(self, program: Program, source: str, device: torch.device) -> None:
        self._planned, self._device = program, device
        self._request = source, program.summary["target"], nvrtc_dir()
        self._compiled: Program | None = None
        self._error: _native.Error | None = None
        self._threads: dict[int, threading.Thread] = {}
        self._is_recounted = False

    def start(self) -> threading.Thread | None:
        """Gives the thread, or None once the answer is there. A forked child asks again."""
        if self._compiled or self._error:
            return None
        if not (thread := self._threads.get(os.getpid())):
            thread = threading.Thread(target=self._ask, name="gcd", daemon=True)
            thread.start()
            self._threads[os.getpid()] = thread
        return thread

    def _ask(self) -> None:
        try:
            self._compiled = Program(*_native.compile(None, *self._request))
        except _native.Error as error:
            self._error = error

    def is_ready(self) -> bool:
        thread = self.start()
        return not (thread and thread.is_alive())

    def _recount(self) -> None:
        """The plan counted as a miss. But the compile may have failed, or been another job's."""
        is_miss = self._compiled and self._compiled.summary["outcome"] == "misses"
        if not (is_miss or self._is_recounted):
            self._is_recounted = True
            _stats.add("misses", -1)
            if self._compiled:
                _daemon.count_outcome(self._compiled.summary)

    def load(self) -> None:
        """Waits if need be. Afterwards the program can run."""
        with _stats.timed("request"), showing("compiling"):
            if thread := self.start():
                thread.join()
        self._recount()
        if self._error:
            raise _daemon.translate(self._error)
        assert self._compiled
        planned, compiled = self._planned.summary, self._compiled.summary
        if any(dict(planned)[part] != dict(compiled)[part] for part in _LINKED):
            raise GcdError("the daemon was replaced by one that plans the graph differently")
        with _stats.timed("load"), _daemon.translating_errors():
            device = _daemon.open_device(self._device)
            _native.adopt(self._planned.handle, self._compiled.handle, device)


def _may_be_repeated() -> bool:
    """Whether checkpointing may run this call again, or is doing so. Both runs must save the same
    tensors and draw the same random numbers, which eager and compiled code do not."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return is_inside_function() or ModuleTracker().is_bw
    except RuntimeError:  # such hooks are active
        return True


class Switch:
    """Calls `eager` while any of the programs behind `compiled` is pending, unless it waits."""

    def __init__(
        self,
        eager: Callable[..., Any],
        compiled: Callable[..., Any],
        pending: list[Pending],
    ) -> None:
        self._eager, self._chosen, self._pending = eager, compiled, list(pending)
        self._locks: dict[int, threading.Lock] = {}  # by process: a child may inherit one locked
        self._waits = False

    def wait_at_end_of_trace(self) -> None:
        self._waits = True
        _due.get().append(self)

    def switch_over(self) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            try:
                while self._pending:
                    self._pending[-1].load()
                    self._pending.pop()
            except GcdError as error:
                fall_back(error)
                self._chosen = self._eager
                self._pending.clear()

    def __call__(self, *args: Any) -> Any:
        if self._pending:
            is_due = self._waits or all(part.is_ready() for part in self._pending)
            if not (is_due or _may_be_repeated()):
                _stats.add("early_calls")
                return self._eager(*args)
            self.switch_over()
        return self._chosen(*args)


_due: ContextVar[list[Switch]] = ContextVar("due")


def is_tracing() -> bool:
    return _due.get(None) is not None


def trace_and_wait(trace: Callable[[], Any]) -> Any:
    """Dynamo builds a frame's guards after the backend has returned, which takes about half as
    long as NVRTC does. So the backend leaves the waiting to this."""
    token = _due.set(due := list[Switch]())
    try:
        outcome = trace()
    finally:
        _due.reset(token)
    for switch in due:
        try:
            switch.switch_over()
        except GcdError as error:
            raise backend_failure("gcd", error) from error
    return outcome
