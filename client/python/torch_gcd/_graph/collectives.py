"""Functional collectives. Each is an opaque step, so all ranks start them in the graph's order.
Its result is not ready before a later step, the *wait*."""

import operator
from typing import Any

import torch

from torch_gcd._graph.graph import ATTACH, Call, Graph, Value, values_in, written_roots
from torch_gcd._graph.schemas import name_of_op
from torch_gcd._graph.strides import is_row_major
from torch_gcd._graph.trees import map_leaves
from torch_gcd._private.ops import OpOverload, name_of_collective


def _start_and_wait(name: str, *args: Any, **kwargs: Any) -> Any:
    results = operator.attrgetter(name)(torch.ops)(*args, **kwargs)
    return map_leaves(torch.ops._c10d_functional.wait_tensor, results)


def _may_stay_open(call: Call, written: set[Value]) -> bool:
    """A plan at once copies a result whose strides were traced wrongly. It may also move a write to
    an operand ahead of the wait, which only all_reduce, with its own copy, would not mind."""
    operands = values_in((call.args, call.kwargs))
    is_exposed = "all_reduce" not in str(call.op) and any(x.root() in written for x in operands)
    return not is_exposed and all(is_row_major(x.fake) for x in values_in((operands, call.results)))


def _follows_its_wait(call: Call) -> bool:
    """The wait's own gradient does, and so do views of its result."""
    if call.op is ATTACH:
        return name_of_op(call.node.target) == "wait_tensor"
    return isinstance(call.op, OpOverload) and call.op.is_view


def _with_late_waits(calls: list[Call]) -> list[Call]:
    ordered: list[Call] = []
    held: dict[Value, list[Call]] = {}  # by each of its results, a wait with what follows it
    for call in calls:
        groups = [held[value] for value in values_in((call.args, call.kwargs)) if value in held]
        if groups and _follows_its_wait(call):
            group = groups[0]
        else:
            for needed in groups:
                ordered += needed
                needed.clear()
            held = {value: group for value, group in held.items() if group}
            group = [] if name_of_collective(call.op) == "wait_tensor" else ordered
        group.append(call)
        if group is not ordered:
            held.update(dict.fromkeys(values_in(call.results), group))
    return ordered + list(dict.fromkeys(call for group in held.values() for call in group))


def arrange_collectives(graph: Graph) -> None:
    """Lets each go on beside the kernels for as long as is safe."""
    calls = graph.all_calls()
    if not (found := [call for call in calls if name_of_collective(call.op)]):
        return
    written = written_roots(calls)
    for call in found:
        if name_of_collective(call.op) != "wait_tensor" and not _may_stay_open(call, written):
            call.op, call.args = _start_and_wait, (str(call.op), *call.args)
    graph.calls[:] = _with_late_waits(graph.calls)
    for backward in filter(None, (call.backward for call in graph.calls)):
        backward.calls[:] = _with_late_waits(backward.calls)
