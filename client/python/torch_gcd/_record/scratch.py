"""A Triton kernel in a custom backward may use a tensor of forward as *scratch*: Liger's store
their gradients over what they have saved. Backward then works on a copy."""

from dataclasses import replace
from typing import Any

import torch

from torch_gcd._errors import NotDirect, warn_once
from torch_gcd._graph.graph import Backward, Call, Graph, Value, values_in
from torch_gcd._graph.trees import map_leaves

_WRITTEN_OUTPUT = (
    "gcd: a Triton kernel in a custom backward may write to an output of the compiled graph. The "
    "output will keep its values, which in eager it may not"
)


def move_to_copies(backward: Backward, forward: list[Call]) -> None:
    """Makes the backward begin with copies of its scratch, and take forward's views of those."""
    opening, *calls = backward.calls
    makers = {value: call for call in forward for value in call.results}
    twins = {owner: replace(owner) for owner in backward.scratch}
    clone = torch.ops.aten.clone.default
    moved = [Call(clone, (x,), {}, [twins[x]], [], opening.node, no_grad=True) for x in twins]

    def twin(leaf: Any) -> Any:
        if not isinstance(leaf, Value) or leaf.root() not in backward.scratch:
            return leaf
        if leaf not in twins:
            add(makers[leaf])
        return twins[leaf]

    def add(call: Call) -> None:
        args, kwargs, writes = map_leaves(twin, (call.args, call.kwargs, call.writes))
        for view in values_in(call.results):
            if view.root() in backward.scratch:
                twins[view] = replace(view, base=twin(view.base))
        results = list(map(twin, call.results))
        moved.append(replace(call, args=args, kwargs=kwargs, writes=writes, results=results))

    for call in calls:
        add(call)
    backward.gradients = list(map(twin, backward.gradients))
    backward.calls = [opening, *moved]


def _shares(owner: Value, others: list[Value]) -> bool:
    roots = (value.root() for value in others)
    return any(x is owner or (x.storage is not None and x.storage == owner.storage) for x in roots)


def refuse_shared_scratch(graph: Graph) -> None:
    """A write that the caller or another custom backward would see may well be meant."""
    attached = [(call, call.backward) for call in graph.calls if call.backward]
    for call, backward in attached:
        for owner in backward.scratch:
            # Its own backward takes the owner only to copy it.
            read = (
                x
                for other, _ in attached
                for x in other.args[2]
                if other is not call or x is not owner
            )
            if _shares(owner, [*graph.inputs, *values_in(graph.constants), *read]):
                why = f"{call.node.name}'s backward writes to a tensor that others read"
                raise NotDirect("aliasing", why)
            if _shares(owner, values_in(graph.outputs)):
                warn_once(_WRITTEN_OUTPUT)
