"""AOTAutograd gives an unused output a gradient of zeros. Eager leaves its ops out of backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_gcd._dynamo.limits import inner_outputs
from torch_gcd._dynamo.nodes import example, is_tensor, outputs_of
from torch_gcd._errors import warn_once
from torch_gcd._private.tensors import comes_from_function

_WARNING = (
    "gcd: a graph that goes via AOTAutograd has an output that backward does not use. Its gradient "
    "is taken to be zeros, so an input may get zeros for None, or NaNs: detach that output"
)


def _notice(inner: dict[int, list[int]], numbers: dict[int, int], incoming: Any) -> None:
    """Zeros do no harm to an output that gets a gradient from another."""
    used = {position for position, number in numbers.items() if incoming[number] is not None}
    if numbers.keys() - used.union(*(inner.get(position, ()) for position in used)):
        warn_once(_WARNING)


def watching_unused_outputs(
    graph: torch.fx.Graph, function: Callable[..., Any]
) -> Callable[..., Any]:
    tracked = [i for i, y in enumerate(outputs_of(graph)) if is_tensor(y) and example(y).grad_fn]
    if len(tracked) < 2:
        return function
    inner = inner_outputs(graph)

    def run(*args: Any) -> Any:
        outputs = function(*args)
        numbers = {i: outputs[i].output_nr for i in tracked if comes_from_function(outputs[i])}
        if numbers:
            node = outputs[next(iter(numbers))].grad_fn
            numbers = {i: number for i, number in numbers.items() if outputs[i].grad_fn is node}
            node.register_prehook(functools.partial(_notice, inner, numbers))
        return outputs

    return run
