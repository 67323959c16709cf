"""Joins a recorded graph to the plan that the daemon has made of it. Nothing fake outlives this."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from torch_gcd import _native
from torch_gcd._errors import GcdError, NotDirect
from torch_gcd._graph.graph import Call, Graph, Tracking, Value, is_operand
from torch_gcd._graph.sizes import is_size
from torch_gcd._graph.text import Text
from torch_gcd._graph.trees import leaves, map_leaves
from torch_gcd._private.symbols import Symbolic, code_of, expression_of
from torch_gcd._run.compiled import CompiledGraph
from torch_gcd._run.inputs import Inputs
from torch_gcd._run.outputs import Outputs
from torch_gcd._run.scope import Bits, Foreign, Keep, Leaf, NextSize, NextTensor, Number, OpaqueStep


def link(graph: Graph, text: Text, summary: "_native.Summary") -> CompiledGraph:
    linker = _Linker(graph.numbers)
    given = graph.inputs + [value for value, _ in graph.constants]
    keeps = linker.keeps(given)
    scalars = [linker.scalar(*scalar) for scalar in text.scalars]
    steps, late_slots = _link_steps(graph, text, summary, linker)
    outputs = _link_outputs(graph, summary, linker)

    # Only now is it known which of the inputs' numbers the rest needs.
    foreign = {linker.slots[value] for value in given if value.used and not value.native}
    tensors = [position for position, value in enumerate(given) if value.native]
    parameters = set(graph.parameters)
    inputs = Inputs(
        constants=[tensor for _, tensor in graph.constants],
        tensors=tensors,
        parameters=[i for i, position in enumerate(tensors) if given[position] in parameters],
        is_seeded=text.seeded,
        scalars=scalars,
        keeps=[keep for keep in keeps if keep.symbols or keep.slot in foreign],
        numbers=linker.used_numbers,
    )
    return CompiledGraph(
        text.source, graph.device, graph.is_backward, inputs, steps, outputs, late_slots
    )


def _link_steps(
    graph: Graph, text: Text, summary: "_native.Summary", linker: "_Linker"
) -> tuple[dict[int, OpaqueStep], list[int] | None]:
    """Other incoming gradients may bring another backward, so any call of one may be a step."""
    attached = [(call, call.backward) for call in graph.calls if call.backward]
    late = {call for _, backward in attached for call in backward.calls[1:]}
    opaque = {position for position, _ in summary["opaque"]}
    steps = {
        at: linker.step(call, text.taken[at])
        for at, call in enumerate(graph.all_calls())
        if at in opaque or call in late
    }
    slots = {linker.slots[v] for call, _ in attached for v in call.args[2] if not v.native}
    return steps, sorted(slots) if late else None


def _link_outputs(graph: Graph, summary: "_native.Summary", linker: "_Linker") -> Outputs:
    planned, values = summary["outputs"], list(leaves(graph.outputs))
    supplied = [i for i, leaf in enumerate(values) if is_operand(leaf)]
    tracking = [Tracking.HISTORY if grad else Tracking.NOTHING for _, grad, _ in planned]
    tracking = [graph.tracking[i] for i in supplied] if graph.tracking else tracking
    for (kind, grad, _), eager in zip(planned, tracking, strict=False):
        is_flag_lost = kind == _native.OUTPUT_FRESH and eager is Tracking.FLAG
        if kind != _native.OUTPUT_INPUT and (grad != (eager is Tracking.HISTORY) or is_flag_lost):
            raise NotDirect("mismatch", "eager differs on which outputs require a gradient")
    first: dict[int, int] = {}
    return Outputs(
        count=len(planned),
        differentiable=[
            i for i, (kind, grad, _) in enumerate(planned) if grad and kind == _native.OUTPUT_FRESH
        ],
        copies=[(i, target) for i, (_, _, target) in enumerate(planned) if target >= 0],
        tracking=tracking,
        twins=[first.setdefault(id(values[i]), position) for position, i in enumerate(supplied)],
        tree=None
        if all(map(is_operand, graph.outputs))
        else map_leaves(linker.leaf, graph.outputs),
    )


class _Linker:
    """Turns recorded values into the means of finding the real ones."""

    def __init__(self, numbers: dict[str, int]) -> None:
        self.numbers = numbers
        self.used_numbers: dict[str, int] = {}
        self.slots: dict[Value, int] = {}
        self.keepers: dict[str, tuple[Keep, int]] = {}

    def keeps(self, values: Sequence[Value | None]) -> list[Keep]:
        keeps = []
        for position, value in enumerate(values):
            if value and (value.symbols or not value.native):
                slot = None if value.native else self.slots.setdefault(value, len(self.slots))
                keeps.append(Keep(position, slot, []))
                for name, number in value.symbols:
                    self.keepers.setdefault(name, (keeps[-1], number))
        return keeps

    def expression(self, expression: sympy.Expr, is_float: bool = False) -> Leaf:
        for name in sorted(symbol.name for symbol in expression.free_symbols):
            if name in self.numbers:
                self.used_numbers[name] = self.numbers[name]
                continue
            if name not in self.keepers:
                raise GcdError(f"no input or result gives the size {name} its value")
            keep, number = self.keepers[name]
            if (name, number) not in keep.symbols:
                keep.symbols.append((name, number))
        return Number(code_of(expression), is_float)

    def scalar(self, expression: sympy.Expr, is_float: bool) -> Leaf:
        number = self.expression(expression, is_float)
        return Bits(number) if is_float else number

    def leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return NextTensor() if leaf.native else Foreign(self.slots[leaf])
        if is_size(leaf):
            return NextSize()
        if isinstance(leaf, Symbolic):
            return self.expression(expression_of(leaf), isinstance(leaf, torch.SymFloat))
        return leaf

    def step(self, call: Call, taken: list[int]) -> OpaqueStep:
        arguments = map_leaves(self.leaf, (call.args, call.kwargs))
        return OpaqueStep(call.op, arguments, self.keeps(call.results), taken, call.copies)
