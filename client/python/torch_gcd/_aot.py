"""The route through AOTAutograd, which hands over forward and backward as graphs of plain ops."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_gcd import _daemon, _private, _stats
from torch_gcd._errors import GcdError, fall_back
from torch_gcd._graph import Call, Graph, Value
from torch_gcd._runner import NotRun, Runner

aten = torch.ops.aten


def _detach(call: Call) -> bool:
    """Has PyTorch make the call's views. These graphs write to no view, so a copy will do too."""
    views = [result for result in call.results if result and result.base]
    for view in views:
        view.base = None
    call.opaque |= bool(views)
    return bool(views)


def _is_arithmetic(node: torch.fx.Node) -> bool:
    """Whether it works out a number from sizes, which the number's symbols say just as well."""
    is_number = isinstance(node.meta.get("val"), _private.Symbolic | int | float)
    return is_number and (
        not isinstance(node.target, _private.OpOverload) or node.target.__name__.startswith("sym_")
    )


def _add_call(graph: Graph, node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
    assert callable(node.target)
    if "val" not in node.meta and node.users:
        raise GcdError(f"nothing is known of the result of {node.name}")
    results = graph.add_call(node.target, args, kwargs, node.meta.get("val"), node)
    call = graph.calls[-1]
    crosses = any(r and r.base and not (r.native and r.base.native) for r in call.results)
    reaches_into_input = node.target is aten.as_strided.default and args[0].root() in graph.inputs
    if crosses or reaches_into_input or not isinstance(node.target, _private.OpOverload):
        _detach(call)
    return results


def _translate(module: torch.fx.GraphModule, device: torch.device) -> Graph:
    graph = Graph(device)
    results: dict[torch.fx.Node, Any] = {}
    for node in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
        if node.op == "placeholder":
            value = graph.add_input(fake := node.meta.get("val"))
            results[node] = fake if isinstance(fake, _private.Symbolic) else value
        elif node.op == "get_attr":
            found = operator.attrgetter(node.target)(module)
            results[node] = graph.add_constant(found) if torch.is_tensor(found) else found
        elif node.op == "output":
            graph.finish(args[0])
        elif node.target is operator.getitem and not isinstance(args[0], Value):
            results[node] = args[0][args[1]]
        elif _is_arithmetic(node):
            results[node] = node.meta["val"]
        else:
            results[node] = _add_call(graph, node, args, kwargs)
    return graph


def _compile(module: torch.fx.GraphModule, device: torch.device) -> Runner:
    with _stats.timed("record"):
        graph = _translate(module, device)
    while True:
        try:
            return Runner(graph)
        except _daemon.Refused as refusal:
            if not _detach(graph.calls[refusal.call]):
                raise


def _extent(tensor: torch.Tensor) -> range:
    reach = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start = tensor.data_ptr()
    return range(start, start + (reach + 1) * tensor.element_size() if tensor.numel() else start)


def _refuse_overlap(args: Sequence[Any], mutated: list[int]) -> None:
    """AOTAutograd assumes that inputs which were apart when it traced them stay so."""
    sharers: dict[int | None, list[int]] = {}
    for position, arg in enumerate(args):
        if type(arg) in _private.PLAIN_TENSOR_TYPES and arg.layout == torch.strided:
            sharers.setdefault(_private.storage_of(arg), []).append(position)
    for group in sharers.values():
        for written in (position for position in group if len(group) > 1 and position in mutated):
            a = _extent(args[written])
            for other in group:
                b = _extent(args[other])
                if other != written and max(a.start, b.start) < min(a.stop, b.stop):
                    raise NotRun(
                        f"inputs {written} and {other} overlap, and the graph writes to one"
                    )


def compile_via_aot(
    module: torch.fx.GraphModule, inputs: Sequence[Any], device: torch.device
) -> Callable[..., Any]:
    mutated: list[int] = []
    is_forward = True

    def compile_part(part: torch.fx.GraphModule) -> Callable[[list[Any]], Any]:
        if is_forward:
            mutated.extend(_private.inputs_mutated_under_aot(len(inputs)))
        try:
            runner = _compile(part, device)
        except GcdError as error:
            if is_forward:
                raise
            fall_back(error)
            return lambda args: part(*args)

        def run(args: list[Any]) -> Any:
            try:
                return runner(args)
            except NotRun as error:
                fall_back(error)
                return part(*args)

        return run

    with _stats.timed("aot"):
        compiled = _private.through_aot(module, inputs, compile_part)
    is_forward = False
    if not mutated:
        return compiled

    def run_unless_overlapping(*args: Any) -> Any:
        _refuse_overlap(args, mutated)
        return compiled(*args)

    return run_unless_overlapping
