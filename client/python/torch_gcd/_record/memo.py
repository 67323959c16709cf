"""Spares the recorder the layers that repeat. Running a node on fake tensors is slow, and a node
whose arguments look like an earlier one's makes the same calls."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd._graph.graph import ATTACH, Call, Graph, Value, values_in
from torch_gcd._graph.sizes import is_size, numbers_in
from torch_gcd._graph.trees import map_leaves
from torch_gcd._private.fakes import fake_like, is_only_a_type
from torch_gcd._private.symbols import expression_of
from torch_gcd._private.tensors import storage_of
from torch_gcd._triton.launch import Launch

_PLAIN = {int, float, bool, str, type(None), type(...)}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Unlike(Exception):
    """What the node does may depend on more than a key can say."""


@dataclass
class Visit:
    """A node that is about to run."""

    key: Any
    operands: list[Value]
    first_call: int


@dataclass
class _Template:
    operands: list[Value]
    calls: list[Call]
    result: Any  # with a Value for each tensor


class Memo:
    """`values` is the recorder's, by the id of each fake tensor. A symbolic size is known by its
    expression, and the guards that a node needs were added when it first ran."""

    def __init__(self, graph: Graph, values: dict[int, Value]) -> None:
        self._graph, self._values, self._inputs = graph, values, set(graph.inputs)
        self._templates: dict[Any, _Template] = {}

    def _plain_value(self, fake: Any) -> Value:
        value = self._values.get(id(fake))
        if not (value and value.native and value.fake is fake and is_only_a_type(fake)):
            raise _Unlike
        return value

    def _look(self, tree: Any, operands: list[Value]) -> Any:
        if isinstance(tree, list | tuple):
            return (isinstance(tree, list), *[self._look(branch, operands) for branch in tree])
        if type(tree) in _PLAIN:
            return repr(tree)
        if is_size(tree):
            return expression_of(tree)
        if isinstance(tree, slice):
            return (slice, self._look((tree.start, tree.stop, tree.step), operands))
        if not isinstance(tree, torch.Tensor):
            raise _Unlike
        operands.append(value := self._plain_value(tree))
        sharers = [(other is value) + (other.storage == value.storage) for other in operands]
        geometry = tuple(n if type(n) is int else expression_of(n) for n in numbers_in(tree))
        facts = (tree.requires_grad, value.history.tracked, value.root() in self._inputs)
        return (tree.dtype, geometry, *facts, *sharers)

    def visit(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Visit | None:
        operands: list[Value] = []
        try:
            looks = self._look((args, tuple(kwargs.items())), operands)
        except _Unlike:
            return None
        kind = self._graph.device.type
        modes = (
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        )
        return Visit((target, looks, modes), operands, len(self._graph.calls)) if operands else None

    def learn(self, visit: Visit, result: Any) -> None:
        """It keeps a node that has used nothing but its arguments, and left their shapes alone."""
        calls = self._graph.calls[visit.first_call :]
        made = [value for call in calls for value in call.results if value]
        used = values_in([(call.args, call.kwargs) for call in calls])
        try:
            if not (
                type(result) in (list, tuple)
                or torch.is_tensor(result)
                or (calls and result is None)
            ):
                raise _Unlike
            result = None if result is None else map_leaves(self._plain_value, result)
            for value in (*visit.operands, *made):
                if self._plain_value(value.fake) is not value:
                    raise _Unlike
        except _Unlike:
            return
        is_plain = not any(
            call.op is ATTACH or isinstance(call.op, Launch) or call.copies for call in calls
        )
        if is_plain and {*used, *values_in(result)} <= {*visit.operands, *made}:
            self._templates[visit.key] = _Template(visit.operands, calls, result)

    def repeat(self, visit: Visit, node: torch.fx.Node) -> tuple[list[Call], Any] | None:
        """Adds the calls that the earlier node made, and gives them with the node's result."""
        if not (template := self._templates.get(visit.key)):
            return None
        twins = dict(zip(template.operands, visit.operands, strict=True))

        def twin(leaf: Any) -> Any:
            return twins[leaf] if isinstance(leaf, Value) else leaf

        calls = []
        for call in template.calls:
            args, kwargs = map_leaves(twin, (call.args, call.kwargs))
            for operand in values_in((args, kwargs)):
                operand.used = True
            for v in filter(None, call.results):
                twins[v] = Value(v.fake, True, v.sizes, v.strides, v.offset, base=twin(v.base))
            results, writes = list(map(twin, call.results)), list(map(twin, call.writes))
            calls.append(Call(call.op, args, kwargs, results, writes, node, call.opaque))
        self._graph.calls += calls

        # Only what the node returns needs a fake tensor of its own.
        storages = {
            old.storage: new.fake
            for old, new in zip(template.operands, visit.operands, strict=True)
        }
        for old in values_in(template.result):
            if (new := twins[old]).storage is None:
                new.fake = fake_like(
                    old.fake, old.sizes, old.strides, old.offset, storages.get(old.storage)
                )
                new.storage = storage_of(new.fake)
                storages[old.storage], self._values[id(new.fake)] = new.fake, new
        return calls, map_leaves(lambda v: v and twins[v].fake, template.result)
