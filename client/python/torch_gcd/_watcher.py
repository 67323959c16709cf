"""How the tools for debugging follow the compile of one of Dynamo's graphs, and step in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the tools' scripts import this file, and must not wait for PyTorch
    import torch

    from torch_gcd import _native
    from torch_gcd._errors import NotDirect
    from torch_gcd._graph.graph import Graph
    from torch_gcd._options import Options

GraphFunction = Callable[[Sequence[Any]], Any]  # takes the inputs of a Graph, and gives its outputs


class Watcher:
    """This one sees nothing and changes nothing. The methods are in the order of their calls."""

    is_idle = True  # else no step may be put off, or be found in AOTAutograd's cache

    def adjust(self, options: Options) -> Options:
        return options

    def after_pass(self, name: str, seconds: float, changed: torch.fx.Node | None) -> None:
        """Of the user's passes. `changed` is the first node that it has changed."""

    def stand_in(
        self, inputs: Sequence[Any], device: torch.device, options: Options
    ) -> Callable[..., Any] | None:
        """What is to run in place of all that gcd would make of the graph."""
        return None

    def around(
        self, graph: Graph, compile_graph: Callable[[Graph], GraphFunction]
    ) -> GraphFunction:
        return compile_graph(graph)

    def skips(self, source: str) -> _native.Skips | None:
        return None

    def after_request(self, graph: Graph, source: str, summary: _native.Summary) -> None:
        pass

    def on_departure(self, departure: NotDirect) -> bool:
        """Whether the daemon is to count it."""
        return True

    def finish(self, failure: Exception | None) -> None:
        """After a failure the graph runs uncompiled."""


# Each is shown every graph, and gives None if it has no interest in it.
candidates: list[Callable[[torch.fx.GraphModule], Watcher | None]] = []
# Each says whether its candidate would now take an interest in a graph.
interests: list[Callable[[], bool]] = []


def is_anyone_watching() -> bool:
    return any(is_interested() for is_interested in interests)


def watcher_of(module: torch.fx.GraphModule) -> Watcher:
    return next(filter(None, (candidate(module) for candidate in candidates)), Watcher())
