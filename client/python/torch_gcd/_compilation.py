"""One of Dynamo's graphs, while gcd compiles it: what its parts share, and what is noted of it."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from torch_gcd import _places
from torch_gcd._debug.trial import DAEMONS_STAGES, Site, Trial
from torch_gcd._graph import Graph

if TYPE_CHECKING:
    from torch_gcd import _cudagraphs, _daemon, _native


@dataclass
class Applied:
    """One of the user's passes."""

    name: str
    seconds: float
    code: str  # the graph after it


@dataclass
class Part:
    """A graph that the daemon has compiled."""

    graph: Graph
    source: str
    summary: "_native.Summary"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass
class Compilation:
    name: str = ""
    code: str = ""  # as Dynamo made it
    identity: str = ""  # the same in every run of a program
    trial: Trial | None = None
    is_watched: bool = False  # every step must be taken, and not found in AOTAutograd's cache
    is_probe: bool = False  # it is to leave nothing in the daemon's cache
    function: "_cudagraphs.Function | None" = None
    pending: "list[_daemon.Pending] | None" = None  # unless None, a miss is only planned
    route: str = ""
    passes: list[Applied] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def site(self, node: torch.fx.Node | None, op: Any = "", name: str = "") -> Site:
        places = (_places.module_of(node), _places.line_of(node)) if node else ()
        return Site(self.name, name, str(op).removesuffix(".default"), *places)

    def allowed(self, stage: str, count: int, site_of: Callable[[int], Site]) -> int:
        """How many of a stage's applications to this graph a bisection lets it make."""
        if not self.trial:
            return count
        allowance = self.trial.allowance(stage, self.identity)
        allowed = count if allowance is None else min(allowance, count)
        sites = {allowed: site_of(allowed)} if allowed < count else {}
        self.trial.note(stage, self.identity, count, sites)
        return allowed

    def skips(self, source: str) -> "_native.Skips":
        if not self.trial:
            return ()
        allowances = {
            stage: self.trial.allowance(stage, digest(source)) for stage in DAEMONS_STAGES
        }
        return tuple((stage, first) for stage, first in allowances.items() if first is not None)

    def add(self, part: Part) -> None:
        self.parts.append(part)
        skips = dict(self.skips(part.source))
        for stage, count, name, position in part.summary["passes"]:
            if self.trial and stage in DAEMONS_STAGES:
                call = next(iter(part.graph.calls[position:]), None)
                site = self.site(call.node, call.op, name) if call else self.site(None, "", name)
                sites = {skips[stage]: site} if name else {}
                self.trial.note(stage, digest(part.source), count, sites)


_current: ContextVar[Compilation] = ContextVar("compilation")
current = _current.get

# While it is set, each compilation is watched, and joins the list.
collected: ContextVar[list[Compilation] | None] = ContextVar("collected", default=None)
