"""options={"wait": False}: a graph runs uncompiled until the daemon has compiled its kernels."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from torch_gcd import _daemon, _private, _stats
from torch_gcd._errors import GcdError, fall_back


def _may_be_repeated() -> bool:
    """Whether checkpointing may run this call again, or is doing so. Both runs must save the same
    tensors and draw the same random numbers, which eager and compiled code do not."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return _private.is_inside_function() or ModuleTracker().is_bw
    except RuntimeError:  # such hooks are active
        return True


class Switch:
    """Calls `eager` while any of the programs behind `compiled` is pending."""

    def __init__(
        self,
        eager: Callable[..., Any],
        compiled: Callable[..., Any],
        pending: list[_daemon.Pending],
    ) -> None:
        self._eager, self._chosen, self._pending = eager, compiled, list(pending)
        self._lock = threading.Lock()

    def _switch_over(self) -> None:
        with self._lock:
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
            if not (all(part.is_ready() for part in self._pending) or _may_be_repeated()):
                _stats.add("early_calls")
                return self._eager(*args)
            self._switch_over()
        return self._chosen(*args)
