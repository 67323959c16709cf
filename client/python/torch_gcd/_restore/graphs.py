"""Dynamo's graphs, in a form that is quick to save and to load."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


@dataclass
class _Result:
    node: int


class _Node(NamedTuple):
    op: str
    target: Any
    arguments: Any


@dataclass
class SavedGraph:
    """It runs uncompiled. Few graphs ever must, so the module is made at the first call."""

    nodes: list[_Node]
    attributes: dict[str, Any]

    @staticmethod
    def of(module: torch.fx.GraphModule) -> "SavedGraph":
        results: dict[torch.fx.Node, Any]
        results = {node: _Result(i) for i, node in enumerate(module.graph.nodes)}
        nodes = [
            _Node(n.op, n.target, torch.fx.node.map_arg((n.args, n.kwargs), results.get))
            for n in results
        ]
        names = (node.target for node in nodes if node.op in ("get_attr", "call_module"))
        return SavedGraph(nodes, {name: operator.attrgetter(name)(module) for name in names})

    @functools.cached_property
    def module(self) -> torch.fx.GraphModule:
        graph, made = torch.fx.Graph(), list[torch.fx.Node]()

        def find(leaf: Any) -> Any:
            return made[leaf.node] if isinstance(leaf, _Result) else leaf

        for op, target, arguments in self.nodes:
            args, kwargs = torch.fx.node.map_aggregate(arguments, find)
            made.append(graph.create_node(op, target, args, kwargs, f"node{len(made)}"))
        attributes = {
            name: value.module if isinstance(value, SavedGraph) else value
            for name, value in self.attributes.items()
        }
        return torch.fx.GraphModule(attributes, graph)

    def __call__(self, *args: Any) -> Any:
        return self.module.forward(*args)


class Piece(torch.nn.Module):
    """One of the compiled parts into which Dynamo cuts a graph for DDP."""

    def __init__(self, function: Callable[..., Any], is_single: bool) -> None:
        super().__init__()
        self.function, self.is_single = function, is_single

    def forward(self, *args: Any) -> Any:
        results = self.function(*args)
        return results[0] if self.is_single else results
