"""The first calls of a graph, as a graph of their own."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch_gcd._graph.eager import EagerRun
from torch_gcd._graph.graph import Graph, values_in


def first_calls(graph: Graph, count: int) -> Graph:
    """A graph of them alone. Its outputs are those of their results that are used later."""
    later = [(call.args, call.kwargs) for call in graph.calls[count:]]
    wanted = set(values_in([later, graph.outputs]))
    part = copy.copy(graph)
    part.calls, part.tracking = graph.calls[:count], None
    part.outputs = [v for call in part.calls for v in call.results if v and v in wanted]
    return part


def eager_after(
    graph: Graph, count: int, compile_graph: Callable[[Graph], Callable[[Sequence[Any]], Any]]
) -> Callable[[Sequence[Any]], Any]:
    """Runs the first calls by what `compile_graph` makes of them, and PyTorch the rest."""
    part = first_calls(graph, count)
    runner = compile_graph(part)

    def run(args: Sequence[Any]) -> Any:
        rest = EagerRun(graph, args)
        rest.bind(part.outputs, runner(args))
        return rest.finish(count)

    return run
