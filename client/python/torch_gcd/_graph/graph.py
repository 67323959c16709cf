"""A graph as both routes record it.

A *native* value is a tensor that a plan can hold. Any other is *foreign*: it is on another device,
or of another dtype or layout, or of a size that depends on data, or no tensor at all. Foreign
values stay in Python, and the calls that touch them are opaque steps.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_gcd import _daemon, _native
from torch_gcd._graph.schemas import SCATTERS, by_name, name_of_op, written_arguments
from torch_gcd._graph.sizes import is_size, numbers_in, symbols_in
from torch_gcd._graph.strides import overlaps_itself, span_of
from torch_gcd._graph.trees import leaves, map_leaves
from torch_gcd._private.ops import OpOverload
from torch_gcd._private.subclasses import Wrapping, is_wrapper
from torch_gcd._private.symbols import (
    Symbolic,
    data_dependent_symbols,
    expression_of,
    symbol_held_by,
)
from torch_gcd._private.tensors import storage_of

DTYPES = {getattr(torch, name): word for name, word in _native.DTYPES}
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_BY_STORAGE_OFFSET = (
    torch.ops.aten.as_strided_copy.default,
    torch.ops.aten.as_strided_scatter.default,
)
# PyTorch traces their indices as floats, even for an empty input, whose sizes depend on nothing.
_MISTRACED = (torch.ops.aten.unique_dim.default, torch.ops.aten.unique_consecutive.default)


class Tracking(enum.Enum):
    """What autograd knows of one of eager's outputs."""

    NOTHING = enum.auto()
    FLAG = enum.auto()  # it requires a gradient and passes none on, as a view made under no_grad
    HISTORY = enum.auto()

    @staticmethod
    def of(example: Any) -> "Tracking":
        if not getattr(example, "requires_grad", False):
            return Tracking.NOTHING
        return Tracking.HISTORY if example.grad_fn else Tracking.FLAG


@dataclass
class History:
    """What a tensor shares with those of its views that autograd knows of."""

    tracked: bool = False  # it may require a gradient


@dataclass(eq=False)
class Value:
    fake: Any
    native: bool
    # As they were when the value was made: a fake tensor can be reshaped in place.
    sizes: tuple[Any, ...] = ()
    strides: tuple[Any, ...] = ()
    offset: Any = 0
    storage: int | None = None
    symbols: list[tuple[str, int]] = field(default_factory=list)
    base: "Value | None" = None  # the argument that it is a view of
    used: bool = False
    history: History = field(default_factory=History)

    def root(self) -> "Value":
        value = self
        while value.base:
            value = value.base
        return value


@dataclass(eq=False)
class Call:
    op: Callable[..., Any]
    args: tuple[Any, ...]  # with a Value for each tensor
    kwargs: dict[str, Any]  # in the schema's order
    results: list[Value | None]  # one for each leaf of what the op returns; None if it is not new
    writes: list[Value]
    node: torch.fx.Node  # for people
    opaque: bool = False
    copies: bool = False  # its results are views in PyTorch, and must be tensors of their own here
    no_grad: bool = False
    region: int = 0  # to recompute
    kept: bool = False  # though it lies in a region
    backward: "Backward | None" = None  # if the op is ATTACH


@dataclass(eq=False)
class Backward:
    """How the results of an ATTACH pass their gradients on. That call's arguments are the tensors
    that its results equal, the sources, and all of forward's values that these calls use."""

    calls: list[Call]  # the first is a BACKWARD, whose results are the incoming gradients
    gradients: list[Value | None]  # one for each source
    scratch: list[Value] = field(default_factory=list)  # forward's, which its kernels write to


@dataclass(frozen=True)
class Marker:
    """An op of the text form that PyTorch does not have."""

    name: str

    def __str__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError(self.name)


@dataclass
class Edges:
    """How a graph's inputs and outputs differ from those of Dynamo's. The first three follow
    Dynamo's inputs, in this order."""

    held: list[torch.Tensor] = field(default_factory=list)
    inner: list[tuple[int, str]] = field(default_factory=list)  # a wrapper's position, and a path
    uploads: list[int] = field(default_factory=list)  # CPU inputs, to be copied to the device
    # A None stands in the place of each output that is a wrapper. Their parts come last.
    wrappings: dict[int, Wrapping] = field(default_factory=dict)
    parts: int = 0
    final_grad_mode: bool | None = None  # if the graph changes it


BACKWARD, ATTACH = Marker("gcd.backward"), Marker("gcd.attach")


def is_held(dtype: torch.dtype) -> bool:
    """Whether a plan can hold it. A daemon of release 0.1.0 has no float8."""
    return "aten._scaled_mm" in _daemon.op_table() if dtype in FLOAT8 else dtype in DTYPES


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Value)]


def written_roots(calls: list[Call]) -> set[Value]:
    return {target.root() for call in calls for target in call.writes}


def _at_offset(name: str, tensor: torch.Tensor, place: int, *rest: Any) -> Any:
    """Calls the op on a copy that lies at that place in its storage."""
    *_, sizes, strides, offset = rest
    span = span_of(tensor.shape, tensor.stride())
    storage = tensor.new_empty(max(place + span, offset + span_of(sizes, strides)))
    storage[place : place + span] = tensor.as_strided([span], [1])
    return getattr(torch, name)(storage.as_strided(tensor.shape, tensor.stride(), place), *rest)


def _arguments_at_offset(op: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """A plan's tensors do not lie in their storages as eager's do."""
    named = by_name(op, args, kwargs)
    given, offset = named.pop("self"), named.pop("storage_offset", None)
    operand = given if name_of_op(op) in SCATTERS else given.root()
    offset = given.offset if offset is None else offset
    return name_of_op(op), operand, operand.offset, *named.values(), offset


def _has_data_dependent_size(fake: Any) -> bool:
    return isinstance(fake, torch.Tensor) and any(map(data_dependent_symbols, numbers_in(fake)))


class Graph:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inputs: list[Value] = []
        self.constants: list[tuple[Value, torch.Tensor]] = []
        self.calls: list[Call] = []
        self.outputs: Any = ()
        self.numbers: dict[str, int] = {}  # by symbol, the input that is or holds its value
        self.parameters: list[Value] = []  # the inputs that the daemon is to differentiate by
        self.tracking: list[Tracking] | None = None  # of the outputs' leaves, if eager's is known
        self.edges = Edges()
        self.is_backward = False  # AOTAutograd's backward is a graph too

    def all_calls(self) -> list[Call]:
        """With each backward's. The daemon numbers them in this order."""
        groups = ((*call.backward.calls, call) if call.backward else (call,) for call in self.calls)
        return [call for group in groups for call in group]

    def is_native(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.device == self.device
            and is_held(tensor.dtype)
            and tensor.layout == torch.strided
            and tensor.dim() <= _native.MAX_RANK
            and not (tensor.is_nested or tensor.is_neg() or is_wrapper(tensor))
            and not _has_data_dependent_size(tensor)
        )

    def new_value(self, fake: Any, is_trusted: bool = True) -> Value:
        is_tensor = isinstance(fake, torch.Tensor)
        value = Value(fake, is_tensor and is_trusted and self.is_native(fake))
        value.symbols = list(symbols_in(fake))
        if is_tensor:
            value.storage = storage_of(fake)
        if value.native:
            value.sizes, value.strides = tuple(fake.shape), fake.stride()
            value.offset = fake.storage_offset()
        return value

    def can_evaluate(self, number: Any) -> bool:
        """Whether a call knows the number before its first step."""
        return all(symbol.name in self.numbers for symbol in data_dependent_symbols(number))

    def add_input(self, fake: Any) -> Value:
        if name := symbol_held_by(fake):
            self.numbers[name] = len(self.inputs)
        self.inputs.append(self.new_value(fake))
        return self.inputs[-1]

    def add_constant(self, tensor: torch.Tensor) -> Value:
        self.constants.append((self.new_value(tensor), tensor))
        return self.constants[-1][0]

    def _depends_on_offset(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Of a tensor that the plan makes. An input lies where it does in eager."""
        if op not in _BY_STORAGE_OFFSET or not args[0].native or args[0].root() in self.inputs:
            return False
        is_given = by_name(op, args, kwargs).get("storage_offset") is not None
        return is_given or name_of_op(op) not in SCATTERS

    def add_call(
        self, op: Callable[..., Any], args: Any, kwargs: Any, result: Any, node: torch.fx.Node
    ) -> Any:
        """Returns the result with a Value for each tensor."""
        writes: list[Value] = []
        overlaps = name_of_op(op) in SCATTERS and overlaps_itself(result)
        if self._depends_on_offset(op, args, kwargs):
            op, args, kwargs = _at_offset, _arguments_at_offset(op, args, kwargs), {}
        if isinstance(op, OpOverload):
            named = by_name(op, args, kwargs)
            kwargs = {name: named[name] for name in named if name in kwargs}
            writes = values_in(written_arguments(op, named))
        operands = values_in((args, kwargs))
        for operand in operands:
            operand.used = True
        call = Call(op, tuple(args), dict(kwargs), [], writes, node, opaque=overlaps)
        self.calls.append(call)
        # Where one result's size depends on data, PyTorch can trace the others' types wrongly.
        is_trusted = op not in _MISTRACED and not any(map(_has_data_dependent_size, leaves(result)))

        def take(fake: Any) -> Any:
            if not isinstance(fake, torch.Tensor):
                # A number is known by its symbols. The call is kept, since it may give them values.
                is_new = isinstance(fake, Symbolic) and not is_size(fake)
                call.results.append(self.new_value(fake) if is_new else None)
                return fake
            value = self.new_value(fake, is_trusted)
            for target in writes:
                if target.fake is fake or _is_same_view(target, value):
                    call.results.append(None)
                    return target
            value.base = next((o for o in operands if _shares_storage(o, value)), None)
            call.results.append(value)
            return value

        return map_leaves(take, result)

    def finish(self, outputs: Any) -> None:
        self.outputs = outputs
        for value in values_in(outputs):
            value.used = True


def _shares_storage(a: Value, b: Value) -> bool:
    return a.storage is not None and a.storage == b.storage


def _is_same_view(a: Value, b: Value) -> bool:
    def geometry(value: Value) -> list[Any]:
        return [expression_of(n) for n in (*value.sizes, *value.strides, value.offset)]

    return a.native and b.native and _shares_storage(a, b) and geometry(a) == geometry(b)


def is_operand(leaf: Any) -> bool:
    """Whether the plan supplies it."""
    return leaf.native if isinstance(leaf, Value) else is_size(leaf)
