"""Symbolic numbers."""

import functools
import math
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
SIZE_OPERATORS = {FloorDiv: "//", Mod: "%", PythonMod: "%"}
SIZE_FUNCTIONS = {Max: "max", sympy.Max: "max", Min: "min", sympy.Min: "min"}


def expression_of(value: Any) -> sympy.Expr:
    return value.node.expr if isinstance(value, Symbolic) else sympy.Integer(value)


def symbol_held_by(fake: Any) -> str | None:
    """Dynamo passes a Python float that may change in a tensor, whose item() is a symbol. So is
    that of some integer tensors."""
    number = fake if isinstance(fake, torch.SymFloat) else getattr(fake, "item_memo", None)
    symbol = number.node.expr if isinstance(number, Symbolic) else None
    is_known = (
        symbol is not None and symbol.is_Symbol and symbol_is_type(symbol, (SymT.FLOAT, SymT.SIZE))
    )
    return str(symbol) if is_known else None


_given: WeakKeyDictionary[Any, set[sympy.Symbol]] = WeakKeyDictionary()  # by ShapeEnv


def given_symbols(shapes: Any) -> set[sympy.Symbol]:
    """Those that depend on data, but have their values before the graphs that use them begin."""
    return _given.setdefault(shapes, set())


def data_dependent_symbols(number: Any) -> set[sympy.Symbol]:
    """Those that a graph learns only as it runs."""
    if not isinstance(number, Symbolic):
        return set()
    kinds = (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT, SymT.FLOAT)
    found = {symbol for symbol in number.node.expr.free_symbols if symbol_is_type(symbol, kinds)}
    return found and found - given_symbols(number.node.shape_env)


def is_unbacked(number: Any) -> bool:
    """Whether it is an integer that depends on data, so that Dynamo has no guard on it."""
    symbols = number.node.expr.free_symbols if isinstance(number, torch.SymInt) else ()
    return any(symbol_is_type(symbol, SymT.UNBACKED_INT) for symbol in symbols)


def traced_value(number: int | torch.SymInt) -> int:
    """The value that it was traced with. One that depends on data is taken to be large."""
    if isinstance(number, int):
        return number
    node = number.node
    return int(
        node.hint if node.has_hint() else node.expr.subs(dict.fromkeys(node.expr.free_symbols, 64))
    )


def is_proven(condition: bool | torch.SymBool) -> bool:
    """It adds no guard."""
    return statically_known_true(condition)


def bounds_of(value: torch.SymInt, part: sympy.Expr) -> tuple[int | None, int | None]:
    """The range of a part of the value's expression. None is no bound."""
    known = value.node.shape_env.bound_sympy(part)
    lower, upper = (int(end) if end.is_Integer else None for end in (known.lower, known.upper))
    return lower, upper


def code_of(expression: sympy.Expr) -> str:
    return str(PythonPrinter().doprint(expression))


_compiled = functools.cache(functools.partial(compile, filename="<size>", mode="eval"))


def evaluate_code(code: str, symbols: dict[str, Any]) -> Any:
    return eval(_compiled(code), {"math": math, "torch": torch}, symbols)
