"""Which of its arguments a Triton kernel may write to, as its source shows.

Each local name is followed with the parameters that it may point into. A pointer that goes anywhere
but to a load, or to a function that is known only to pass it on, counts as written. No branch is
ruled out, so the answer holds for all sizes and all configurations. PyTorch's own analysis compiles
the kernel for one of each, and takes far longer.
"""

import ast
import functools
import inspect
from typing import Any, NamedTuple

Origins = frozenset[str]
Locals = dict[str, Origins]
_NONE = Origins()

# Functions of triton.language, and methods of its values.
_READING = {"load", "load_tensor_descriptor", "static_assert", "static_print", "device_print"}
_PASSING = {
    *("advance", "make_block_ptr", "make_tensor_descriptor"),
    *("max_constancy", "max_contiguous", "multiple_of"),
    *("broadcast_to", "cast", "expand_dims", "permute", "reshape", "to", "trans", "where"),
}
_TYPES = {"dtype", "type", "shape"}


class _Effects(NamedTuple):
    written: Origins
    returned: Origins


def _merge(a: Locals, b: Locals) -> Locals:
    return {name: a.get(name, _NONE) | b.get(name, _NONE) for name in a | b}


class _Reader:
    def __init__(self, function: Any) -> None:
        self.function = function
        self.locals = {name: Origins([name]) for name in function.arg_names}
        self.written = self.returned = _NONE

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                self.assign(targets, self.origins(value))
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self.assign([target], self.origins(value))
            case ast.AugAssign(target=target):
                self.assign([target], self.origins(node))
            case ast.Return():
                self.returned |= self.origins(node)
            case ast.If(test=test):
                self.origins(test)
                self.locals = _merge(self.after(node.body), self.after(node.orelse))
            case ast.For() | ast.While():
                self.loop(node)
            case ast.Expr() | ast.Assert() | ast.Pass():
                self.origins(node)
            case _:
                self.written = Origins(self.function.arg_names)

    def after(self, statements: list[ast.stmt]) -> Locals:
        """What the names would hold if the statements ran."""
        before = dict(self.locals)
        self.block(statements)
        after, self.locals = self.locals, before
        return after

    def loop(self, node: ast.For | ast.While) -> None:
        start = (
            ast.Assign([node.target], node.iter)
            if isinstance(node, ast.For)
            else ast.Expr(node.test)
        )
        while (merged := _merge(self.locals, self.after([start, *node.body]))) != self.locals:
            self.locals = merged
        self.block(node.orelse)

    def assign(self, targets: list[ast.expr], origins: Origins) -> None:
        for target in targets:
            if isinstance(target, ast.Name):
                self.locals[target.id] = origins
            elif isinstance(target, ast.Tuple | ast.List):
                self.assign(target.elts, origins)
            else:
                self.escape(origins)

    def escape(self, origins: Origins) -> None:
        self.written |= origins

    def origins(self, node: ast.AST) -> Origins:
        if isinstance(node, ast.Name):
            return self.locals.get(node.id, _NONE)
        if isinstance(node, ast.Call):
            return self.call(node)
        found = _NONE.union(*map(self.origins, ast.iter_child_nodes(node)))
        if isinstance(node, ast.comprehension | ast.NamedExpr):
            self.escape(found)
        is_type = isinstance(node, ast.Attribute) and node.attr in _TYPES
        return _NONE if is_type or isinstance(node, ast.Compare) else found

    def resolve(self, node: ast.expr) -> Any:
        """What a dotted name stands for. None if only a run could tell."""
        if isinstance(node, ast.Attribute):
            return getattr(self.resolve(node.value), node.attr, None)
        if not isinstance(node, ast.Name) or node.id in self.locals:
            return None
        python = self.function.fn
        return inspect.getclosurevars(python).nonlocals.get(
            node.id, python.__globals__.get(node.id)
        )

    def call(self, node: ast.Call) -> Origins:
        callee, owner = self.resolve(node.func), self.origins(node.func)
        args = list(map(self.origins, node.args))
        kwargs = {keyword.arg: self.origins(keyword) for keyword in node.keywords}
        given = owner.union(*args, *kwargs.values())
        is_spread = None in kwargs or any(isinstance(x, ast.Starred) for x in node.args)
        if str(getattr(callee, "__module__", "")).startswith("triton.language"):
            name = getattr(callee, "__name__", "")
        elif callee is None and isinstance(node.func, ast.Attribute):
            name = node.func.attr
        elif (
            given
            and hasattr(callee, "arg_names")
            and len(args) <= len(callee.arg_names)
            and not is_spread
        ):
            passed = dict(zip(callee.arg_names, args, strict=False)) | kwargs
            written, returned = (
                _NONE.union(*(passed.get(name, _NONE) for name in names))
                for names in _effects_of(callee, callee.src)
            )
            self.escape(written)
            return returned
        else:
            name = ""
        if name not in _READING | _PASSING:
            self.escape(given)
        return given if name in _PASSING else _NONE


@functools.lru_cache(maxsize=1024)
def _effects_of(function: Any, source: str) -> _Effects:
    definition, reader = ast.parse(source).body[0], _Reader(function)
    assert isinstance(definition, ast.FunctionDef)
    reader.block(definition.body)
    return _Effects(reader.written, reader.returned)


def written_parameters(kernel: Any) -> Origins:
    """Among them are some that are no pointers."""
    function = kernel
    while not hasattr(function, "src"):  # an autotuner
        function = function.fn
    try:
        return _effects_of(function, function.src).written
    except RecursionError:
        return Origins(function.arg_names)
