"""Has PyTorch run a recorded graph, op by op."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_gcd._graph.graph import Backward, Call, Graph, Value, values_in
from torch_gcd._graph.sizes import number_in, numbers_in
from torch_gcd._graph.strides import copy_of
from torch_gcd._graph.trees import leaves, map_leaves
from torch_gcd._private.modes import without_autocast
from torch_gcd._private.symbols import Symbolic, code_of, evaluate_code, expression_of


class EagerRun:
    """One run."""

    def __init__(self, graph: Graph, args: Sequence[Any]) -> None:
        self.graph = graph
        self.real: dict[Value, Any] = dict(graph.constants)
        self.symbols = {name: number_in(args[position]) for name, position in graph.numbers.items()}
        self.bind(graph.inputs, args)

    def bind(self, values: Sequence[Value | None], results: Sequence[Any]) -> None:
        for value, result in zip(values, results, strict=True):
            if value:
                self.real[value] = result
                self.symbols.update((name, numbers_in(result)[at]) for name, at in value.symbols)

    def read(self, leaf: Any) -> Any:
        if isinstance(leaf, Symbolic):
            number = evaluate_code(code_of(expression_of(leaf)), self.symbols)
            return float(number) if isinstance(leaf, torch.SymFloat) else number
        return self.real[leaf] if isinstance(leaf, Value) else leaf

    def apply(self, call: Call) -> Any:
        operands, named = map_leaves(self.read, (call.args, call.kwargs))
        return call.op(*operands, **named)

    def step(self, call: Call) -> None:
        with without_autocast(), torch.set_grad_enabled(not call.no_grad):
            results = list(leaves(self._attach(call) if call.backward else self.apply(call)))
        self.bind(call.results, results[: len(call.results)])

    def _attach(self, call: Call) -> Any:
        """Later calls may write to what the backward uses, so it gets copies."""
        results, sources, _ = map_leaves(self.read, call.args)
        later = copy.copy(self)
        later.real = {v: map_leaves(copy_of, self.real[v]) for v in call.args[2]}
        return _Attached.apply(later, call.backward, results, *sources)

    def finish(self, first: int = 0) -> Any:
        """Runs the calls from that position on, and holds no value past its last use."""
        calls = self.graph.calls[first:]
        last_uses = {v: call for call in calls for v in values_in((call.args, call.kwargs))}
        kept = set(values_in(self.graph.outputs))
        for call in calls:
            self.step(call)
            for value in values_in((call.args, call.kwargs)):
                if last_uses[value] is call and value not in kept:
                    self.real.pop(value, None)
        return map_leaves(self.read, self.graph.outputs)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: EagerRun, backward: Backward, results: Any, *sources: Any) -> Any:
        ctx.run, ctx.recorded = run, backward
        return tuple(map(copy_of, results))

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor) -> Any:
        run, (opening, *calls) = ctx.run, ctx.recorded.calls
        for value, gradient in zip(opening.results, incoming, strict=True):
            sizes, strides = map_leaves(run.read, (value.sizes, value.strides))
            run.real[value] = gradient.new_empty_strided(sizes, strides).copy_(gradient)
        for call in calls:
            run.step(call)
        return None, None, None, *map(run.read, ctx.recorded.gradients)


def run_eagerly(graph: Graph) -> Callable[[Sequence[Any]], Any]:
    return lambda args: EagerRun(graph, args).finish()
