"""Remembers the fake results of single ops, for the nodes that the memo cannot repeat whole, such
as hidden calls. PyTorch remembers them too, but takes three times as long to give one."""

from typing import Any

import torch

from torch_gcd._graph.graph import Graph, Value
from torch_gcd._private.fakes import fake_like, is_only_a_type
from torch_gcd._private.ops import OpOverload


def _look(tree: Any, operands: list[Value]) -> Any:
    if isinstance(tree, list | tuple):
        return tuple([_look(branch, operands) for branch in tree])
    if not isinstance(tree, Value):
        return repr(tree)
    operands.append(tree)
    return tree.native and (tree.fake.dtype, tree.sizes, tree.strides, tree.offset)


def _is_fixed(value: Value) -> bool:
    """Though the inputs' sizes are, another may be a number that an earlier piece has read."""
    numbers = (*value.sizes, *value.strides, value.offset)
    return value.native and is_only_a_type(value.fake) and all(type(n) is int for n in numbers)


class Results:
    """For the ops that have rules, in a graph whose inputs have fixed sizes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Any, Value] = {}

    def of(self, op: OpOverload, args: Any, kwargs: Any, recorded: Any) -> Any:
        """`recorded` are the same arguments, with a Value for each tensor."""
        operands: list[Value] = []
        key = op, _look(recorded, operands), torch.get_default_dtype()
        if not (operands and all(map(_is_fixed, operands))):
            return op(*args, **kwargs)
        if known := self._known.get(key):
            sharer = args[0] if op.is_view else None
            return fake_like(known.fake, known.sizes, known.strides, known.offset, sharer)
        result = op(*args, **kwargs)
        if is_only_a_type(result) and result is not args[0]:
            value = self._graph.new_value(result)
            if _is_fixed(value) and op.is_view == any(x.storage == value.storage for x in operands):
                self._known[key] = value
        return result
