"""Records an autograd.Function, of whose forward and backward Dynamo has made graphs."""

import operator
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torch_gcd._graph.graph import values_in
from torch_gcd._private.modes import is_any_autocast_enabled
from torch_gcd._record.backwards import attach, note_copies, record_backward
from torch_gcd._record.dispatcher import Dispatcher, is_differentiable


@contextmanager
def _as_in_backward() -> Iterator[None]:
    """Autocast is off, and no cast is shared with forward."""
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    for kind in kinds:
        torch.set_autocast_enabled(kind, False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        for kind in kinds:
            torch.set_autocast_enabled(kind, True)


def _positions_used(node: torch.fx.Node, count: int) -> list[int]:
    """Dynamo adds to a Function's results the views that its forward has made."""
    picked = [user.args[1] if user.target is operator.getitem else None for user in node.users]
    is_known = all(isinstance(position, int) and position >= 0 for position in picked)
    return [i for i in range(count) if i in picked or not is_known]


def apply_function(
    d: Dispatcher,
    run: Callable[..., Any],
    bodies: list[torch.fx.GraphModule],
    args: Sequence[Any],
    constant: Container[int],
) -> Any:
    """`run` records a body. `constant` are the positions of the results that get no gradient."""
    node, first = d.node, len(d.graph.calls)
    wanted = [i for i, x in enumerate(args) if d.needs_gradient(x)]
    with torch.no_grad():
        results, saved = run(bodies[0], args)
    d.node = node
    results = [y.detach() if d.is_tracked(y) else y for y in results]
    used = _positions_used(node, len(results))
    passing = [i for i in used if is_differentiable(results[i]) and i not in constant]
    if not (wanted and passing):
        return tuple(results)

    values = [d.value(y) for y in results]
    note_copies(d, first, [values[i] for i in passing], [values[i] for i in used])
    call = attach(d, [values[i] for i in passing], [d.value(args[i]) for i in wanted])

    def formula(incoming: list[torch.Tensor]) -> list[Any]:
        given = dict(zip(passing, incoming, strict=True))
        zeros = (
            torch.zeros_like(y) if torch.is_tensor(y) and i not in given else None
            for i, y in enumerate(results)
        )
        every = [given.get(i, zero) for i, zero in enumerate(zeros)]
        is_as_traced = not is_any_autocast_enabled()
        with _as_in_backward():
            gradients = run(bodies[1], [*every, *saved], is_as_traced)
        return [gradients[i] for i in wanted]

    record_backward(d, call, formula)
    for i, twin in zip(passing, values_in(call.results), strict=True):
        results[i] = twin.fake
    return tuple(results)
