"""Turns one of AOTAutograd's graphs into gcd's, with no need to run it."""

import operator
from typing import Any

import torch

from torch_gcd import _stats
from torch_gcd._dynamo.limits import NEW_STORAGE
from torch_gcd._errors import GcdError
from torch_gcd._graph.collectives import arrange_collectives
from torch_gcd._graph.graph import Call, Graph, Value
from torch_gcd._graph.rules import Rules, Way, has_rule, warn_of_ignored_kernel
from torch_gcd._graph.schemas import name_of_op
from torch_gcd._private.ops import OpOverload
from torch_gcd._private.symbols import Symbolic

aten = torch.ops.aten


def detach_views(call: Call, graph: Graph) -> bool:
    """Has PyTorch make the call's views. These graphs write to no view, so a copy will do too, and
    is needed where the plan could otherwise overwrite or return the memory unawares."""
    views = [result for result in call.results if result and result.base]
    call.copies = any(view.native or view.root() in graph.inputs for view in views)
    for view in views:
        view.base = None
    call.opaque |= bool(views)
    return bool(views)


def _is_arithmetic(node: torch.fx.Node) -> bool:
    """Whether it works out a number from sizes, which the number's symbols say just as well."""
    is_number = isinstance(node.meta.get("val"), Symbolic | int | float)
    return is_number and (
        not isinstance(node.target, OpOverload) or node.target.__name__.startswith("sym_")
    )


def _add_call(graph: Graph, node: torch.fx.Node, args: Any, kwargs: Any, rules: Rules) -> Any:
    assert callable(node.target)
    if "val" not in node.meta and node.users:
        raise GcdError(f"nothing is known of the result of {node.name}")
    op = node.target
    if name_of_op(op) in ("set_", "resize_storage_bytes_"):
        raise GcdError(NEW_STORAGE)
    if op is torch.ops.prims.convert_element_type.default:
        op, args, kwargs = aten._to_copy.default, args[:1], {"dtype": args[1]}
    if name_of_op(op) == "triton_kernel_wrapper_functional":
        # Later releases would read each view from its base, whose memory it may no longer share.
        kwargs = {name: given for name, given in kwargs.items() if name != "tensor_bases"}
    results = graph.add_call(op, args, kwargs, node.meta.get("val"), node)
    call = graph.calls[-1]
    if isinstance(node.target, OpOverload) and has_rule(node.target):
        call.opaque |= rules.lookup(node.target, node).way is Way.PYTORCH
        warn_of_ignored_kernel(call, graph.device)
    crosses = any(r and r.base and not (r.native and r.base.native) for r in call.results)
    reaches_into_input = node.target is aten.as_strided.default and args[0].root() in graph.inputs
    if crosses or reaches_into_input or not isinstance(node.target, OpOverload):
        detach_views(call, graph)
    return results


@_stats.timed("record")
def translate_part(module: torch.fx.GraphModule, device: torch.device, rules: Rules) -> Graph:
    graph = Graph(device)
    results: dict[torch.fx.Node, Any] = {}
    for node in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
        if node.op == "placeholder":
            value = graph.add_input(fake := node.meta.get("val"))
            results[node] = fake if isinstance(fake, Symbolic) else value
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
            results[node] = _add_call(graph, node, args, kwargs, rules)
    arrange_collectives(graph)
    return graph
