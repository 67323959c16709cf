"""GCD_VERIFY=1: holds each graph against eager on its first real inputs.

If they differ, it compiles shorter and shorter beginnings of the graph, to find the call with which
the difference comes in.
"""

import copy
import dataclasses
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from torch_gcd import _daemon, _eager, _places, _private
from torch_gcd._debug import outcome, reproducer
from torch_gcd._debug.reproducer import Case
from torch_gcd._errors import GcdError, GcdWarning, NotDirect, is_set
from torch_gcd._graph import Call, Graph, Value, by_name, leaves, map_leaves
from torch_gcd._runner import Runner

_NO_DROPOUT = {"p": 0.0, "dropout_p": 0.0, "train": False}


def _is_random(call: Call) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(call.op, "tags", ())


def _without_own_randomness(call: Call) -> Call:
    """gcd's random numbers are not eager's. So nothing drops out, and PyTorch draws the rest."""
    if not (_is_random(call) and isinstance(call.op, _private.OpOverload)):
        return call
    if "dropout" not in str(call.op) and "attention" not in str(call.op):
        return dataclasses.replace(call, opaque=True)
    named = by_name(call.op, call.args, call.kwargs)
    named |= {name: idle for name, idle in _NO_DROPOUT.items() if name in named}
    args = tuple(named.values())[: len(call.args)]
    return dataclasses.replace(call, args=args, kwargs={name: named[name] for name in call.kwargs})


def _widen(leaf: Any) -> Any:
    if isinstance(leaf, torch.dtype) and leaf.is_floating_point:
        return torch.float64
    return leaf.double() if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() else leaf


class _InFloat64(_eager.Replay):
    """An op that cannot run so is run as it was recorded."""

    def _narrow(self, leaf: Any) -> Any:
        real = self.read(leaf)
        return real.to(leaf.fake.dtype) if isinstance(real, torch.Tensor) else real

    def apply(self, call: Call) -> Any:
        is_plain = str(call.op).startswith("aten.") and not _is_random(call)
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
        name = str(call.op)
        if "empty" in name:
            values.update(filter(None, call.results))
        elif "attention" in name and "backward" not in name:
            values.update(filter(None, call.results[1:]))
        values -= set(call.writes)
    return values


def _examine(graph: Graph, args: Sequence[Any], is_whole: bool) -> Case:
    written = {target.root() for call in graph.calls for target in call.writes}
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
    with reproducer.probing(graph.device):
        runner = Runner(graph)
    got, eager = experiment.run(runner, args), experiment.run(_eager.replay(graph), args)
    case = Case(runner, list(args), experiment, noise, eager, eager)
    if case.judge(got):
        case.exact = experiment.run(lambda wide: _InFloat64(graph, wide).finish(), args, widen=True)
    case.fault = case.judge(got)
    return case


def _locate(graph: Graph, args: Sequence[Any], case: Case) -> tuple[Graph, Case]:
    """The beginning of the graph that is wrong, and would be right without its last call."""
    right, wrong = 0, graph
    while len(wrong.calls) - right > 1:
        part = _eager.first_calls(graph, (right + len(wrong.calls)) // 2)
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
    graph.calls = list(map(_without_own_randomness, graph.calls))
    try:
        case = _examine(graph, args, is_whole=True)
        if not case.fault:
            _daemon.log.info("gcd: a graph of %d calls agrees with eager", len(graph.calls))
            return
        part, shortest = _locate(graph, args, case)
    except (RuntimeError, NotDirect) as error:
        warnings.warn(f"gcd: cannot verify a graph: {error}", GcdWarning, stacklevel=2)
        return
    lines = [f"a compiled graph differs from eager: {case.fault}"]
    if part.calls:
        call, what = part.calls[-1], "gradient" if "gradient" in str(shortest.fault) else "value"
        op = str(call.op).removesuffix(".default")
        lines.append(f"The first wrong {what} is that of {op} ({_places.describe(call.node)})")
    raise GcdError("\n".join([*lines, reproducer.write(shortest, part)]))


class _Verified(Runner):
    def __init__(self, graph: Graph, *args: Any, **kwargs: Any) -> None:
        super().__init__(graph, *args, **kwargs)
        self._unverified: Graph | None = graph

    def __call__(self, args: Sequence[Any]) -> Any:
        if self._unverified:
            with _private.outside_saved_tensor_hooks():
                _verify(self._unverified, args)
            self._unverified = None
        return super().__call__(args)


def runner_type() -> type[Runner]:
    return _Verified if is_set("GCD_VERIFY") else Runner
