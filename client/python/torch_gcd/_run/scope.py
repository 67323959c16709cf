"""What a call needs besides the plan: foreign values, sizes and opaque steps. All of it can be
pickled."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd._graph.sizes import numbers_in
from torch_gcd._graph.strides import copy_of
from torch_gcd._graph.trees import leaves, map_leaves
from torch_gcd._private.ops import OpOverload
from torch_gcd._private.symbols import evaluate_code
from torch_gcd._private.tensors import from_capsules, to_capsules


class Scope:
    """What one call holds outside the plan."""

    def __init__(self) -> None:
        self.foreign: dict[int, Any] = {}
        self.symbols: dict[str, Any] = {}
        self.tensors: Any = None  # iterators over what the plan has just supplied
        self.sizes: Any = None


class Leaf:
    """Stands in a tree of arguments or outputs for a leaf that each call must supply."""

    def read(self, scope: Scope) -> Any:
        raise NotImplementedError


class NextTensor(Leaf):
    def read(self, scope: Scope) -> Any:
        return next(scope.tensors)


class NextSize(Leaf):
    def read(self, scope: Scope) -> Any:
        return next(scope.sizes)


@dataclass
class Foreign(Leaf):
    slot: int

    def read(self, scope: Scope) -> Any:
        return scope.foreign[self.slot]


@dataclass
class Number(Leaf):
    code: str
    is_float: bool

    def read(self, scope: Scope) -> Any:
        number = evaluate_code(self.code, scope.symbols)
        return float(number) if self.is_float else number


@dataclass
class Bits(Leaf):
    number: Leaf

    def read(self, scope: Scope) -> Any:
        return struct.unpack("q", struct.pack("d", self.number.read(scope)))[0]


@dataclass
class Keep:
    """What to remember of the leaf at `position`: itself under `slot`, and some of its numbers."""

    position: int
    slot: int | None
    symbols: list[tuple[str, int]]


def fill(tree: Any, scope: Scope) -> Any:
    return map_leaves(lambda leaf: leaf.read(scope) if isinstance(leaf, Leaf) else leaf, tree)


def remember(keeps: list[Keep], values: Sequence[Any], scope: Scope) -> None:
    for keep in keeps:
        if keep.slot is not None:
            scope.foreign[keep.slot] = values[keep.position]
        numbers = numbers_in(values[keep.position]) if keep.symbols else ()
        scope.symbols.update((name, numbers[position]) for name, position in keep.symbols)


@dataclass
class OpaqueStep:
    op: Callable[..., Any]
    arguments: Any
    keeps: list[Keep]
    taken: list[int]
    copies: bool

    def bind(self, scope: Scope, capsules: list[Any], sizes: list[int]) -> Callable[[], Any]:
        scope.tensors, scope.sizes = iter(from_capsules(capsules)), iter(sizes)
        args, kwargs = fill(self.arguments, scope)
        return functools.partial(self.op, *args, **kwargs)

    def run(self, scope: Scope, capsules: list[Any], sizes: list[int]) -> Any:
        call = self.bind(scope, capsules, sizes)
        with torch.no_grad():
            results = list(leaves(call()))
            results = list(map(copy_of, results)) if self.copies else results
        remember(self.keeps, results, scope)
        return to_capsules([results[i].resolve_neg() for i in self.taken])

    def __reduce__(self) -> tuple[Any, ...]:
        op = str(self.op) if isinstance(self.op, OpOverload) else self.op
        return _unpickle_step, (op, self.arguments, self.keeps, self.taken, self.copies)


def _unpickle_step(op: Any, *rest: Any) -> OpaqueStep:
    return OpaqueStep(operator.attrgetter(op)(torch.ops) if isinstance(op, str) else op, *rest)
