"""Where in a graph the gradients can come from."""

from collections import defaultdict

import torch

from torch_gcd._graph.graph import ATTACH, Graph, Value, values_in, written_roots


def gradient_origins(graph: Graph) -> dict[Value, int]:
    """For each value, a bit for each output or written input whose gradient may reach it."""
    origins, by_root = defaultdict[Value, int](int), defaultdict[Value, int](int)
    written = written_roots(graph.calls)
    ends = [*values_in(graph.outputs), *(x for x in graph.inputs if x in written)]

    def add(values: list[Value], bits: int) -> None:
        for value in (value for value in values if value.history.tracked):
            origins[value] |= bits
            by_root[value.root()] |= bits

    for position, end in enumerate(ends):
        add([end], 1 << position)
    for call in reversed(graph.calls):
        if call.no_grad or call.op is torch.ops.aten.detach.default:
            continue
        bits = 0
        for value in values_in(call.results):
            bits |= origins[value]
        for target in call.writes:
            bits |= by_root[target.root()]
        add(values_in(call.args[1] if call.op is ATTACH else (call.args, call.kwargs)), bits)
    return origins
