"""Gives an op that the daemon cannot differentiate the gradient that PyTorch's autograd has for it.

The op runs under autograd, on fake leaves. Its backward is recorded when the graph has ended, for
those of its results that were used. A foreign result keeps its history, in a *shadow*, so one
backward spans all the ops from native tensors back to a native tensor.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.node import map_aggregate

from torch_gcd._dynamo.cuts import NeedsCut
from torch_gcd._dynamo.hidden import is_hidden
from torch_gcd._errors import NotDirect
from torch_gcd._graph.graph import Call, Value, values_in
from torch_gcd._graph.reach import gradient_origins
from torch_gcd._graph.schemas import draws_numbers, is_in_place
from torch_gcd._graph.trees import leaves, map_leaves
from torch_gcd._private.fakes import READS_DATA
from torch_gcd._private.modes import (
    outside_saved_tensor_hooks,
    under_autograd,
    with_autograd_again,
    with_symbolic_sizes,
)
from torch_gcd._private.ops import OpOverload
from torch_gcd._private.subclasses import is_wrapper
from torch_gcd._private.tensors import is_gradient_watched
from torch_gcd._record.backwards import attach, note_copies, record_backward
from torch_gcd._record.tracer import Tracer

aten = torch.ops.aten
Leaves = dict[torch.Tensor, Value]  # the source that each stands for


@dataclass
class _Shadow:
    tensor: torch.Tensor
    leaves: Leaves


def _passes_gradient(result: Any, found: Leaves) -> bool:
    return torch.is_tensor(result) and (result.grad_fn is not None or result in found)


class _NoLeaf(torch.autograd.Function):
    forward = staticmethod(lambda ctx, leaf: leaf.detach())
    backward = staticmethod(lambda ctx, incoming: incoming)


def _cut_unless_repeatable(node: torch.fx.Node, calls: list[Call]) -> None:
    """Of a hidden call. Its code may seed what it draws from, and a zero tangent has no memory."""
    for call in calls:
        if draws_numbers(call.op, call.args, call.kwargs):
            raise NeedsCut(node, "draws random numbers in code that Dynamo has not read")
        if call.op is aten._efficientzerotensor.default:
            raise NeedsCut(node, "uses forward-mode AD in code that Dynamo has not read")


class Formulas:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._shadows: dict[Value, _Shadow] = {}
        self._leaves: list[torch.Tensor] = []
        self._pending: list[tuple[Call, list[torch.Tensor], list[torch.Tensor]]] = []

    def apply(self, op: OpOverload, args: Any, kwargs: Any, is_last: bool) -> Any:
        """Unless `is_last`, a later op may yet need the operands as they are now."""
        tracer, found = self._tracer, Leaves()
        if not (is_last or op.is_view):
            with tracer:
                args, kwargs = map_leaves(self._copy_if_source, (args, kwargs))
        args, kwargs = map_leaves(functools.partial(self._stand_in, found), (args, kwargs))
        with under_autograd(), tracer.following_autograd(), tracer:
            if is_in_place(op):
                args = (args[0].clone(), *args[1:])
            results = op(*args, **kwargs)
        return self._hand_on(results, found)

    def apply_hidden(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Python code that Dynamo has not read gets the gradient that it has in eager."""
        tracer, found, first = self._tracer, Leaves(), len(self._tracer.graph.calls)
        first_leaf = len(self._leaves)
        given = [x for x in leaves((args, kwargs)) if torch.is_tensor(x)]
        if torch.is_grad_enabled() and any(is_wrapper(x) and x.requires_grad for x in given):
            raise NotDirect(
                "tensor_subclass", f"{tracer.node.name} takes one that requires a gradient"
            )
        constant = [x for x in given if not (x.requires_grad or tracer.is_tracked(x))]
        # Unlike map_leaves, this keeps named tuples.
        args, kwargs = map_aggregate((args, kwargs), functools.partial(self._stand_in, found))
        histories = {x: x.grad_fn for x in found}
        with with_autograd_again(), outside_saved_tensor_hooks(), tracer.following_autograd():
            results = function(*args, **kwargs)
        _cut_unless_repeatable(tracer.node, tracer.graph.calls[first:])
        if any(x.grad is not None for x in self._leaves[first_leaf:]):
            raise NeedsCut(tracer.node, "runs a backward of its own")
        is_written = any(x.grad_fn is not history for x, history in histories.items())
        if (
            is_written
            or any(x.requires_grad for x in constant)
            or any(map(is_gradient_watched, found))
        ):
            raise NotDirect("python_call", f"{tracer.node.name} changes its operand's gradient")
        tensors = [y for y in leaves(results) if torch.is_tensor(y)]
        passing = [y for y in tensors if _passes_gradient(y, found)]
        if any(map(is_wrapper, passing)):
            raise NotDirect("tensor_subclass", f"a gradient passes through {tracer.node.name}'s")
        values = [tracer.value(y) for y in tensors if not is_wrapper(y)]
        note_copies(tracer, first, list(map(tracer.value, passing)), values)
        # A tensor that the code has detached stands for the same value as the original.
        results = map_leaves(self._detach_if_constant, results)
        return self._hand_on(results, found)

    def _detach_if_constant(self, y: Any) -> Any:
        return y.detach() if self._tracer.is_tracked(y) and not y.requires_grad else y

    def _copy_if_source(self, leaf: Any) -> Any:
        is_source = self._tracer.is_tracked(leaf) and self._tracer.value(leaf).native
        return aten.clone.default(leaf) if is_source else leaf

    def _stand_in(self, found: Leaves, leaf: Any) -> Any:
        tracer = self._tracer
        if not tracer.is_tracked(leaf):
            return leaf
        if shadow := self._shadows.get(tracer.value(leaf)):
            found.update(shadow.leaves)
            return shadow.tensor
        if not (tracer.value(leaf).native or torch.is_grad_enabled()):
            return leaf
        if not tracer.value(leaf).native:
            raise NotDirect("gradients", f"{tracer.node.name} passes one outside the plan")
        with tracer.unrecorded():
            self._leaves.append(tensor := leaf.detach().requires_grad_())
            if is_hidden(tracer.node) and not (
                leaf.is_leaf and tracer.value(leaf) in tracer.inputs
            ):
                with torch.enable_grad():
                    tensor = _NoLeaf.apply(tensor)
        found[tracer.alias(leaf, tensor)] = tracer.value(leaf)
        return tensor

    def _hand_on(self, results: Any, found: Leaves) -> Any:
        tracer = self._tracer
        tracked = [y for y in leaves(results) if _passes_gradient(y, found)]
        native = [y for y in tracked if tracer.value(y).native]
        twins: dict[int, Any] = {}
        if native:
            call = attach(tracer, list(map(tracer.value, native)), list(found.values()))
            self._pending.append((call, native, list(found)))
            twins.update(
                zip(map(id, native), (z.fake for z in values_in(call.results)), strict=True)
            )
        for y in (y for y in tracked if id(y) not in twins):
            self._shadows[tracer.value(y)] = _Shadow(y, found)
            tracer.value(y).history.tracked = True
            with tracer.unrecorded():
                twins[id(y)] = tracer.alias(y, y.detach())
        return map_leaves(lambda y: twins.get(id(y), y), results)

    def finish(self) -> None:
        """A result that no gradient reaches gets none, as in eager. Zeros could become NaNs. So the
        others must always be reached together."""
        tracer = self._tracer
        if any(value in self._shadows for value in values_in(tracer.graph.outputs)):
            raise NotDirect("gradients", "an output that no plan holds requires one")
        origins = (
            gradient_origins(tracer.graph) if any(len(r) > 1 for _, r, _ in self._pending) else None
        )
        for call, results, sources in reversed(self._pending):
            used = [i for i, twin in enumerate(call.results) if twin and twin.used]
            if not used:
                tracer.graph.calls.remove(call)
                continue
            call.args = ([call.args[0][i] for i in used], *call.args[1:])
            call.results, tracer.node = [call.results[i] for i in used], call.node
            bits = [origins[twin] if origins else 1 for twin in values_in(call.results)]
            if len(set(bits) - {0}) > 1:
                raise NeedsCut(call.node, "has results that may get a gradient without the others")
            reached = {at: results[i] for at, i in enumerate(used) if bits[at] or not any(bits)}
            self._record(call, reached, sources)

    def _record(self, call: Call, results: dict[int, Any], sources: list[torch.Tensor]) -> None:
        def formula(incoming: list[torch.Tensor]) -> Any:
            roots, given = list(results.values()), [incoming[at] for at in results]
            with under_autograd(), with_symbolic_sizes(), self._tracer.following_autograd():
                return torch.autograd.grad(
                    roots, sources, given, retain_graph=True, allow_unused=True
                )

        try:
            record_backward(self._tracer, call, formula)
        except READS_DATA as error:
            raise NeedsCut(call.node, "has a gradient that reads a tensor's values") from error
        except RuntimeError as error:
            raise NotDirect("gradients", f"{call.node.name} has none to record: {error}") from error
        if call.backward and is_hidden(call.node):
            _cut_unless_repeatable(call.node, call.backward.calls)
