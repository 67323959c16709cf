"""What torch.export makes: its graph, and what that takes for granted of the sizes."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.utils import _pytree
from torch.utils._sympy.value_ranges import bound_sympy

from torch_gcd._private.dynamo import ENTER_AUTOCAST, EXIT_AUTOCAST
from torch_gcd._private.symbols import code_of, evaluate_code

aten = torch.ops.aten
unflatten = _pytree.tree_unflatten

_MOST_SIZES_TRIED = 2**16
# By op, the position of its body. An export has no gradients, so the grad mode changes nothing.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
# Types are static, and the rest are among the Assumptions.
_CHECKS = (
    aten._assert_tensor_metadata.default,
    aten._assert_scalar.default,
    aten.sym_constrain_range_for_size.default,
)


def _key_of(entry: Any) -> Any:
    return getattr(entry, fields(entry)[0].name)


def flatten(tree: Any) -> tuple[list[tuple[list[Any], Any]], Any]:
    """Each leaf behind the keys, indices and attributes that lead to it, and the structure."""
    found, structure = _pytree.tree_flatten_with_path(tree)
    return [(list(map(_key_of, path)), leaf) for path, leaf in found], structure


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    if isinstance(tree, slice):
        return slice(*map_tensors(function, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, torch.Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: map_tensors(function, branch) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_tensors(function, branch) for branch in tree)
    return tree


def _copy_calls(source: torch.fx.GraphModule, given: Sequence[Any], graph: torch.fx.Graph) -> Any:
    twins = dict(zip(source.graph.find_nodes(op="placeholder"), given, strict=True))
    for node in source.graph.nodes:
        args: Any = torch.fx.node.map_arg(node.args, twins.get)
        body = _REGIONS.get(getattr(node.target, "__name__", ""))
        if node.op == "get_attr":
            twins[node] = operator.attrgetter(node.target)(source)
        elif body:
            entry = graph.call_function(ENTER_AUTOCAST, args[:body]) if body > 1 else None
            twins[node] = _copy_calls(args[body], args[body + 1 :], graph)
            if entry:
                graph.call_function(EXIT_AUTOCAST, (entry,))
        elif node.target is operator.getitem and isinstance(args[0], tuple | list):
            twins[node] = args[0][args[1]]
        elif node.op == "call_function" and node.target not in _CHECKS:
            twins[node] = graph.node_copy(node, lambda x: None if x.op == "get_attr" else twins[x])
    return args[0]


def flat_graph(program: Any) -> tuple[torch.fx.GraphModule, list[torch.Tensor]]:
    """As Dynamo would give it. It takes the user's inputs, and then the tensors that come with it.
    A higher-order op that is no region is left without its bodies."""
    graph, held = torch.fx.Graph(), program.state_dict | program.constants
    targets = [spec.target for spec in program.graph_signature.input_specs]
    nodes = dict(zip(program.graph.find_nodes(op="placeholder"), targets, strict=True))
    inputs = [node for node in nodes if nodes[node] is None]
    weights = [node for node in nodes if nodes[node] is not None and node.users]
    twins = {node: graph.node_copy(node) for node in inputs + weights}
    graph.output(_copy_calls(program.graph_module, [twins.get(node) for node in nodes], graph))
    for node in graph.nodes:
        if node.meta.get("val") is not None:
            node.meta["example_value"] = node.meta["val"]
    return torch.fx.GraphModule(torch.nn.Module(), graph), [held[nodes[node]] for node in weights]


def _conditions(shapes: Any) -> list[sympy.Expr]:
    checks = itertools.chain.from_iterable(shapes.deferred_runtime_asserts.values())
    return [condition.expr for condition in (*shapes.guards, *checks)]


@dataclass
class Assumptions:
    """Of a trace, and of what is later done with its fakes. A call checks only the ranges."""

    shapes: Any
    ranges: dict[sympy.Symbol, Any]
    traced: dict[sympy.Expr, sympy.Expr]  # each condition, in the symbols that the inputs show

    @staticmethod
    def of(fakes: Sequence[torch.Tensor]) -> "Assumptions":
        mode = detect_fake_mode(fakes)
        if not (mode and (shapes := mode.shape_env)):
            return Assumptions(None, {}, {})
        shapes.frozen = False
        traced = {condition: shapes.replace(condition) for condition in _conditions(shapes)}
        return Assumptions(shapes, dict(shapes.var_to_range), traced)

    def find_unproven(self) -> sympy.Expr | None:
        conditions = (
            [self.traced.get(c, c) for c in _conditions(self.shapes)] if self.shapes else []
        )
        return next((c for c in conditions if not self._always_holds(c)), None)

    def _always_holds(self, condition: sympy.Expr) -> bool:
        if bound_sympy(condition, self.ranges).lower == sympy.true:
            return True
        ranges = {symbol.name: self.ranges[symbol] for symbol in condition.free_symbols}
        counts = [known.upper - known.lower + 1 for known in ranges.values()]
        if not all(n.is_Integer for n in counts) or math.prod(counts) > _MOST_SIZES_TRIED:
            return False
        code = code_of(condition)
        tried = itertools.product(*(range(r.lower, r.upper + 1) for r in ranges.values()))
        return all(evaluate_code(code, dict(zip(ranges, sizes, strict=True))) for sizes in tried)
