"""What a call needs besides the plan: how to find foreign values and sizes, and opaque steps.

All of it can be pickled, and nothing fake outlives the linker.
"""

import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torch_gcd import _private, _sizes
from torch_gcd._errors import GcdError
from torch_gcd._graph import Call, Value, is_size, leaves, map_leaves


class Frame:
    """What one call holds outside the plan."""

    def __init__(self) -> None:
        self.foreign: dict[int, Any] = {}
        self.symbols: dict[str, Any] = {}
        self.tensors: Any = None  # iterators over what the plan has just supplied
        self.sizes: Any = None


class Source:
    """Stands in a tree of arguments or outputs for a leaf that each call must supply."""

    def read(self, frame: Frame) -> Any:
        raise NotImplementedError


class _Tensor(Source):
    def read(self, frame: Frame) -> Any:
        return next(frame.tensors)


class _Size(Source):
    def read(self, frame: Frame) -> Any:
        return next(frame.sizes)


@dataclass
class _Foreign(Source):
    slot: int

    def read(self, frame: Frame) -> Any:
        return frame.foreign[self.slot]


@dataclass
class _Number(Source):
    code: str
    is_float: bool

    def read(self, frame: Frame) -> Any:
        number = _private.evaluate(self.code, frame.symbols)
        return float(number) if self.is_float else number


@dataclass
class _Bits(Source):
    number: Source

    def read(self, frame: Frame) -> Any:
        return struct.unpack("q", struct.pack("d", self.number.read(frame)))[0]


@dataclass
class Keep:
    """What to remember of the leaf at `position`: itself under `slot`, and some of its numbers."""

    position: int
    slot: int | None
    symbols: list[tuple[str, int]]


def fill(tree: Any, frame: Frame) -> Any:
    return map_leaves(lambda leaf: leaf.read(frame) if isinstance(leaf, Source) else leaf, tree)


def remember(keeps: list[Keep], values: Sequence[Any], frame: Frame) -> None:
    for keep in keeps:
        if keep.slot is not None:
            frame.foreign[keep.slot] = values[keep.position]
        numbers = _sizes.numbers_in(values[keep.position]) if keep.symbols else ()
        frame.symbols.update((name, numbers[position]) for name, position in keep.symbols)


@dataclass
class Step:
    op: Callable[..., Any]
    arguments: Any
    keeps: list[Keep]
    taken: list[int]

    def run(self, frame: Frame, capsules: list[Any], sizes: list[int]) -> Any:
        frame.tensors, frame.sizes = iter(_private.from_capsules(capsules)), iter(sizes)
        args, kwargs = fill(self.arguments, frame)
        with torch.no_grad():
            results = list(leaves(self.op(*args, **kwargs)))
        remember(self.keeps, results, frame)
        return _private.to_capsules([results[i].resolve_neg() for i in self.taken])

    def __reduce__(self) -> tuple[Any, ...]:
        op = str(self.op) if isinstance(self.op, _private.OpOverload) else self.op
        return _unpickle_step, (op, self.arguments, self.keeps, self.taken)


def _unpickle_step(op: Any, *rest: Any) -> Step:
    return Step(operator.attrgetter(op)(torch.ops) if isinstance(op, str) else op, *rest)


class Linker:
    """Turns recorded values into the means of finding the real ones."""

    def __init__(self, numbers: dict[str, int]) -> None:
        self.numbers = numbers
        self.used_numbers: dict[str, int] = {}
        self.slots: dict[Value, int] = {}
        self.keepers: dict[str, tuple[Keep, int]] = {}

    def keeps(self, values: Sequence[Value | None]) -> list[Keep]:
        keeps = []
        for position, value in enumerate(values):
            if value and (value.symbols or not value.native):
                slot = None if value.native else self.slots.setdefault(value, len(self.slots))
                keeps.append(Keep(position, slot, []))
                for name, number in value.symbols:
                    self.keepers.setdefault(name, (keeps[-1], number))
        return keeps

    def expression(self, expression: sympy.Expr, is_float: bool = False) -> Source:
        for name in sorted(symbol.name for symbol in expression.free_symbols):
            if name in self.numbers:
                self.used_numbers[name] = self.numbers[name]
                continue
            if name not in self.keepers:
                raise GcdError(f"no input or result gives the size {name} its value")
            keep, number = self.keepers[name]
            if (name, number) not in keep.symbols:
                keep.symbols.append((name, number))
        return _Number(_private.code_of(expression), is_float)

    def scalar(self, expression: sympy.Expr, is_float: bool) -> Source:
        number = self.expression(expression, is_float)
        return _Bits(number) if is_float else number

    def leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            return _Tensor() if leaf.native else _Foreign(self.slots[leaf])
        if is_size(leaf):
            return _Size()
        if isinstance(leaf, _private.Symbolic):
            return self.expression(_private.expression_of(leaf), isinstance(leaf, torch.SymFloat))
        return leaf

    def step(self, call: Call, taken: list[int]) -> Step:
        arguments = map_leaves(self.leaf, (call.args, call.kwargs))
        return Step(call.op, arguments, self.keeps(call.results), taken)
