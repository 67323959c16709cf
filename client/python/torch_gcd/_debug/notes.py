"""What is noted of one of Dynamo's graphs while it is compiled."""

from dataclasses import dataclass, field

from torch_gcd import _native
from torch_gcd._graph.graph import Graph


@dataclass
class Applied:
    """One of the user's passes."""

    name: str
    seconds: float
    code: str  # the graph after it


@dataclass
class Entry:
    """A graph that the daemon has compiled."""

    graph: Graph
    source: str
    summary: "_native.Summary"


@dataclass
class Notes:
    name: str
    code: str  # as Dynamo made it
    route: str = ""
    passes: list[Applied] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
