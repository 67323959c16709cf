"""Has PyTorch run a recorded graph, op by op: all of it, or what follows a compiled first part."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_gcd import _private, _sizes
from torch_gcd._graph import Call, Graph, Value, leaves, map_leaves, values_in


class Replay:
    """One run."""

    def __init__(self, graph: Graph, args: Sequence[Any]) -> None:
        self.graph = graph
        self.real: dict[Value, Any] = dict(graph.constants)
        self.symbols = {
            name: _sizes.number_in(args[position]) for name, position in graph.numbers.items()
        }
        self.bind(graph.inputs, args)

    def bind(self, values: Sequence[Value | None], results: Sequence[Any]) -> None:
        for value, result in zip(values, results, strict=True):
            if value:
                self.real[value] = result
                self.symbols.update(
                    (name, _sizes.numbers_in(result)[at]) for name, at in value.symbols
                )

    def read(self, leaf: Any) -> Any:
        if isinstance(leaf, _private.Symbolic):
            number = _private.evaluate(_private.code_of(_private.expression_of(leaf)), self.symbols)
            return float(number) if isinstance(leaf, torch.SymFloat) else number
        return self.real[leaf] if isinstance(leaf, Value) else leaf

    def apply(self, call: Call) -> Any:
        operands, named = map_leaves(self.read, (call.args, call.kwargs))
        return call.op(*operands, **named)

    def finish(self, first: int = 0) -> Any:
        """Runs the calls from that position on, and holds no value past its last use."""
        calls = self.graph.calls[first:]
        last_uses = {v: call for call in calls for v in values_in((call.args, call.kwargs))}
        kept = set(values_in(self.graph.outputs))
        for call in calls:
            with _private.without_autocast(), torch.set_grad_enabled(not call.no_grad):
                results = list(leaves(self.apply(call)))
            self.bind(call.results, results[: len(call.results)])
            for value in values_in((call.args, call.kwargs)):
                if last_uses[value] is call and value not in kept:
                    self.real.pop(value, None)
        return map_leaves(self.read, self.graph.outputs)


def replay(graph: Graph) -> Callable[[Sequence[Any]], Any]:
    return lambda args: Replay(graph, args).finish()


def first_calls(graph: Graph, count: int) -> Graph:
    """A graph of them alone. Its outputs are those of their results that are used later."""
    later = [(call.args, call.kwargs) for call in graph.calls[count:]]
    wanted = set(values_in([later, graph.outputs]))
    part = copy.copy(graph)
    part.calls = graph.calls[:count]
    part.outputs = [v for call in part.calls for v in call.results if v and v in wanted]
    return part


def after(
    graph: Graph, count: int, make_runner: Callable[[Graph], Callable[[Sequence[Any]], Any]]
) -> Callable[[Sequence[Any]], Any]:
    """Runs the first calls by what `make_runner` makes of them, and replays the rest."""
    part = first_calls(graph, count)
    runner = make_runner(part)

    def run(args: Sequence[Any]) -> Any:
        rest = Replay(graph, args)
        rest.bind(part.outputs, runner(args))
        return rest.finish(count)

    return run
