"""backend="gcd_pre_dispatch_eager": records a graph as the direct route does, and replays it in
PyTorch op by op. If this is right and gcd is wrong, the fault is the compiler's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_gcd import _private, _sizes
from torch_gcd._backend import choose_device
from torch_gcd._direct import record
from torch_gcd._graph import Graph, Value, leaves, map_leaves
from torch_gcd._rules import Rules


class _Replay:
    def __init__(self, graph: Graph, args: list[Any]) -> None:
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


def _replay(graph: Graph, args: list[Any]) -> Any:
    replay = _Replay(graph, args)
    for call in graph.calls:
        operands, named = map_leaves(replay.read, (call.args, call.kwargs))
        with _private.without_autocast(), torch.set_grad_enabled(not call.no_grad):
            replay.bind(call.results, list(leaves(call.op(*operands, **named))))
    return map_leaves(replay.read, graph.outputs)


def gcd_pre_dispatch_eager(
    module: torch.fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    device = choose_device(module) or torch.device("cpu")
    return record(module, inputs, device, Rules(), lambda graph: lambda args: _replay(graph, args))
