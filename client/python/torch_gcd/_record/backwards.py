"""Records a backward that the daemon cannot work out: a user's, or one of PyTorch's formulas."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_gcd._aot.differences import WRITTEN_GRADIENT
from torch_gcd._dynamo.cuts import NeedsCut
from torch_gcd._errors import NotDirect, warn_once
from torch_gcd._graph.graph import ATTACH, BACKWARD, Backward, Call, Value, values_in, written_roots
from torch_gcd._graph.rules import daemon_takes_backwards
from torch_gcd._graph.strides import overlaps_itself
from torch_gcd._private.symbols import data_dependent_symbols
from torch_gcd._record.scratch import move_to_copies
from torch_gcd._record.tracer import Tracer
from torch_gcd._triton.launch import Launch

# From the gradient of each result, that of each source or None.
Formula = Callable[[list[torch.Tensor]], Sequence[Any]]


def attach(tracer: Tracer, results: list[Value], sources: list[Value]) -> Call:
    """Adds a call whose results equal `results`. It still needs its backward."""
    if not daemon_takes_backwards():
        raise NotDirect("gradients", f"the daemon is too old to be told that of {tracer.node.name}")
    if not all(value.native for value in (*results, *sources)):
        raise NotDirect("gradients", f"{tracer.node.name} passes one outside the plan")
    if any(overlaps_itself(value.fake) for value in results):
        raise NotDirect(
            "aliasing", f"{tracer.node.name} gives a tensor whose elements share memory"
        )
    twins: list[Value | None] = []
    for value in results:
        with tracer.unrecorded():
            twin = tracer.define(value.fake.detach())
        twin.history.tracked = True
        twins.append(twin)
    tracer.graph.parameters = tracer.parameters
    tracer.graph.calls.append(Call(ATTACH, (results, sources, []), {}, twins, [], tracer.node))
    tracer.graph.calls[-1].region = tracer.region
    return tracer.graph.calls[-1]


def note_copies(tracer: Tracer, first: int, attached: list[Value], results: Any) -> None:
    """An attached result is a tensor of its own, though in eager it may share memory with an
    operand or with another of the `results`. They come from the calls from `first` on."""
    made = {value for call in tracer.graph.calls[first:] for value in call.results}
    roots = [value.root() for value in values_in(results)]
    for root in (value.root() for value in attached):
        if root not in made or sum(other.storage == root.storage for other in roots) > 1:
            tracer.copies.note(root)


def _fit(gradient: Any, source: Value) -> Any:
    """As autograd's engine does."""
    if gradient is None:
        return None
    if gradient.layout != torch.strided:
        raise NotDirect("gradients", "one is sparse")
    if list(map(str, gradient.shape)) != list(map(str, source.sizes)):
        gradient = gradient.sum_to_size(source.sizes)
    return gradient.to(source.fake.device, source.fake.dtype)


def _captured_by(backward: Backward) -> list[Value]:
    """The values of forward that it uses."""
    made = {value for call in backward.calls for value in call.results}
    arguments = [(call.args, call.kwargs) for call in backward.calls[1:]]
    used = dict.fromkeys(values_in((arguments, backward.gradients)))
    return [value for value in used if value not in made]


def record_backward(tracer: Tracer, call: Call, formula: Formula) -> None:
    """`call` is from attach(). The formula's ops must reach the dispatcher."""
    results, sources, _ = call.args
    with tracer.recording_apart() as calls:
        with tracer.unrecorded():
            incoming = [tracer.define(torch.empty_like(value.fake)) for value in results]
        calls.append(Call(BACKWARD, (results,), {}, list(incoming), [], call.node))
        given = formula([value.fake for value in incoming])
        if any(data_dependent_symbols(n) for g in given if g is not None for n in g.shape):
            raise NeedsCut(call.node, "has a gradient whose size depends on data")
        gradients = [tracer.value(_fit(*pair)) for pair in zip(given, sources, strict=True)]
    made = {value for inner in calls for value in inner.results}
    written = written_roots([inner for inner in calls if not isinstance(inner.op, Launch)])
    if not written.isdisjoint(incoming):
        warn_once(WRITTEN_GRADIENT)
        raise NotDirect("aliasing", f"{call.node.name}'s backward writes to its incoming gradient")
    if not written <= made:
        raise NotDirect("aliasing", f"{call.node.name}'s backward writes to a tensor of forward")
    targets = dict.fromkeys(target.root() for inner in calls for target in inner.writes)
    backward = Backward(calls, gradients, [owner for owner in targets if owner not in made])
    if backward.scratch:
        move_to_copies(backward, tracer.graph.calls)
    captured = _captured_by(backward)
    for value in values_in((call.args, gradients)):
        value.used = True
    for value in captured:
        if not value.native:
            tracer.copies.note(value)  # backward must find it unchanged
    call.args, call.backward = (results, sources, captured), backward
