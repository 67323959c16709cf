"""Reads the nodes of Dynamo's graph."""

import operator
from typing import Any

import torch

from torch_gcd._graph.schemas import name_of_op
from torch_gcd._graph.trees import leaves
from torch_gcd._settings import named_target

aten = torch.ops.aten
_DROPOUTS = (torch.nn.functional.dropout, torch.dropout, aten.dropout, aten.dropout.default)


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def itself(tensor: torch.Tensor) -> torch.Tensor:
    """Stands for an op that gives its operand in eager, though its example is a copy."""
    return tensor


def name_of(node: torch.fx.Node) -> str:
    """Of the function, method or op that the node calls."""
    return str(node.target) if node.op == "call_method" else name_of_op(node.target)


def argument(node: torch.fx.Node, position: int, *names: str, default: Any = None) -> Any:
    named = (node.kwargs[name] for name in names if name in node.kwargs)
    return node.args[position] if position < len(node.args) else next(named, default)


def is_idle_dropout(node: torch.fx.Node) -> bool:
    if node.target not in _DROPOUTS:
        return False
    trains = example(argument(node, 2, "train", "training", default=True))
    return not trains or bool(example(argument(node, 1, "p", default=0.5)) == 0)


def outputs_of(graph: torch.fx.Graph) -> list[Any]:
    return list(leaves(graph.output_node().args[0]))


def is_tensor(node: Any) -> bool:
    return isinstance(node, torch.fx.Node) and torch.is_tensor(example(node))


def attributes(module: torch.fx.GraphModule) -> dict[torch.fx.Node, torch.Tensor]:
    """The tensors that the graph holds and does not take, such as an optimizer's."""
    found = {
        n: operator.attrgetter(n.target)(module) for n in module.graph.find_nodes(op="get_attr")
    }
    return {node: value for node, value in found.items() if isinstance(value, torch.Tensor)}


def device_of(graph: torch.fx.Graph) -> torch.device | None:
    """The graph's first GPU. Tensors on any other device are left to PyTorch."""
    for node in graph.nodes:
        for leaf in leaves([example(node), node.meta.get("val")]):
            if isinstance(leaf, torch.Tensor) and leaf.device.type == "cuda":
                return leaf.device
    return torch.device("cpu") if named_target() == "emu" else None
