"""What happens when a graph cannot be compiled."""

import os
import warnings

from torch_gcd import _stats


class GcdError(RuntimeError):
    """gcd could not compile or run a graph."""


class GcdWarning(RuntimeWarning):
    """A graph runs uncompiled, or has stopped using CUDA graphs."""


class NotDirect(Exception):
    """The graph must go through AOTAutograd. gcd-stat counts it under the name `reason`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = reason


_warned: set[str] = set()


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def fall_back(cause: Exception, *, warn: bool = True, is_fatal: bool = False) -> None:
    """Accounts for a graph that will run uncompiled, or under GCD_STRICT refuses to let it."""
    if is_fatal or is_set("GCD_STRICT"):
        if isinstance(cause, GcdError):
            raise cause
        raise GcdError(str(cause)) from cause
    _stats.add("fallbacks")
    message = f"gcd: running uncompiled: {cause}"
    if warn and message not in _warned:
        _warned.add(message)
        warnings.warn(message, GcdWarning, stacklevel=2)
