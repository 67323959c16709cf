"""A graph as both routes record it.

A *native* value is a tensor that a plan can hold. Any other is *foreign*: it is on another device,
or of another dtype or layout, or of a size that depends on data, or no tensor at all. Foreign
values stay in Python, and the calls that touch them are opaque steps.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_gcd import _private, _sizes

MAX_RANK = 12
DTYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}

# Their schemas do not say that they update running statistics, and these arguments do.
_NORMS = ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
_RUNNING_STATISTICS = ("running_mean", "running_var")
# PyTorch traces their indices as floats, even for an empty input, whose sizes depend on nothing.
_MISTRACED = (torch.ops.aten.unique_dim.default, torch.ops.aten.unique_consecutive.default)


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
    no_grad: bool = False
    region: int = 0  # to recompute


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [map_leaves(function, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return function(tree)


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Value)]


def by_name(op: _private.OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    names = [argument.name for argument in _private.arguments_of(op)]
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: given[name] for name in names if name in given}


def _written(op: _private.OpOverload, named: dict[str, Any]) -> list[Value]:
    names = [a.name for a in _private.arguments_of(op) if a.alias_info and a.alias_info.is_write]
    if op.overloadpacket.__name__ in _NORMS and named.get("training"):
        names += _RUNNING_STATISTICS
    return values_in([named.get(name) for name in names])


def _has_data_dependent_size(fake: Any) -> bool:
    numbers = _sizes.numbers_in(fake) if isinstance(fake, torch.Tensor) else ()
    return any(
        _private.is_data_dependent(_private.expression_of(n))
        for n in numbers
        if not isinstance(n, int)
    )


class Graph:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inputs: list[Value] = []
        self.constants: list[tuple[Value, torch.Tensor]] = []
        self.calls: list[Call] = []
        self.outputs: Any = ()
        self.numbers: dict[str, int] = {}  # by symbol, the input that is or holds its value
        self.parameters: list[Value] = []  # the inputs that the daemon is to differentiate by

    def _is_native(self, tensor: torch.Tensor) -> bool:
        return (
            tensor.device == self.device
            and tensor.dtype in DTYPES
            and tensor.layout == torch.strided
            and tensor.dim() <= MAX_RANK
            and not (tensor.is_nested or tensor.is_neg())
            and not _has_data_dependent_size(tensor)
        )

    def _value(self, fake: Any, is_trusted: bool = True) -> Value:
        is_tensor = isinstance(fake, torch.Tensor)
        value = Value(fake, is_tensor and is_trusted and self._is_native(fake))
        value.symbols = list(_sizes.symbols_in(fake))
        if is_tensor:
            value.storage = _private.storage_of(fake)
        if value.native:
            value.sizes, value.strides = tuple(fake.shape), fake.stride()
            value.offset = fake.storage_offset()
        return value

    def can_evaluate(self, number: Any) -> bool:
        """Whether a call knows the number before its first step."""
        symbols = _private.expression_of(number).free_symbols
        return all(
            symbol.name in self.numbers or not _private.is_data_dependent(symbol)
            for symbol in symbols
        )

    def add_input(self, fake: Any) -> Value:
        if name := _private.symbol_held_by(fake):
            self.numbers[name] = len(self.inputs)
        self.inputs.append(self._value(fake))
        return self.inputs[-1]

    def add_constant(self, tensor: torch.Tensor) -> Value:
        self.constants.append((self._value(tensor), tensor))
        return self.constants[-1][0]

    def add_call(
        self, op: Callable[..., Any], args: Any, kwargs: Any, result: Any, node: torch.fx.Node
    ) -> Any:
        """Returns the result with a Value for each tensor."""
        writes: list[Value] = []
        if isinstance(op, _private.OpOverload):
            named = by_name(op, args, kwargs)
            kwargs = {name: named[name] for name in named if name in kwargs}
            writes = _written(op, named)
        operands = values_in((args, kwargs))
        for operand in operands:
            operand.used = True
        call = Call(op, tuple(args), dict(kwargs), [], writes, node)
        self.calls.append(call)
        # Where one result's size depends on data, PyTorch can trace the others' types wrongly.
        is_trusted = op not in _MISTRACED and not any(map(_has_data_dependent_size, leaves(result)))

        def take(fake: Any) -> Any:
            if not isinstance(fake, torch.Tensor):
                # A number is known by its symbols. The call is kept, since it may give them values.
                is_new = isinstance(fake, _private.Symbolic) and not is_size(fake)
                call.results.append(self._value(fake) if is_new else None)
                return fake
            value = self._value(fake, is_trusted)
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


def is_size(leaf: Any) -> bool:
    """Whether it is a symbolic integer that a plan can work out."""
    return isinstance(leaf, torch.SymInt) and not _private.is_data_dependent(
        _private.expression_of(leaf)
    )


def _shares_storage(a: Value, b: Value) -> bool:
    return a.storage is not None and a.storage == b.storage


def _is_same_view(a: Value, b: Value) -> bool:
    def geometry(value: Value) -> list[Any]:
        return [_private.expression_of(n) for n in (*value.sizes, *value.strides, value.offset)]

    return a.native and b.native and _shares_storage(a, b) and geometry(a) == geometry(b)
