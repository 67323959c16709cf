"""Warns of what AOTAutograd does otherwise than eager, and gcd cannot mend."""

import torch

from torch_gcd._dynamo.aliases import written_owners
from torch_gcd._dynamo.hidden import calls_unread_function
from torch_gcd._dynamo.higher_order import bodies_of
from torch_gcd._dynamo.nodes import example, is_tensor, name_of
from torch_gcd._errors import warn_once
from torch_gcd._graph.trees import leaves
from torch_gcd._private.dynamo import APPLY_FUNCTION
from torch_gcd._private.modes import is_any_autocast_enabled

WRITTEN_GRADIENT = (
    "gcd: a custom backward writes to its incoming gradient. Code outside the compiled graph will "
    "not see that write, as it may in eager: clone the gradient first"
)
_WRITTEN_WEIGHT = (
    "gcd: a graph that goes via AOTAutograd writes to a weight under autocast. A later use sees "
    "the new values, where eager may go on using its first cast"
)
_LOST = {"is_leaf", "manual_seed", "manual_seed_all", "set_rng_state"}


def _writes_a_cast_weight(graph: torch.fx.Graph) -> bool:
    if not (is_any_autocast_enabled() or any(name_of(n) == "_enter_autocast" for n in graph.nodes)):
        return False
    inputs = (example(n) for n in written_owners(graph) if n.op == "placeholder" and is_tensor(n))
    return any(x.requires_grad and x.is_leaf and x.dtype == torch.float32 for x in inputs)


def _is_in_place(node: torch.fx.Node) -> bool:
    """Of the operators, these are setitem and those such as iadd."""
    name, is_operator = name_of(node), getattr(node.target, "__module__", None) == "_operator"
    return (
        name.startswith(("i", "set"))
        if is_operator
        else node.op.startswith("call_") and name.endswith("_")
    )


def _writes_its_gradient(function: torch.fx.Node) -> bool:
    backward = bodies_of(function)[1].graph
    results = sum(map(torch.is_tensor, leaves(example(function))))
    incoming = written_owners(backward) & set(backward.find_nodes(op="placeholder")[:results])
    # A gradient's example is its result's, so a write to that result would count too.
    return bool(incoming) and any(map(_is_in_place, backward.nodes))


def warn_of_differences(graph: torch.fx.Graph) -> None:
    if _writes_a_cast_weight(graph):
        warn_once(_WRITTEN_WEIGHT)
    for node in graph.nodes:
        for body in bodies_of(node):
            warn_of_differences(body.graph)
        if node.target is APPLY_FUNCTION and _writes_its_gradient(node):
            warn_once(WRITTEN_GRADIENT)
        code = getattr(node.target, "__code__", None)
        if code and calls_unread_function(node):
            for name in _LOST.intersection(code.co_names):
                warn_once(
                    f"gcd: {name_of(node)}() uses {name}, which does not work as in eager under "
                    "allow_in_graph in a graph that goes via AOTAutograd"
                )
