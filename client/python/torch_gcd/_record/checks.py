"""What a recorded graph must hold to, or else leave the direct route."""

from itertools import combinations
from typing import Any

import torch

from torch_gcd._dynamo.hidden import is_hidden
from torch_gcd._dynamo.nodes import example
from torch_gcd._errors import NotDirect
from torch_gcd._graph.graph import Call, Graph, Value, values_in
from torch_gcd._graph.schemas import by_name
from torch_gcd._graph.strides import lies_within
from torch_gcd._graph.trees import leaves
from torch_gcd._private.dynamo import APPLY_FUNCTION
from torch_gcd._private.symbols import is_proven


def is_one_of(size: Any, *numbers: int) -> bool:
    """Comparing a symbolic size would add a guard."""
    return isinstance(size, int) and size in numbers


def _may_overlap_itself(value: Value) -> bool:
    dims = [
        (n, step) for n, step in zip(value.sizes, value.strides, strict=True) if not is_one_of(n, 1)
    ]
    return any(is_one_of(step, 0) for _, step in dims) or not all(
        is_proven(n * a <= b) or is_proven(m * b <= a) for (n, a), (m, b) in combinations(dims, 2)
    )


def refuse_ambiguous_views(graph: Graph) -> None:
    """An output's view is made again from its strides. If its base's elements share memory, those
    do not say which of them the gradient is for."""
    for value in values_in(graph.outputs):
        if value.base and value.history.tracked and _may_overlap_itself(value.root()):
            raise NotDirect("aliasing", "an output views a tensor whose elements may share memory")


def refuse_none_for_a_function(graph: Graph) -> None:
    """If a backward gives None, eager calls an earlier Function's with zeros. A plan skips it."""
    reached: set[Value] = set()
    for call in reversed(graph.calls):
        changed = values_in((call.results, call.writes)) if reached and not call.no_grad else []
        if any(value.root() in reached for value in changed):
            if call.backward and (call.node.target is APPLY_FUNCTION or is_hidden(call.node)):
                raise NotDirect("gradients", f"{call.node.name} may be passed None for one")
            reached.update(value.root() for value in values_in((call.args, call.kwargs)))
        if call.backward:
            pairs = zip(call.args[1], call.backward.gradients, strict=True)
            reached.update(source.root() for source, gradient in pairs if gradient is None)


def refuse_reach_into_storage(call: Call, inputs: set[Value]) -> None:
    if call.op is torch.ops.aten.as_strided.default and (root := call.args[0].root()) in inputs:
        offset = by_name(call.op, call.args, call.kwargs).get("storage_offset")
        view = call.results[0]
        if offset is not None or (view and not lies_within(view.fake, root.fake)):
            raise NotDirect("aliasing", "as_strided reaches into the storage of an input")


def refuse_resizing(value: Value, node: torch.fx.Node) -> None:
    if value.native and tuple(map(str, value.sizes)) != tuple(map(str, value.fake.shape)):
        raise NotDirect("aliasing", f"{node.name} resizes its argument")


def _signature(tree: Any) -> list[Any]:
    tensors = [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]
    return [(t.dtype, [n if isinstance(n, int) else None for n in t.shape]) for t in tensors]


def _agrees(ours: Any, dynamos: Any) -> bool:
    """Symbolic sizes are not compared: Dynamo may since have learnt more about them."""
    a, b = _signature(ours), _signature(dynamos)
    return len(a) == len(b) and all(
        x[0] == y[0]
        and len(x[1]) == len(y[1])
        and all(None in sizes or sizes[0] == sizes[1] for sizes in zip(x[1], y[1], strict=True))
        for x, y in zip(a, b, strict=True)
    )


def refuse_other_types(results: dict[torch.fx.Node, Any]) -> None:
    """Both sides show each tensor as the graph leaves it."""
    for node, result in results.items():
        if "example_value" in node.meta and not _agrees(result, example(node)):
            raise NotDirect("mismatch", f"{node.name} records with another dtype or other sizes")
