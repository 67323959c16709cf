"""What is kept of one trace."""

from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from torch_gcd._private.restore.guards import Guards
from torch_gcd._private.restore.history import History
from torch_gcd._private.restore.outcomes import Skip

Step = tuple[int, str]  # see places.py


class Doubt(Exception):
    """The frame must be traced, or cannot be saved. The message says why, to a user."""


class Fact(NamedTuple):
    aspect: str
    place: int
    detail: Any


@dataclass
class Body:
    """It refers to the objects at places, so it can be unpickled only once the facts hold."""

    code: CodeType
    installed: dict[str, Any]  # the globals that the code and the guards need
    guards: Guards
    history: History


@dataclass
class Entry:
    steps: list[Step]
    facts: list[Fact]
    digests: list[bytes]  # one for each fact
    definitions: dict[str, set[bytes]]  # of the user's functions and classes, to name a changed one
    imports: dict[str, int]  # by the name of a global, the place of its module
    statics: list[int]  # the places of parameters and buffers
    conditions: list[str]  # on symbolic sizes
    outcome: Skip | bytes  # or a pickled Body
    summary: dict[str, bytes]  # of the outcome, for GCD_RESTORE=verify
    seconds: float  # that the trace took
