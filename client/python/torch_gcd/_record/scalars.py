"""0-dimensional CPU tensors, which PyTorch lets arithmetic on a GPU take as operands.

A plan holds no CPU tensor, so the op gets a *twin* on the device in its place. A constant's twin is
filled in, an input's is uploaded at each call, and any other repeats the arithmetic that made it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_gcd._graph.graph import Call, Graph, Value, is_held, values_in
from torch_gcd._graph.rules import has_rule
from torch_gcd._graph.schemas import is_in_place
from torch_gcd._graph.trees import leaves, map_leaves
from torch_gcd._private.fakes import constant_of, new_scalar
from torch_gcd._private.ops import OpOverload

aten = torch.ops.aten


def _packets(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


# These take the scalar in float32 even if they round to 16 bits, as they do a Python number. Each
# has its form that is not in place.
_WIDENING = {
    getattr(aten, name + suffix).Tensor: getattr(aten, name).Tensor
    for name in ("add", "sub", "mul", "div")
    for suffix in ("", "_")
}
# These round it first, as they would a tensor on the device.
_ROUNDING = _packets(
    "eq ne lt le gt ge maximum minimum where logical_and logical_or bitwise_and bitwise_or "
    "_to_copy copy_ fill_ index_put_"
)
_FACTORIES = _packets("full scalar_tensor ones zeros _to_copy")
# Given integers, these may raise on the CPU and not on a GPU.
_PARTIAL = _packets("div floor_divide fmod remainder pow")


def _is_scalar(fake: Any) -> bool:
    is_plain = isinstance(fake, torch.Tensor) and fake.layout == torch.strided
    return is_plain and fake.device.type == "cpu" and not fake.dim() and is_held(fake.dtype)


def _is_arithmetic(call: Call) -> bool:
    """Whether it only makes a scalar on the CPU, as a kernel could."""
    op, (result, *others) = call.op, call.results or [None]
    if not result or result.native or not isinstance(op, OpOverload):
        return False
    is_compiled = has_rule(op) and (
        torch.Tag.pointwise in op.tags or op.overloadpacket in _FACTORIES
    )
    return (
        not (others or call.writes or call.opaque)
        and _is_scalar(result.fake)
        and (is_compiled or op is aten.detach.default)
        and (result.fake.is_floating_point() or op.overloadpacket not in _PARTIAL)
        and not any(operand.native for operand in values_in((call.args, call.kwargs)))
    )


class Scalars:
    """`values` is the dispatcher's, by the id of each fake tensor. `add_input` makes an input of
    the graph out of a fake. Ops that are run here must reach the dispatcher."""

    def __init__(
        self, graph: Graph, values: dict[int, Value], add_input: Callable[[torch.Tensor], None]
    ) -> None:
        self._graph, self._values, self._add_input = graph, values, add_input
        self._positions = {value: position for position, value in enumerate(graph.inputs)}
        self._makers: dict[Value, Call] = {}
        self._twins: dict[Value, torch.Tensor] = {}
        self._may_be_stale = False

    @contextmanager
    def apart(self) -> Iterator[None]:
        """No twin is shared with the calls outside."""
        outer, self._twins = self._twins, {}
        yield
        self._twins = outer

    def note(self, call: Call) -> None:
        """Inputs may share memory unawares, so a write to any CPU tensor may change any other."""
        self._may_be_stale |= not all(value.native for value in call.writes)
        if _is_arithmetic(call) and (result := call.results[0]):
            operands = values_in((call.args, call.kwargs))
            if all(self._has_twin(operand.fake) for operand in operands):
                self._makers[result] = call

    def _has_twin(self, fake: torch.Tensor) -> bool:
        """PyTorch takes any op's result on constants for a constant, even a custom op's. So one is
        trusted only if no call has seen it yet, or arithmetic has made it."""
        if not _is_scalar(fake) or fake.is_neg():
            return False
        if not (value := self._values.get(id(fake))):
            return constant_of(fake) is not None
        is_known = value in self._positions or value in self._makers
        return is_known and not (self._may_be_stale or value.history.tracked)

    def can_move(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the op runs on the device, and has CPU operands that all have twins."""
        device = self._graph.device
        if device.type == "cpu" or not (op in _WIDENING or op.overloadpacket in _ROUNDING):
            return False
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        away = [tensor for tensor in tensors if tensor.device != device]
        if op is aten._to_copy.default:
            runs_there = kwargs.get("device") in (device, torch.device(device.type))
        elif is_in_place(op):
            runs_there = args[0].device == device
        else:
            runs_there = len(away) < len(tensors)
        return runs_there and bool(away) and all(map(self._has_twin, away))

    def move(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        twins, named = map_leaves(self._twin, (args, kwargs))
        dtype = torch.result_type(*twins) if op in _WIDENING else None
        if dtype not in (torch.float16, torch.bfloat16):
            return op(*twins, **named)
        wide = [
            (twin.to(dtype) if twin is given else twin).float()
            for twin, given in zip(twins, args, strict=True)
        ]
        result = _WIDENING[op](*wide, **named).to(dtype)
        return result if op is _WIDENING[op] else args[0].copy_(result)

    def _twin(self, leaf: Any) -> Any:
        device = self._graph.device
        fake = leaf.fake if isinstance(leaf, Value) else leaf
        if isinstance(fake, torch.device):
            return device
        if not isinstance(fake, torch.Tensor) or fake.device == device:
            return fake
        if (number := constant_of(fake)) is not None:
            return torch.full((), number, dtype=fake.dtype, device=device)
        value = self._values[id(fake)]
        if value not in self._twins:
            self._twins[value] = (
                self._upload(value) if value in self._positions else self._redo(value)
            )
        return self._twins[value]

    def _upload(self, value: Value) -> torch.Tensor:
        twin = new_scalar(value.fake, self._graph.device)
        self._add_input(twin)
        self._graph.edges.uploads.append(self._positions[value])
        return twin

    def _redo(self, value: Value) -> Any:
        call = self._makers[value]
        assert isinstance(call.op, OpOverload)
        args, kwargs = map_leaves(self._twin, (call.args, call.kwargs))
        if call.op.overloadpacket in _FACTORIES:
            kwargs["device"] = self._graph.device
        return call.op(*args, **kwargs)


def drop_unused_arithmetic(graph: Graph) -> None:
    """Of the CPU's, which its twin has replaced. Each call would be an opaque step."""
    if not any(map(_is_arithmetic, graph.calls)):
        return
    needed, kept = set(values_in(graph.outputs)), []
    for call in reversed(graph.calls):
        if call.results and call.results[0] not in needed and _is_arithmetic(call):
            continue
        needed.update(values_in((call.args, call.kwargs)))
        kept.append(call)
    graph.calls[:] = reversed(kept)
