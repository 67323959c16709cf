"""Calls a compiled graph: passes its inputs, runs its opaque steps and builds its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torch_gcd import _daemon, _native, _private, _sizes, _stats, _text
from torch_gcd._errors import GcdError
from torch_gcd._graph import Graph, Value, is_size, leaves, map_leaves

_INPUT, _VIEW_OF_INPUT, _VIEW_OF_OUTPUT = 1, 2, 3  # Output.Kind in artifact.proto


class NotRun(GcdError):
    """These arguments do not suit the compiled graph. Nothing has been run or changed."""


class _Frame:
    """What one call holds outside the plan."""

    def __init__(self) -> None:
        self.foreign: dict[int, Any] = {}
        self.symbols: dict[str, Any] = {}
        self.tensors: Any = None  # iterators over what the plan has just supplied
        self.sizes: Any = None


@dataclass
class _Source:
    """Stands in a tree of arguments or outputs for a leaf that each call must supply."""

    read: Callable[[_Frame], Any]


@dataclass
class _Keep:
    """What to remember of the leaf at `position`: itself under `slot`, and some of its numbers."""

    position: int
    slot: int | None
    symbols: list[tuple[str, int]]


@dataclass
class _Step:
    op: Callable[..., Any]
    arguments: Any
    keeps: list[_Keep]
    taken: list[int]


def _fill(tree: Any, frame: _Frame) -> Any:
    return map_leaves(lambda leaf: leaf.read(frame) if isinstance(leaf, _Source) else leaf, tree)


def _remember(keeps: list[_Keep], values: Sequence[Any], frame: _Frame) -> None:
    for keep in keeps:
        if keep.slot is not None:
            frame.foreign[keep.slot] = values[keep.position]
        numbers = _sizes.numbers_in(values[keep.position]) if keep.symbols else ()
        frame.symbols.update((name, numbers[position]) for name, position in keep.symbols)


class _Linker:
    """Turns recorded values into the means of finding the real ones. Nothing fake outlives it."""

    def __init__(self) -> None:
        self.slots: dict[Value, int] = {}
        self.keepers: dict[str, tuple[_Keep, int]] = {}

    def keeps(self, values: Sequence[Value | None]) -> list[_Keep]:
        keeps = []
        for position, value in enumerate(values):
            if value and (value.symbols or not value.native):
                slot = None if value.native else self.slots.setdefault(value, len(self.slots))
                keeps.append(_Keep(position, slot, []))
                for name, number in value.symbols:
                    self.keepers.setdefault(name, (keeps[-1], number))
        return keeps

    def expression(self, expression: sympy.Expr) -> _Source:
        for name in sorted(symbol.name for symbol in expression.free_symbols):
            if name not in self.keepers:
                raise GcdError(f"no input or result gives the size {name} its value")
            keep, number = self.keepers[name]
            if (name, number) not in keep.symbols:
                keep.symbols.append((name, number))
        evaluate = _private.evaluator(expression)
        return _Source(lambda frame: evaluate(frame.symbols))

    def leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Value) and leaf.native:
            return _Source(lambda frame: next(frame.tensors))
        if isinstance(leaf, Value):
            slot = self.slots[leaf]
            return _Source(lambda frame: frame.foreign[slot])
        if is_size(leaf):
            return _Source(lambda frame: next(frame.sizes))
        if isinstance(leaf, _private.Symbolic):
            number = self.expression(_private.expression_of(leaf))
            kind = float if isinstance(leaf, torch.SymFloat) else None
            return _Source(lambda frame: kind(number.read(frame))) if kind else number
        return leaf


class Runner:
    def __init__(self, graph: Graph, tracked: Sequence[bool] = ()) -> None:
        """`tracked` says, for each leaf of the outputs, whether eager's requires a gradient."""
        with _stats.timed("record"):
            text = _text.write(graph)
        self._program, summary = _daemon.compile_graph(graph, text)
        self.summary = summary
        self._constants = [tensor for _, tensor in graph.constants]
        given = graph.inputs + [value for value, _ in graph.constants]
        self._tensors = [position for position, value in enumerate(given) if value.native]
        self._mutated = summary["mutated"]
        self._calls_pytorch = bool(summary["library"] or summary["opaque"])

        linker = _Linker()
        keeps = linker.keeps(given)
        self._scalars = [linker.expression(scalar) for scalar in text.scalars]
        self._steps: dict[int, _Step] = {}
        for position, _ in summary["opaque"]:
            call = graph.calls[position]
            arguments = map_leaves(linker.leaf, (call.args, call.kwargs))
            self._steps[position] = _Step(
                call.op, arguments, linker.keeps(call.results), text.taken[position]
            )
        outputs = list(leaves(graph.outputs))
        self._outputs = map_leaves(linker.leaf, graph.outputs)
        foreign = {linker.slots[v] for v in given if v.used and not v.native}
        self._keeps = [keep for keep in keeps if keep.symbols or keep.slot in foreign]

        supplied = [i for i, leaf in enumerate(outputs) if _text.is_operand(leaf)]
        self._tracked = [i < len(tracked) and tracked[i] for i in supplied]
        self._twins = _first_occurrences([outputs[i] for i in supplied])
        self._is_plain = all(map(_text.is_operand, graph.outputs))

    def _step(self, frame: _Frame, position: int, capsules: list[Any], sizes: list[int]) -> Any:
        step = self._steps[position]
        frame.tensors, frame.sizes = iter(_private.from_capsules(capsules)), iter(sizes)
        args, kwargs = _fill(step.arguments, frame)
        with torch.no_grad():
            results = list(leaves(step.op(*args, **kwargs)))
        _remember(step.keeps, results, frame)
        return _private.to_capsules([results[i].resolve_neg() for i in step.taken])

    def _run(self, frame: _Frame, inputs: list[Any]) -> list[Any]:
        def step(position: int, capsules: list[Any], sizes: list[int]) -> Any:
            return self._step(frame, position, capsules, sizes)

        try:
            # The graph has autocast's casts already.
            if self._calls_pytorch and _private.is_any_autocast_enabled():
                with _private.without_autocast():
                    return _native.run(self._program, inputs, step)
            return _native.run(self._program, inputs, step)
        except _native.Error as error:
            message, code, _, began = error.args
            if code == _native.ERROR_MEMORY:
                raise torch.OutOfMemoryError(f"gcd: {message}") from None
            raise (GcdError if began else NotRun)(message) from None

    def _output(self, made: Any, tensors: list[torch.Tensor], results: list[Any]) -> Any:
        position = len(results)
        if self._twins[position] < position:
            return results[self._twins[position]]
        if not isinstance(made, tuple):
            return made if isinstance(made, int) else _private.from_capsules([made])[0]
        kind, number, sizes, strides, offset = made
        base = results[number] if kind == _VIEW_OF_OUTPUT else tensors[number]
        if kind == _INPUT:
            return base
        with torch.no_grad():
            base = base.detach() if base.requires_grad and not self._tracked[position] else base
            return base.as_strided(sizes, strides, base.storage_offset() + offset)

    def __call__(self, args: Sequence[Any]) -> Any:
        given = [*args, *self._constants] if self._constants else args
        tensors = [given[position] for position in self._tensors]
        frame = _Frame()
        _remember(self._keeps, given, frame)
        scalars = [scalar.read(frame) for scalar in self._scalars]
        outputs = self._run(frame, _private.to_capsules(tensors) + scalars)
        if self._mutated:
            torch.autograd.graph.increment_version([tensors[i] for i in self._mutated])

        results: list[Any] = []
        for made in outputs:
            results.append(self._output(made, tensors, results))
        if self._is_plain:
            return results
        frame.tensors = frame.sizes = iter(results)
        return _fill(self._outputs, frame)


def _first_occurrences(items: list[Any]) -> list[int]:
    first: dict[int, int] = {}
    return [first.setdefault(id(item), position) for position, item in enumerate(items)]
