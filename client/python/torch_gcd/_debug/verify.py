"""GCD_VERIFY=1: holds each graph against eager on its first real inputs.

If they differ, it compiles shorter and shorter beginnings of the graph, to find the call with which
the difference comes in.
"""

import copy
import dataclasses
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd._debug import outcome, reproducer
from torch_gcd._debug.prefix import first_calls
from torch_gcd._debug.reproducer import Case
from torch_gcd._debug.ties import SORTS, Stably
from torch_gcd._errors import GcdError, GcdWarning, NotDirect
from torch_gcd._graph.eager import EagerRun, run_eagerly
from torch_gcd._graph.graph import Call, Graph, Value, written_roots
from torch_gcd._graph.origins import origin_of
from torch_gcd._graph.rules import has_flag
from torch_gcd._graph.schemas import by_name, is_tagged_random
from torch_gcd._graph.trees import leaves, map_leaves
from torch_gcd._private.modes import outside_saved_tensor_hooks
from torch_gcd._private.ops import OpOverload
from torch_gcd._settings import log
from torch_gcd._watcher import GraphFunction

_NO_DROPOUT = {"p": 0.0, "dropout_p": 0.0, "train": False}


def _without_own_randomness(call: Call) -> Call:
    """gcd's random numbers are not eager's. So nothing drops out, and PyTorch draws the rest."""
    if backward := call.backward:
        calls = list(map(_without_own_randomness, backward.calls))
        return dataclasses.replace(call, backward=dataclasses.replace(backward, calls=calls))
    if not (is_tagged_random(call.op) and isinstance(call.op, OpOverload)):
        return call
    if not has_flag(call.op, "drops"):
        return dataclasses.replace(call, opaque=True)
    named = by_name(call.op, call.args, call.kwargs)
    named |= {name: idle for name, idle in _NO_DROPOUT.items() if name in named}
    args = tuple(named.values())[: len(call.args)]
    return dataclasses.replace(call, args=args, kwargs={name: named[name] for name in call.kwargs})


def _widen(leaf: Any) -> Any:
    if isinstance(leaf, torch.dtype) and leaf.is_floating_point:
        return torch.float64
    return leaf.double() if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf


class _InFloat64(EagerRun):
    """An op that cannot run so is run as it was recorded."""

    def _narrow(self, leaf: Any) -> Any:
        real = self.read(leaf)
        return real.to(leaf.fake.dtype) if isinstance(real, torch.Tensor) else real

    def apply(self, call: Call) -> Any:
        is_plain = str(call.op).startswith("aten.") and not is_tagged_random(call.op)
        if is_plain or call.writes:
            args, kwargs = map_leaves(lambda x: _widen(self.read(x)), (call.args, call.kwargs))
            with suppress(RuntimeError):
                return map_leaves(_widen, call.op(*args, **kwargs))
        args, kwargs = map_leaves(self._narrow, (call.args, call.kwargs))
        return map_leaves(_widen, call.op(*args, **kwargs))


def _undefined(graph: Graph) -> set[Value]:
    """Memory that nothing has wholly filled, and what attention keeps for its backward."""
    values: set[Value] = set()
    for call in graph.calls:
        if has_flag(call.op, "uninitialized"):
            values.update(filter(None, call.results))
        elif has_flag(call.op, "tokens"):
            values.update(filter(None, call.results[1:]))
        values -= set(call.writes)
    return values


def _examine(graph: Graph, args: Sequence[Any], is_whole: bool) -> Case:
    written = written_roots(graph.calls)
    undefined, outputs = _undefined(graph), list(leaves(graph.outputs))
    experiment = outcome.Experiment(
        graph.device,
        [i for i, value in enumerate(graph.inputs) if value in graph.parameters],
        [i for i, value in enumerate(graph.inputs) if value in written],
        [i for i, y in enumerate(outputs) if isinstance(y, Value) and y.root() in undefined],
        is_whole,
    )
    values = [*graph.inputs, *(value for call in graph.calls for value in call.results if value)]
    noise = outcome.noise_of({value.fake.dtype for value in values if value.native})
    compiled = reproducer.probing(graph.device).compile_graph(graph)
    got = experiment.run(compiled, args)

    def compare() -> Case:
        eager = experiment.run(run_eagerly(graph), args)
        case = Case(compiled, list(args), experiment, noise, eager, eager)
        if case.judge(got):
            case.exact = experiment.run(lambda x: _InFloat64(graph, x).finish(), args, widen=True)
        case.fault = case.judge(got)
        return case

    case = compare()
    if case.fault and any(str(call.op).startswith(SORTS) for call in graph.all_calls()):
        with Stably():
            return compare()
    return case


def _locate(graph: Graph, args: Sequence[Any], case: Case) -> tuple[Graph, Case]:
    """The beginning of the graph that is wrong, and would be right without its last call."""
    right, wrong = 0, graph
    while len(wrong.calls) - right > 1:
        part = first_calls(graph, (right + len(wrong.calls)) // 2)
        try:
            shorter = _examine(part, args, is_whole=False)
        except (GcdError, NotDirect):
            shorter = None
        if shorter and shorter.fault:
            wrong, case = part, shorter
        else:
            right = len(part.calls)
    return wrong, case


def _verify(graph: Graph, args: Sequence[Any]) -> None:
    graph = copy.copy(graph)
    graph.calls, graph.tracking = list(map(_without_own_randomness, graph.calls)), None
    try:
        case = _examine(graph, args, is_whole=True)
        if not case.fault:
            log.info("gcd: a graph of %d calls agrees with eager", len(graph.calls))
            return
        part, shortest = _locate(graph, args, case)
    except (RuntimeError, NotDirect) as error:
        warnings.warn(f"gcd: cannot verify a graph: {error}", GcdWarning, stacklevel=2)
        return
    lines = [f"a compiled graph differs from eager: {case.fault}"]
    if part.calls:
        call, what = part.calls[-1], "gradient" if "gradient" in str(shortest.fault) else "value"
        op = str(call.op).removesuffix(".default")
        lines.append(f"The first wrong {what} is that of {op} ({origin_of(call.node)})")
    raise GcdError("\n".join([*lines, reproducer.write(shortest, part)]))


@dataclass
class Verified:
    unverified: Graph | None
    compiled: GraphFunction

    def __call__(self, args: Sequence[Any]) -> Any:
        if self.unverified:
            with outside_saved_tensor_hooks():
                _verify(self.unverified, args)
            self.unverified = None
        return self.compiled(args)
