"""Compiles a graph that has cuts, piece by piece."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torch_gcd import _stats
from torch_gcd._assembly import or_uncompiled
from torch_gcd._dynamo.aliases import owner_of, source_of, written_owners
from torch_gcd._dynamo.cuts import NeedsCut, close_autocast_at_cuts, is_cut, split_at_cuts
from torch_gcd._dynamo.higher_order import bodies_of
from torch_gcd._dynamo.nodes import attributes, example, is_tensor
from torch_gcd._errors import NotDirect
from torch_gcd._graph.graph import Graph, values_in
from torch_gcd._graph.origins import origin_of
from torch_gcd._graph.sizes import numbers_in, symbols_in
from torch_gcd._graph.strides import dims_from_outermost
from torch_gcd._graph.trees import leaves, map_leaves
from torch_gcd._pipeline import Compilation
from torch_gcd._private.dynamo import COND
from torch_gcd._private.fakes import Rehearsal
from torch_gcd._private.symbols import (
    Symbolic,
    code_of,
    data_dependent_symbols,
    expression_of,
    given_symbols,
    is_unbacked,
)
from torch_gcd._private.tensors import storage_of, version_of
from torch_gcd._record.admission import admit
from torch_gcd._run.pieces import Branches, Piece, in_order
from torch_gcd._run.scope import Keep
from torch_gcd._settings import log

Module = torch.fx.GraphModule
Node = torch.fx.Node


def compile_direct(
    module: Module, inputs: Sequence[Any], compilation: Compilation
) -> Callable[..., Any]:
    """Raises NotDirect if the graph must take the other route."""
    while True:
        try:
            return _compile_at_known_cuts(module, inputs, compilation)
        except NeedsCut as need:
            if not need.cut(module.graph):
                raise


def _compile_at_known_cuts(
    module: Module, inputs: Sequence[Any], compilation: Compilation
) -> Callable[..., Any]:
    if not any(map(is_cut, module.graph.nodes)):
        return compilation.direct(module, inputs)[0]
    admit(module, inputs, with_cuts=True)
    if attributes(module):
        raise NotDirect("data_dependent", "the graph holds a tensor that is not an input")
    close_autocast_at_cuts(module)
    rehearsal = Rehearsal(module, inputs)
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return _Cutter(module, rehearsal, compilation).compile()
    except NotDirect:
        given_symbols(rehearsal.shapes).clear()
        raise


def _names_in(value: Any) -> set[str]:
    numbers = (n for n in numbers_in(value) if isinstance(n, Symbolic))
    return {symbol.name for n in numbers for symbol in expression_of(n).free_symbols}


def _order_of(fake: Any) -> list[int] | None:
    if not (torch.is_tensor(fake) and fake.layout == torch.strided and fake.dim() > 1):
        return None
    order = dims_from_outermost(fake)
    return order + [d for d in range(fake.dim()) if d not in order]


def _as_traced(results: Any, orders: list[Any]) -> Any:
    remaining = iter(orders)
    return map_leaves(lambda x: in_order(x, next(remaining)), results)


def _guarded(
    graph: Graph, count: int, compiled: Callable[..., Any], eager: Callable[..., Any]
) -> Callable[..., Any]:
    """The first `count` of the graph's inputs are the piece's arguments."""
    values = values_in((graph.inputs, [call.results for call in graph.all_calls()]))
    sizes = {code_of(expression_of(n)) for value in values for n in value.sizes if is_unbacked(n)}
    keeps = [Keep(i, None, x.symbols) for i, x in enumerate(graph.inputs[:count]) if x.symbols]
    return Piece(compiled, eager, keeps, f"min(2, {', '.join(sizes)})") if sizes else compiled


class _Cutter:
    """Builds a graph that has the cuts, and a call in place of each piece."""

    def __init__(self, module: Module, rehearsal: Rehearsal, compilation: Compilation) -> None:
        self.module, self.rehearsal, self.compilation = module, rehearsal, compilation
        self.outer, self.written = torch.fx.Graph(), written_owners(module.graph)
        self.twins: dict[Node, Node] = {}
        self.as_made: dict[Node, Node] = {}  # a cut's result, before it gets its traced strides
        self.witnesses: dict[str, Node] = {}  # by symbol, a node whose value shows it

    def compile(self) -> Callable[..., Any]:
        for node in self.module.graph.find_nodes(op="placeholder"):
            self.define(node, self.outer.placeholder(node.name))
        for part in split_at_cuts(self.module.graph):
            if isinstance(part, list):
                self.add_piece(part)
            else:
                self.add_node(part)
        self.outer.node_copy(self.module.graph.output_node(), self.returned)
        return Module(torch.nn.Module(), self.outer).forward

    def returned(self, node: Node) -> Node:
        is_idle = all(u.op == "output" or isinstance(example(u), Symbolic) for u in node.users)
        return self.as_made[node] if is_idle and node in self.as_made else self.twins[node]

    def define(self, node: Node, twin: Node) -> None:
        self.twins[node], value = twin, self.rehearsal.values[node]
        for name, _ in symbols_in(value):
            self.witnesses.setdefault(name, node)

    def rehearse(self, node: Node) -> None:
        try:
            for step in (*(x for x in node.all_input_nodes if x.op == "get_attr"), node):
                self.rehearsal.run(step)
        except RuntimeError as error:
            raise NotDirect("data_dependent", f"{node.name} fails on fakes: {error}") from error

    def call(self, function: Callable[..., Any], *args: Any) -> Node:
        return self.outer.call_function(lambda *given: function(*given), args)

    def add_node(self, node: Node) -> None:
        self.rehearse(node)
        results = list(leaves(self.rehearsal.values[node]))
        if node.target is COND:
            twin = self.add_cond(node, [getattr(y, "requires_grad", False) for y in results])
        else:
            twin = self.outer.node_copy(node, self.twins.__getitem__)
        if is_cut(node):
            _stats.add("opaque_steps")
            log.info(
                "gcd: PyTorch runs %s (%s): the graph is cut there", node.name, origin_of(node)
            )
            numbers = (n for result in results for n in numbers_in(result))
            given_symbols(self.rehearsal.shapes).update(*map(data_dependent_symbols, numbers))
            if not source_of(node) and any(orders := list(map(_order_of, results))):
                self.as_made[node] = twin
                twin = self.call(functools.partial(_as_traced, orders=orders), twin)
        elif node.target is operator.getitem and node.args[0] in self.as_made:
            self.as_made[node] = self.outer.node_copy(node, (self.twins | self.as_made).__getitem__)
        self.define(node, twin)

    def add_cond(self, node: Any, tracked: list[bool]) -> Node:
        condition, _, _, operands = node.args
        fakes = list(torch.fx.node.map_arg(operands, self.rehearsal.snapshot))
        overwritten = self.overwritten(operands, node.users)
        if_true, if_false = (self.compile_piece(b, fakes, overwritten) for b in bodies_of(node))
        given = torch.fx.node.map_arg((condition, operands), self.twins.__getitem__)
        return self.call(Branches(if_true, if_false, tracked), *given)

    def overwritten(self, operands: Iterable[Any], results: Iterable[Node]) -> list[int] | None:
        """A piece may save those where eager saves something else, so it must save copies."""

        def is_written(node: Any) -> bool:
            return is_tensor(node) and owner_of(node) in self.written

        positions = [position for position, node in enumerate(operands) if is_written(node)]
        return positions if positions or any(map(is_written, results)) else None

    def operands_of(self, nodes: list[Node]) -> list[Node]:
        """With those that give the others' symbols their values."""
        found = {x: None for node in nodes for x in node.all_input_nodes if x in self.twins}
        values = [self.rehearsal.values[x] for x in found]
        if any(isinstance(value, tuple | list) for value in values):
            raise NotDirect("data_dependent", f"a tuple is used after the cut at {nodes[0].name}")
        shown = {name for value in values for name, _ in symbols_in(value)}
        for name in sorted(set().union(*map(_names_in, values)) - shown):
            if name not in self.witnesses:
                raise NotDirect("data_dependent", f"nothing shows the value of {name}")
            found[self.witnesses[name]] = None
        return list(found)

    def add_piece(self, nodes: list[Node]) -> None:
        inside, operands, values = set(nodes), self.operands_of(nodes), self.rehearsal.values
        results = [node for node in nodes if not inside.issuperset(node.users)]
        fakes, had_grad = list(map(self.rehearsal.snapshot, operands)), torch.is_grad_enabled()
        tensors = [(x, version_of(x)) for x in map(values.get, operands) if torch.is_tensor(x)]
        sharers = Counter(storage_of(x) for x, _ in tensors)
        for node in nodes:
            self.rehearse(node)
        if any(version_of(x) > version and sharers[storage_of(x)] > 1 for x, version in tensors):
            raise NotDirect("aliasing", "a piece writes to an input that overlaps another")
        with torch.set_grad_enabled(had_grad):
            module = self.extract(nodes, operands, results)
            piece = self.compile_piece(module, fakes, self.overwritten(operands, results))
        twin = self.call(piece, *map(self.twins.__getitem__, operands))
        for position, node in enumerate(results):
            self.define(node, self.outer.call_method("__getitem__", (twin, position)))

    def extract(self, nodes: list[Node], operands: list[Node], results: list[Node]) -> Module:
        graph, copies = torch.fx.Graph(), dict[Node, Node]()
        for node in operands:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["example_value"] = example(node)
        for node in nodes:
            copies[node] = graph.node_copy(node, lambda x: copies.get(x) or graph.node_copy(x))
        for node in results:
            copies[node].meta["example_value"] = self.rehearsal.snapshot(node)
        graph.output(tuple(map(copies.__getitem__, results)))
        return Module(self.module, graph)

    def compile_piece(
        self, module: Module, fakes: list[Any], overwritten: list[int] | None
    ) -> Callable[..., Any]:
        """Once an earlier piece has run, it is too late for the whole graph to run uncompiled."""
        if any(map(is_cut, module.graph.nodes)):
            if overwritten is not None and torch.is_grad_enabled():
                raise NotDirect("aliasing", "a branch with cuts may save a tensor that is written")
            return compile_direct(module, fakes, self.compilation)
        varies = any(is_unbacked(n) for fake in fakes for n in numbers_in(fake))
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        compiled, graph = self.compilation.for_piece(names, varies, overwritten).direct(
            module, fakes
        )
        return _guarded(graph, len(fakes), or_uncompiled(compiled, module.forward), module.forward)
