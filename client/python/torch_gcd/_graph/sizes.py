"""Symbolic sizes: how a graph's text spells them, and how a call finds their values."""

import functools
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from torch_gcd._private.symbols import (
    SIZE_FUNCTIONS,
    SIZE_OPERATORS,
    Symbolic,
    bounds_of,
    data_dependent_symbols,
    expression_of,
)

_LARGEST = 2**63 - 1


class SizeWriter:
    """Names symbols by first use, so that the text does not depend on PyTorch's names for them."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self.symbols: dict[tuple[sympy.Expr, bool], str] = {}  # True for the bits of a float

    def write(self, size: Any) -> str:
        if isinstance(size, int):
            return str(size)
        return self._write(expression_of(size), size)

    def write_real(self, real: torch.SymFloat) -> str:
        key = expression_of(real), True
        if key not in self.symbols:
            name = self.symbols[key] = f"s{len(self.symbols)}"
            self.declarations.append(f"symbol {name} from {-_LARGEST - 1}")
        return self.symbols[key]

    def write_all(self, sizes: tuple[Any, ...]) -> str:
        return ", ".join(map(self.write, sizes))

    def _write(self, part: sympy.Expr, size: torch.SymInt) -> str:
        if part.is_Integer:
            return str(part)
        operator = "+" if part.is_Add else "*" if part.is_Mul else None
        operands = part.args
        if part.is_Pow and part.exp.is_Integer and 0 < part.exp < 16:
            operator, operands = "*", (part.base,) * int(part.exp)
        for kind, spelling in SIZE_OPERATORS.items():
            operator = spelling if isinstance(part, kind) else operator
        function = SIZE_FUNCTIONS.get(type(part))
        if not (operator or function) or not all(operand.is_integer for operand in operands):
            return self._symbol(part, size)
        texts = [self._write(operand, size) for operand in operands]
        if function:
            return functools.reduce(lambda a, b: f"{function}({a}, {b})", texts)
        return f"({f' {operator} '.join(texts)})"

    def _symbol(self, part: sympy.Expr, size: torch.SymInt) -> str:
        """What the text form cannot spell becomes a symbol too, and each call works it out."""
        if (part, False) not in self.symbols:
            name = self.symbols[part, False] = f"s{len(self.symbols)}"
            lower, upper = bounds_of(size, part)
            lower = -_LARGEST - 1 if lower is None else max(lower, -_LARGEST - 1)
            limit = "" if upper is None or upper >= _LARGEST - 1 else f" to {upper}"
            self.declarations.append(f"symbol {name} from {lower}{limit}")
        return self.symbols[part, False]


def numbers_in(value: Any) -> tuple[Any, ...]:
    """The numbers that a value shows. A real value and its fake show theirs in the same order."""
    if not isinstance(value, torch.Tensor):
        return (value,)
    if value.layout != torch.strided:
        return tuple(value.shape)
    return (*value.shape, *value.stride(), value.storage_offset())


def symbols_in(fake: Any) -> Iterator[tuple[str, int]]:
    """Each symbol that is one of the value's numbers, with its position among them."""
    for position, number in enumerate(numbers_in(fake)):
        if isinstance(number, Symbolic):
            expression = expression_of(number)
            if expression.is_Symbol:
                yield expression.name, position


def number_in(given: Any) -> Any:
    """Dynamo passes some numbers in tensors."""
    return given.item() if isinstance(given, torch.Tensor) else given


def is_size(leaf: Any) -> bool:
    """Whether it is a symbolic integer that a plan can work out."""
    return isinstance(leaf, torch.SymInt) and not data_dependent_symbols(leaf)
