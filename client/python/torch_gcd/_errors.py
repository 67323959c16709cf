"""What happens when a graph cannot be compiled or run."""

import warnings

from torch_gcd import _native, _stats
from torch_gcd._settings import is_set


class GcdError(RuntimeError):
    """gcd could not compile or run a graph."""


class GcdWarning(RuntimeWarning):
    """A graph runs uncompiled, has stopped using CUDA graphs, has met a limit, or has an option
    that gcd ignores."""


class Refused(GcdError):
    """The graph is right, and the daemon cannot compile call number `call` as it is stated."""

    call = -1


class NotRun(GcdError):
    """These arguments do not suit the compiled graph. Nothing has been run or changed."""


class NotDirect(Exception):
    """The graph must go through AOTAutograd. gcd-stat counts it under the name `reason`."""

    def __init__(self, reason: str, detail: str) -> None:
        assert reason in _native.DEPARTURES
        super().__init__(f"{reason}: {detail}")
        self.reason = reason


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, GcdWarning, stacklevel=3)


def complain(limit: GcdError) -> None:
    """Of a result that is known to differ from eager's."""
    if is_set("GCD_STRICT"):
        raise limit
    warn_once(f"gcd: {limit}")


def fall_back(cause: Exception, *, warn: bool = True, is_fatal: bool = False) -> None:
    """Accounts for a graph that will run uncompiled, or under GCD_STRICT refuses to let it."""
    if is_fatal or is_set("GCD_STRICT"):
        if isinstance(cause, GcdError):
            raise cause
        raise GcdError(str(cause)) from cause
    _stats.add("fallbacks")
    if warn:
        warn_once(f"gcd: running uncompiled: {cause}")
