"""Says what a value is, in terms that mean the same in another process."""

import abc
import collections
import collections.abc
import contextvars
import enum
import functools
import importlib.machinery
import inspect
import logging
import numbers
import os
import re
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_gcd._private.ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch_gcd._private.restore.state import virtual_subclasses
from torch_gcd._restore.code import digest, digest_code, is_stock, is_users, named_by, title_of
from torch_gcd._restore.entry import Doubt

# The repr() of these says all that there is to say.
ATOMS = {bool, int, float, complex, str, bytes, range, type(None), type(...), type(NotImplemented)}
ATOMS |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
_SPELLED_OUT = (torch.finfo, torch.iinfo, torch.Stream, types.GenericAlias, types.UnionType)
OPS = (OpOverload, OpOverloadPacket, HigherOrderOperator)
C_CALLABLES = (
    types.BuiltinFunctionType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
)
# Objects that are no more than some of their attributes.
_MADE_OF: dict[type, tuple[str, ...]] = {
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    types.MethodType: ("__func__",),
    property: ("fget", "fset", "fdel"),
    getattr(enum, "property", types.DynamicClassAttribute): ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    type(functools.cache(int)): ("__wrapped__",),
    re.Pattern: ("pattern", "flags"),
    logging.Logger: ("name",),
    logging.RootLogger: ("name",),
    contextvars.ContextVar: ("name",),
    importlib.machinery.ModuleSpec: ("name", "origin", "submodule_search_locations"),
}
_SEQUENCES = (tuple, list, collections.deque, collections.abc.KeysView)
_MAPPINGS = (dict, types.MappingProxyType)
_INTERFACES = [
    kind
    for module in (collections.abc, numbers)
    for name, kind in sorted(vars(module).items())
    if isinstance(kind, abc.ABCMeta) and name != "ByteString"
]
# Python and Dynamo add these to a class when they first need them, or they cannot matter.
_INCIDENTAL = {"__dict__", "__doc__", "__firstlineno__", "__slotnames__", "__weakref__"}
_INCIDENTAL |= {"__annotations__", "_abc_impl", "_value2member_map_", "___needs_mutation_patch"}
_PROTOCOLS = ["__bool__", "__eq__", "__format__", "__hash__", "__index__", "__len__", "__lt__"]
_PROTOCOLS += ["__class_getitem__", "__repr__", "__str__", "__subclasshook__"]
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
_DEEPEST, _LONGEST = 4, 1024


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return "an empty cell"


def _is_all_in_dict(kind: type) -> bool:
    """Whether its instances keep nothing in slots or in C."""
    is_python = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1])
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    maker: Any = kind.__new__
    return is_python and not has_slots and maker is object.__new__


def _functions_in(member: Any) -> list[types.FunctionType]:
    parts = (getattr(member, name) for name in _MADE_OF.get(type(member), ()))
    found = [function for part in parts for function in _functions_in(part)]
    return [member] if type(member) is types.FunctionType else found


class Describer:
    """Two describers agree only if they are asked the same things in the same order."""

    def __init__(self) -> None:
        self.codes: dict[int, types.CodeType] = {}  # all that it has described
        self.definitions: dict[str, set[bytes]] = {}  # the user's, by title, innermost first
        self._known: dict[int, tuple[Any, Any]] = {}
        self._twins: dict[Any, dict[int, tuple[int, Any]]] = {}
        self._ranks: dict[Any, tuple[int, Any]] = {}

    def rank(self, value: Any, key: Any = None) -> int:
        """A number that two values share only if they are one object, or have one key."""
        return self._ranks.setdefault(key or id(value), (len(self._ranks), value))[0]

    def _apart(self, value: Any, description: Any) -> Any:
        """Tells it from its twins, such as the class that a reloaded module had before."""
        twins = self._twins.setdefault(description, {})
        return description, twins.setdefault(id(value), (len(twins), value))[0]

    def _name(self, kind: type) -> Any:
        return self._apart(kind, name_of(kind))

    def exactly(self, value: Any) -> Any:
        """Raises Doubt for a value that it cannot tell from every other."""
        return self._describe(value, None)

    def roughly(self, value: Any) -> Any:
        """Of an object that it does not understand, it gives the name of the class."""
        return self._describe(value, _DEEPEST)

    def of_class(self, kind: type) -> Any:
        is_fixed = kind.__flags__ & _IMMUTABLE_TYPE
        return self._name(kind), is_fixed or self._once(kind, self._class)

    def _once(self, value: Any, describe: Callable[[Any], Any]) -> Any:
        if id(value) not in self._known:
            self._known[id(value)] = value, "a cycle"
            self._known[id(value)] = value, self._apart(value, describe(value))
        return self._known[id(value)][1]

    def _define(self, title: str | None, parts: Any) -> bytes:
        found = digest(parts)
        if title:
            self.definitions.setdefault(title, set()).add(found)
        return found

    def _class(self, kind: type) -> bytes:
        inherited = [self.of_class(base) for base in (*kind.__bases__, type(kind))]
        names = sorted(vars(kind).keys() - _INCIDENTAL, key=str)
        parts = [name_of(kind), inherited, [(n, self.roughly(vars(kind)[n])) for n in names]]
        if is_stock(kind.__module__):
            return self._define(name_of(kind), parts)
        if isinstance(kind, abc.ABCMeta):
            parts.append(sorted(map(self._name, filter(None, virtual_subclasses(kind)))))
        parts.append([issubclass(kind, interface) for interface in _INTERFACES])
        is_constant = issubclass(kind, enum.Enum | type)
        parts.append(self._read_by(kind, names if is_constant else _PROTOCOLS))
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or kind.__module__
        return self._define(f"{os.path.basename(file)}: {kind.__qualname__}", parts)

    def _read_by(self, kind: type, methods: Iterable[str]) -> Any:
        """For methods that Dynamo may run and not trace, so that nothing notes what they read."""
        members = [vars(kind).get(name) for name in methods]
        functions = [function for member in members for function in _functions_in(member)]
        return [(name, self.roughly(value)) for name, value in named_by(functions)]

    def _scope(self, scope: dict[str, Any]) -> Any:
        name = str(scope.get("__name__"))
        is_module = getattr(sys.modules.get(name), "__dict__", None) is scope
        return name if is_module else self._apart(scope, name)

    def _function(self, function: types.FunctionType) -> bytes:
        code = self.codes[id(function.__code__)] = function.__code__
        parts = [self._scope(function.__globals__), function.__name__, digest_code(code)]
        cells = function.__closure__ and tuple(map(_contents, function.__closure__))
        marks = {name: int if type(x) is int else x for name, x in vars(function).items()}  # id()s
        for extra in (function.__defaults__, function.__kwdefaults__, cells, marks):
            parts.append(self.roughly(extra) if extra else None)
        return self._define(title_of(code) if is_users(code) else None, parts)

    def _instance(self, value: Any) -> bytes:
        own = [base for base in type(value).__mro__ if not is_stock(base.__module__)]
        read = [self._read_by(base, sorted(vars(base).keys() - _INCIDENTAL)) for base in own]
        return digest((self.of_class(type(value)), self.exactly(vars(value)), read))

    def _describe(self, value: Any, depth: int | None) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return repr(value)
        if kind is types.FunctionType:
            return self._once(value, self._function)
        if issubclass(kind, type):
            return self.of_class(value) if depth is None else self._name(value)
        if issubclass(kind, C_CALLABLES):
            return self._c_callable(value)
        if kind is types.MethodType and hasattr(type(value.__self__), "__enter__"):
            return self._method_of_context(value, depth)
        if kind in _MADE_OF:
            return kind.__name__, [self._describe(getattr(value, n), depth) for n in _MADE_OF[kind]]
        if kind is types.CodeType:
            return digest_code(self.codes.setdefault(id(value), value))
        if issubclass(kind, types.ModuleType):
            return "module", value.__name__
        if issubclass(kind, enum.Enum):
            own = {name: x for name, x in vars(value).items() if not name.startswith("_")}
            return self._describe((kind, value.name, value.value, own), depth)
        if issubclass(kind, OPS + _SPELLED_OUT) or kind.__module__ == "typing":
            return name_of(kind), str(value)
        if "__entries" in vars(kind) or (kind.__module__ == "numpy" and _is_scalar(value)):
            return name_of(kind), repr(value)  # the former is an enum of pybind11
        if issubclass(kind, (*_SEQUENCES, *_MAPPINGS, set, frozenset)):
            return self._container(value, depth)
        return name_of(kind) if depth is not None else self._whole_object(value)

    def _method_of_context(self, method: types.MethodType, depth: int | None) -> Any:
        """A decorator such as torch.no_grad() leaves one behind, whose owner Dynamo reads."""
        owner = method.__self__
        settings = [x for x in getattr(owner, "__dict__", {}).items() if type(x[1]) in ATOMS]
        return self._describe(method.__func__, depth), name_of(type(owner)), repr(settings)

    def _c_callable(self, value: Any) -> Any:
        owner = getattr(value, "__objclass__", None) or getattr(value, "__self__", None)
        is_data = type(owner) in ATOMS or type(owner) in _MADE_OF
        whose = self.roughly(owner) if is_data else getattr(owner, "__name__", type(owner).__name__)
        return getattr(value, "__module__", None), value.__qualname__, whose

    def _container(self, value: Any, depth: int | None) -> Any:
        kind, inner = type(value), None if depth is None else depth - 1
        if depth is not None and (depth == 0 or len(value) > _LONGEST):
            return name_of(kind)
        if isinstance(value, _MAPPINGS):
            items: Any = dict.items(value) if isinstance(value, dict) else value.items()
            parts = [(self._describe(k, inner), self._describe(x, inner)) for k, x in list(items)]
        elif isinstance(value, _SEQUENCES):
            parts = [self._describe(x, inner) for x in value]
        else:
            parts = sorted((self._describe(x, inner) for x in value), key=repr)
        attributes = getattr(value, "__dict__", None)
        return self._describe(kind, depth), parts, attributes and self._describe(attributes, inner)

    def _whole_object(self, value: Any) -> Any:
        kind = type(value)
        if kind is object or isinstance(value, torch.Tensor | torch.nn.Module):
            return name_of(kind), self.rank(value)  # what is in it, Dynamo reaches by a source
        if kind is inspect.Signature:
            return [
                (p.name, p.kind.name, self.exactly(p.default)) for p in value.parameters.values()
            ]
        if kind.__name__ == "_CudaDeviceProperties":
            return repr(value)
        if _is_all_in_dict(kind):
            return (
                self._once(value, self._instance)
                if hasattr(value, "__dict__")
                else self.of_class(kind)
            )
        raise Doubt(f"a {name_of(kind)} cannot be compared between processes")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, sys.modules["numpy"].generic)
