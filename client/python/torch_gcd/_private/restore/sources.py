"""Dynamo's *sources*: expressions that reach a value from a frame's locals and globals."""

import dataclasses
import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch._dynamo import source as kinds
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.output_graph import get_builtins_dict
from torch._guards import ChainedSource, Source, TracingContext, tracing

__all__ = ["Source"]

# Their values exist only while Dynamo traces.
_TRANSIENT = (
    kinds.BackwardStateSource,
    kinds.ConstantSource,
    kinds.EphemeralSource,
    kinds.LocalCellSource,
    kinds.RandomValueSource,
    kinds.SyntheticLocalSource,
    kinds.TempLocalSource,
)


def is_lasting(source: Source | None) -> bool:
    root = source.get_base() if isinstance(source, ChainedSource) else source
    return root is not None and not isinstance(root, _TRANSIENT)


def global_named(name: str) -> Source:
    return kinds.GlobalSource(name)


def name_of_global(source: Source) -> str | None:
    return source.global_name if type(source) is kinds.GlobalSource else None


def last_step(source: Source) -> tuple[Source | None, str]:
    """The source that it extends, and an expression in that one's value `v`, `L` and `G`."""
    if isinstance(source, kinds.GlobalWeakRefSource):
        return global_named(source.global_name), "v()"
    if not isinstance(source, ChainedSource):
        return None, source.name
    step = source._name_template.format("v")
    if isinstance(getattr(source, "index", None), Source):
        step = step.replace(f"dict.keys({source.base.name})", "dict.keys(v)")
    return source.base, step


def _module(name: str) -> Any:
    return sys.modules.get(name) or importlib.import_module(name)


@functools.cache
def _helpers() -> dict[str, Any]:
    own = {"module": _module, "builtins_of": get_builtins_dict, "weak": weakref.ref}
    return _get_closure_vars() | own


@functools.lru_cache(maxsize=8192)
def compile_step(step: str) -> Callable[[Any, Any, Any], Any]:
    return eval(f"lambda v, L, G: {step}", _helpers())  # type: ignore[no-any-return]


def _import_source(name: str) -> Source:
    """Its constructor adds a guard to the trace."""
    with tracing(TracingContext(None)):
        return kinds.ImportSource(name)


def reduce_source(source: Source) -> tuple[Any, ...]:
    """Their own way to pickle passes fields that the constructors do not take."""
    fields = (field.name for field in dataclasses.fields(source) if field.init)
    make = _import_source if type(source) is kinds.ImportSource else type(source)
    return make, tuple(getattr(source, name) for name in fields)


def is_in_module(source: Source) -> bool:
    return source.guard_source.is_unspecialized_nn_module()
