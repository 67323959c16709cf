"""Uses of autograd that a compiled graph cannot serve, and which would otherwise go unnoticed."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_gcd._dynamo.aliases import chain_of
from torch_gcd._dynamo.nodes import example, is_tensor, name_of, outputs_of
from torch_gcd._errors import GcdError, complain
from torch_gcd._private.modes import is_in_dual_level
from torch_gcd._private.tensors import is_batched, is_gradient_watched

INNER_GRADIENT = (
    "an output is watched by retain_grad() or a hook, but its gradient lacks the part that comes "
    "from inside the compiled graph: call torch._dynamo.graph_break() where it is made"
)

NEW_STORAGE = "the graph gives an input another storage, as `x.data = y` does"


def has_tangent(values: Iterable[Any]) -> bool:
    """Of forward-mode AD."""
    return is_in_dual_level() and any(
        torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        for x in values
        if isinstance(x, torch.Tensor)
    )


def refuse_new_storage(graph: torch.fx.Graph) -> None:
    """Later releases of PyTorch trace `x.data = y` as this op, and earlier ones as set_."""
    if any(name_of(node) == "shallow_copy_data_" for node in graph.nodes):
        raise GcdError(NEW_STORAGE)


def refuse_escaping_tangents(graph: torch.fx.Graph) -> None:
    """Under the caller's dual level, a tangent that the graph makes may leave with an output."""
    if is_in_dual_level() and any(name_of(n) == "_make_dual" for n in graph.nodes):
        raise GcdError("the graph makes a dual tensor, whose tangent it would lose")


def refuse_differentiating_backward(incoming: Iterable[Any]) -> None:
    """A compiled backward records nothing, so a derivative of its results would silently be 0."""
    if torch.is_grad_enabled():
        raise GcdError(
            "a compiled graph cannot be differentiated twice: create_graph=True needs "
            "options={'double_backward': True}, and a graph with no autograd.Function, no other "
            "higher-order op and no number that depends on data"
        )
    if any(isinstance(x, torch.Tensor) and is_batched(x) for x in incoming):
        raise GcdError("a compiled backward cannot be batched: is_grads_batched=True needs eager")
    if has_tangent(incoming):
        raise GcdError("a compiled backward cannot carry a tangent of forward-mode AD")


def inner_outputs(graph: torch.fx.Graph) -> dict[int, list[int]]:
    """By the position of an output, those of the others that it passes a gradient to."""
    positions = {
        y: i for i, y in enumerate(outputs_of(graph)) if is_tensor(y) and example(y).grad_fn
    }
    if len(positions) < 2:
        return {}
    before: dict[torch.fx.Node, set[torch.fx.Node]] = {}
    for node in graph.nodes:
        passes = getattr(example(node), "requires_grad", True) and node.op != "output"
        operands = node.all_input_nodes if passes else ()
        before[node] = {y for x in operands for y in (x, *before[x]) if y in positions}
    inner = {i: before[y] - set(chain_of(y)) for y, i in positions.items()}
    return {i: [positions[y] for y in found] for i, found in inner.items() if found}


def _notice(watched: list[Any], output: int, incoming: Any) -> None:
    tensors = (reference() for reference in watched)
    if incoming[output] is not None and any(map(is_gradient_watched, tensors)):
        complain(GcdError(INNER_GRADIENT))


def watching_inner_outputs(
    inner: dict[int, list[int]], function: Callable[..., Any]
) -> Callable[..., Any]:
    """To autograd the graph is one node, so it cannot show an output what its siblings pass it."""
    if not inner:
        return function

    def run(*args: Any) -> Any:
        outputs = function(*args)
        for position, others in inner.items():
            if node := outputs[position].grad_fn:
                watched = [weakref.ref(outputs[i]) for i in others]
                node.register_prehook(
                    functools.partial(_notice, watched, outputs[position].output_nr)
                )
        return outputs

    return run
