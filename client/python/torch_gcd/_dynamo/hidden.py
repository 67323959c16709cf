"""The *hidden* calls of Dynamo's graph: those that run Python code which Dynamo has not read."""

import dataclasses
import types

import torch

from torch_gcd._dynamo.nodes import example, itself
from torch_gcd._graph.trees import leaves
from torch_gcd._private.dynamo import HIDING_FUNCTIONS
from torch_gcd._private.subclasses import is_wrapper


def makes_settings(node: torch.fx.Node) -> bool:
    """Whether it makes a named tuple or a dataclass of constants, for a hidden call to take."""
    kind = node.target
    is_record = isinstance(kind, type) and (
        issubclass(kind, tuple) or dataclasses.is_dataclass(kind)
    )
    return is_record and all(map(makes_settings, node.all_input_nodes))


def has_wrapper(node: torch.fx.Node) -> bool:
    """Among its operands and results. That subclass's own code then runs."""
    return any(map(is_wrapper, leaves(list(map(example, (node, *node.all_input_nodes))))))


def calls_unread_function(node: torch.fx.Node) -> bool:
    """A subclass's constructor, or a function that was allowed into the graph."""
    target = node.target
    if not any(map(torch.is_tensor, leaves(example(node)))):
        return False
    if not isinstance(target, types.FunctionType):
        return isinstance(target, type) and is_wrapper(example(node))
    is_known = str(target.__module__).partition(".")[0] == "torch" or target is itself
    return not is_known or target.__code__.co_name in HIDING_FUNCTIONS


def is_hidden(node: torch.fx.Node) -> bool:
    return node.op.startswith("call_") and (calls_unread_function(node) or has_wrapper(node))
