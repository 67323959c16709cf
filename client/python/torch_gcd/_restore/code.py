"""Code objects: what they do, what they name, and whose they are."""

import hashlib
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch_gcd._private.dynamo import PYTORCHS_FILES

_TRUSTED_FILES = (PYTORCHS_FILES, f"{Path(__file__).parents[1]}/", "<frozen ")
_STANDARD_FILES = f"{Path(os.__file__).parent}/"
_digests: weakref.WeakKeyDictionary[CodeType, bytes] = weakref.WeakKeyDictionary()


def digest(description: Any) -> bytes:
    text = repr(description).encode(errors="backslashreplace")
    return hashlib.blake2b(text, digest_size=16).digest()


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return digest_code(value)
    if type(value) is frozenset:  # its order differs between processes
        return sorted(map(repr, value))
    return tuple(map(_constant, value)) if type(value) is tuple else value


def digest_code(code: CodeType) -> bytes:
    """It leaves out the file and the lines, so that a comment changes nothing."""
    if (known := _digests.get(code)) is None:
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        handlers = getattr(code, "co_exceptiontable", None)
        known = digest((code.co_code, _constant(code.co_consts), counts, names, handlers))
        _digests[code] = known
    return known


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def strings_in(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str | bytes):
            yield os.fsdecode(constant)
        elif isinstance(constant, tuple | frozenset):
            yield from strings_in(constant)


def words_in(code: CodeType) -> set[str]:
    """Its names and its strings."""
    return {word for c in with_nested(code) for word in (*c.co_names, *strings_in(c.co_consts))}


def is_users(code: CodeType) -> bool:
    """Whether it is from anywhere but Python, PyTorch or gcd."""
    file = code.co_filename
    is_standard = file.startswith(_STANDARD_FILES) and "-packages/" not in file
    return not (is_standard or file.startswith(_TRUSTED_FILES))


def is_stock(module: Any) -> bool:
    """Whether the module of this name comes with Python or PyTorch."""
    top = str(module).partition(".")[0]
    return top == "torch" or top in sys.stdlib_module_names


def named_by(functions: list[FunctionType]) -> Iterator[tuple[str, Any]]:
    """Whatever the user's functions may read, if they spell out its name: globals, attributes of
    those, variables of the environment, and the same for the functions among them."""
    owners: dict[FunctionType, list[Any]] = {function: [] for function in functions}
    queue = list(owners)
    for function in (function for function in queue if is_users(function.__code__)):
        words = sorted(filter(str.isidentifier, words_in(function.__code__)))
        yield from ((word, os.environ[word]) for word in words if word in os.environ)
        scopes, opened = [function.__globals__, *owners[function]], set()
        for word, value in ((w, scope[w]) for scope in scopes for w in words if w in scope):
            if not isinstance(value, ModuleType):
                yield word, value
            if type(value) is not FunctionType and id(value) not in opened:
                opened.add(id(value))
                scopes += _users_attributes(value)
            elif type(value) is FunctionType and value not in owners:
                owners[value] = scopes[1:]  # as a method, it may read its owner's attributes
                queue.append(value)


def _users_attributes(value: Any) -> list[Any]:
    """Its own, and those that it has from its classes."""
    if isinstance(value, ModuleType):
        return [] if is_stock(value.__name__) else [vars(value)]
    own = [vars(value)] if type(value).__dictoffset__ and not isinstance(value, type) else []
    kinds = (value if isinstance(value, type) else type(value)).__mro__
    return own + [vars(kind) for kind in kinds if not is_stock(kind.__module__)]


def title_of(code: CodeType) -> str:
    """Such as "model.py: Block.forward"."""
    return f"{os.path.basename(code.co_filename)}: {getattr(code, 'co_qualname', code.co_name)}"
