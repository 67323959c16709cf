"""options={"pre_grad_passes": [...]}: the user's own functions, which edit Dynamo's graph."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_gcd import _stats
from torch_gcd._errors import GcdError
from torch_gcd._private.dynamo import RestartAnalysis
from torch_gcd._private.fakes import renew_examples
from torch_gcd._settings import log

_ORIGINS = ("stack_trace", "nn_module_stack")
_Shapes = dict[torch.fx.Node, tuple[Any, ...]]


def name_of_pass(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _shapes(graph: torch.fx.Graph) -> _Shapes:
    """What each node does, in a form that outlives an edit."""
    return {
        node: (node.op, node.target, repr(torch.fx.node.map_arg((node.args, node.kwargs), id)))
        for node in graph.nodes
    }


def _place_new_nodes(graph: torch.fx.Graph, before: _Shapes) -> None:
    """A new node is taken to come from where the one that it replaces did, or else a neighbour."""
    now = set(graph.nodes)
    dropped = [node for node in before if node not in now]
    for node in (node for node in graph.nodes if node not in before):
        for other in (*dropped[:1], *node.all_input_nodes, *node.users):
            if other.meta.get("stack_trace") and not node.meta.get("stack_trace"):
                node.meta.update({key: other.meta[key] for key in _ORIGINS if key in other.meta})


def _first_change(before: _Shapes, after: _Shapes) -> torch.fx.Node | None:
    changed = [
        *(node for node in after if node not in before),
        *(node for node in before if node not in after),
        *(node for node in after if before.get(node) != after[node]),
    ]
    return next(iter(changed), None)


def _apply(
    function: Callable[[Any], object], module: torch.fx.GraphModule, inputs: Sequence[Any]
) -> torch.fx.Node | None:
    """Returns the first node that it changes."""
    before = _shapes(module.graph)
    function(module.graph)
    module.graph.lint()
    if (after := _shapes(module.graph)) == before and list(after) == list(before):
        return None
    _place_new_nodes(module.graph, before)
    module.recompile()
    renew_examples(module, inputs)
    return _first_change(before, after)


def apply_passes(
    functions: Sequence[Callable[[Any], object]],
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    after_each: Callable[[str, float, torch.fx.Node | None], None],
) -> None:
    for function in functions:
        name, started = name_of_pass(function), time.perf_counter()
        try:
            with _stats.timed("passes"):
                changed = _apply(function, module, inputs)
        except RestartAnalysis:
            raise
        except Exception as error:
            raise GcdError(f"the pre-grad pass {name} failed: {error}") from error
        seconds = time.perf_counter() - started
        log.info("gcd: the pre-grad pass %s took %.3f s", name, seconds)
        after_each(name, seconds, changed)
