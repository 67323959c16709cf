"""Tensor subclasses at a graph's edges. The graph takes and gives the plain tensors inside."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch_gcd._errors import GcdError, NotDirect
from torch_gcd._graph.graph import Edges, Graph, Tracking
from torch_gcd._private.subclasses import Wrapping, is_wrapper, paths_in


def inner_inputs(edges: Edges, fakes: Sequence[Any]) -> list[Any]:
    edges.inner = [(i, path) for i, x in enumerate(fakes) if is_wrapper(x) for path in paths_in(x)]
    return [attrgetter(path)(fakes[position]) for position, path in edges.inner]


def unwrap_outputs(graph: Graph, outputs: Sequence[Any]) -> list[Any]:
    assert graph.tracking is not None
    edges, plain, parts = graph.edges, list(outputs), list[Any]()
    for position, output in enumerate(outputs):
        if is_wrapper(output) and (wrapping := Wrapping.take_apart(output, parts)):
            if graph.tracking[position] is not Tracking.NOTHING:
                raise NotDirect("tensor_subclass", "an output is one, and requires a gradient")
            edges.wrappings[position], plain[position] = wrapping, None
    edges.parts = len(parts)
    graph.tracking += [Tracking.NOTHING] * len(parts)
    return plain + parts


def refuse_writes_inside(graph: Graph, inner: Sequence[Any]) -> None:
    """Autograd would not learn that the wrapper has changed."""
    fakes = set(map(id, inner))
    for call in graph.calls if inner else ():
        if any(id(target.root().fake) in fakes for target in call.writes):
            raise NotDirect("tensor_subclass", f"{call.node.name} writes to one that is an input")


def refuse_replacing_inside(edges: Edges, fakes: Sequence[Any], inner: Sequence[Any]) -> None:
    """AOTAutograd would lose the assignment too."""
    for (position, path), before in zip(edges.inner, inner, strict=True):
        if attrgetter(path)(fakes[position]) is not before:
            kind = type(fakes[position]).__name__
            raise GcdError(f"the graph replaces a tensor inside an input: {kind}.{path}")
