"""Notes everything that Dynamo looks at while it traces.

Its guards are not enough: they assume that classes, modules, the environment and much else stay as
they are, which holds within a process and not between two.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from torch._dynamo import variables
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from torch_gcd._private.restore.guards import ASPECTS, Check, Guards
from torch_gcd._private.restore.optimizers import Preparation, is_pytorchs
from torch_gcd._private.restore.sources import Source, is_lasting


class Look(NamedTuple):
    aspect: str  # as _restore/facts.py names them
    subject: Any  # a source, or else the object itself
    detail: Any = None
    is_firm: bool = True  # else the subject's outline will do, if the aspect cannot be described


@dataclass
class Trace:
    """After a graph break Dynamo starts again. The looks of earlier attempts decided where the
    break is, so they are kept, but nothing else depends on them."""

    looks: list[Look] = field(default_factory=list)
    earlier_looks: list[Look] = field(default_factory=list)
    installed: dict[str, Any] = field(default_factory=dict)  # the globals that Dynamo has made up
    imports: dict[str, str] = field(default_factory=dict)  # more such, each with its module's name
    resumes: dict[int, Any] = field(default_factory=dict)  # what made each code, by its id
    optimizers: dict[Source, Preparation] = field(default_factory=dict)
    hashers: list[CodeType] = field(default_factory=list)  # the callers of id() and hash()
    doubt: str | None = None  # something that it has relied on, and that no look can express

    # These are there only if the trace has given code.
    guards: Guards | None = None
    conditions: list[str] = field(default_factory=list)  # on symbolic sizes
    kept: list[str] = field(default_factory=list)  # those of `installed` that the last attempt made
    codes: list[CodeType] = field(default_factory=list)  # all that it went through

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A failure to take notes must not spoil the trace."""
        try:
            yield
        except Exception as error:
            self.doubt = f"its trace could not be followed: {error!r}"

    def look(self, aspect: str, source: Any, detail: Any = None, is_firm: bool = True) -> None:
        if is_lasting(source):
            self.looks.append(Look(aspect, source, detail, is_firm))

    def look_as(self, check: Check, is_firm: bool) -> None:
        if check.kind not in ASPECTS and is_firm:
            self.doubt = f"Dynamo has a guard of the kind {check.kind} on {check.source.name}"
        if aspect := ASPECTS.get(check.kind):
            for source, detail in check.subjects():
                self.look(aspect, source, detail, is_firm)


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)
_hooks: list[tuple[Any, str, Callable[..., Any]]] = []


def _around(owner: Any, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The hook is given the trace, the original, and its arguments. Releases differ in `names`."""

    def add(hook: Callable[..., Any]) -> Callable[..., Any]:
        _hooks.append((owner, next(name for name in names if name in vars(owner)), hook))
        return hook

    return add


def _install(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        trace = _current.get()
        return hook(trace, original, *args, **kwargs) if trace else original(*args, **kwargs)

    is_static = isinstance(vars(owner)[name], staticmethod | classmethod)
    setattr(owner, name, staticmethod(hooked) if is_static else hooked)


@contextmanager
def watching() -> Iterator[Trace]:
    while _hooks:
        _install(*_hooks.pop())
    token = _current.set(trace := Trace())
    try:
        yield trace
    finally:
        _current.reset(token)


# What Dynamo reads

# Dynamo reaches the parts of these through sources of their own. Anything else it may take whole.
_TAKEN_APART = {
    "BaseListVariable",
    "BaseUserFunctionVariable",
    "ConstDictVariable",
    "DefaultDictVariable",
    "DictViewVariable",
    "FunctoolsPartialVariable",
    "IteratorVariable",
    "LazyVariableTracker",
    "MappingProxyVariable",
    "SetVariable",
    "SymNodeVariable",
    "TensorVariable",
    "UserDefinedObjectVariable",
    "WeakRefVariable",
}
_GETATTR = ("tp_getattro_impl", "var_getattr")


@_around(VariableBuilder, "__call__")
def _read(trace: Trace, build: Any, builder: Any, value: Any) -> Any:
    trace.look("outline", builder.source)
    variable = build(builder, value)
    if not any(base.__name__ in _TAKEN_APART for base in type(variable).__mro__):
        trace.look("value", builder.source)
    return variable


@_around(Source, "make_guard")
def _make_guard(trace: Trace, make: Any, source: Source, create: Any) -> Any:
    """Dynamo drops some of these, such as all on the standard library's globals."""
    guard = make(source, create)
    if is_lasting(source):
        with trace.noting():
            trace.look_as(Check.of(guard), is_firm=False)
    return guard


@_around(InliningInstructionTranslator, "build_inline_tracer")
def _inline(trace: Trace, build: Any, parent: Any, function: Any, *args: Any, **named: Any) -> Any:
    trace.look("outline", getattr(function, "source_fn", None) or function.source)
    return build(parent, function, *args, **named)


@_around(InliningInstructionTranslator, "get_globals_source_and_value")
def _find_globals(trace: Trace, find: Any, translator: Any, name: str) -> Any:
    """Its source goes by the module's name, which may now be that of another copy."""
    found = find(translator, name)
    if getattr(found[0], "__dict__", found[0]) is not translator.f_globals:
        trace.doubt = f"{translator.f_code.co_name}() is from a copy of its module"
    return found


@_around(variables.UserFunctionVariable, "_maybe_call_tree_map_fastpath")
def _map_tree(trace: Trace, call: Any, function: Any, *args: Any) -> Any:
    """It asks which types are containers, and adds no guard."""
    if (result := call(function, *args)) is not None:
        trace.look("items", variables.functions.get_pytree_SUPPORTED_NODES_source())
        if function.fn.__module__ != pytree.__name__:
            trace.doubt = "it uses optree's tree_map"
    return result


# What it looks for and does not find


@_around(variables.ConstDictVariable, "getitem_const_raise_exception_if_absent")
def _get_item(trace: Trace, get: Any, mapping: Any, translator: Any, key: Any) -> Any:
    """This is how os.environ.get() finds nothing."""
    try:
        return get(mapping, translator, key)
    except Exception:
        if key.is_python_constant():
            trace.look("member", mapping.source, key.as_python_constant())
        else:
            trace.look("keys", mapping.source)
        raise


@_around(variables.UserDefinedObjectVariable, *_GETATTR)
def _get_attribute(trace: Trace, get: Any, owner: Any, translator: Any, name: str) -> Any:
    try:
        return get(owner, translator, name)
    except ObservedAttributeError:
        trace.look("attribute", owner.source, name)
        raise


@_around(variables.PythonModuleVariable, *_GETATTR)
@_around(variables.PythonModuleVariable, "call_obj_hasattr", *_GETATTR)
def _ask_module(trace: Trace, ask: Any, module: Any, translator: Any, name: str) -> Any:
    if translator.current_instruction.opname == "IMPORT_FROM":  # it may have imported a submodule
        inner = sys.modules.get(f"{module.value.__name__}.{name}")
        trace.looks.append(Look("outline", inner, is_firm=False))
    trace.looks.append(Look("attribute", module.value, name))
    return ask(module, translator, name)


@_around(InstructionTranslatorBase, "load_builtin")
def _load_builtin(trace: Trace, load: Any, translator: Any, instruction: Any) -> Any:
    """A global of that name would have come first."""
    trace.looks.append(Look("member", translator.f_globals, instruction.argval, is_firm=False))
    trace.looks.append(Look("member", translator.f_builtins, instruction.argval, is_firm=False))
    return load(translator, instruction)


# What it works out once, and takes for a constant

_QUESTION = re.compile(r"(^|_)(is|get|has|are|can|current)_|(_enabled|_available|_count)$")


def _is_constant(variable: Any) -> bool:
    return not variable.is_tensor() and variable.is_python_constant()


def _may_be_repeated(callee: Any, name: str) -> bool:
    if isinstance(callee, variables.SkipFunctionVariable):
        return name in ("find_spec", "version")
    return callee.can_constant_fold_through() or bool(_QUESTION.search(name) and "set_" not in name)


def _note_result(trace: Trace, callee: Any, args: Any, kwargs: Any, result: Any) -> None:
    name = getattr(callee.value, "__name__", "")
    is_folded = isinstance(callee, variables.SkipFunctionVariable) or _is_constant(result)
    if not (is_folded and all(map(_is_constant, [*args, *kwargs.values()]))):
        return
    if _may_be_repeated(callee, name):
        given = tuple(x.as_python_constant() for x in args)
        named = {key: x.as_python_constant() for key, x in kwargs.items()}
        trace.looks.append(Look("result", callee.value, (given, named)))
    elif not (args or kwargs) and _is_constant(result) and result.as_python_constant() is not None:
        trace.doubt = f"Dynamo takes the result of {name}() for a constant"


@_around(variables.TorchInGraphFunctionVariable, "call_function")
@_around(variables.SkipFunctionVariable, "call_function")
def _fold(trace: Trace, call: Any, callee: Any, translator: Any, args: Any, kwargs: Any) -> Any:
    """Such as get_rank() or find_spec(). Only what changes nothing may be called again."""
    result = call(callee, translator, args, kwargs)
    with trace.noting():
        _note_result(trace, callee, args, kwargs, result)
    return result


@_around(variables.BuiltinVariable, "call_function")
def _call_builtin(trace: Trace, call: Any, builtin: Any, translator: Any, *args: Any) -> Any:
    """It may run an object's __repr__, and not trace it."""
    if builtin.fn is id or builtin.fn is hash:
        trace.hashers.append(translator.f_code)
    result = call(builtin, translator, *args)
    with trace.noting():
        if (builtin.fn is str or builtin.fn is repr) and _is_constant(result):
            for operand in args[0]:
                trace.look("text", operand.source, builtin.fn.__name__)
    return result


@_around(variables.PolyfilledFunctionVariable, "can_constant_fold_through")
def _fold_substitute(trace: Trace, can_fold: Any, callee: Any) -> Any:
    if can_fold(callee) and not callee.polyfill_fn.__module__.startswith("torch."):
        trace.doubt = "it uses substitute_in_graph"
    return can_fold(callee)


@_around(variables.functions, "invoke_and_store_as_constant")
def _assume_constant(trace: Trace, invoke: Any, *args: Any, **kwargs: Any) -> Any:
    trace.doubt = "it uses assume_constant_result"
    return invoke(*args, **kwargs)


# What it does to an optimizer


@_around(OptimizerVariable, "_set_capturable")
def _adopt_optimizer(trace: Trace, adopt: Any, optimizer: Any, translator: Any) -> Any:
    if optimizer.source not in trace.optimizers:
        trace.optimizers[optimizer.source] = Preparation()
        trace.look("optimizer", optimizer.source, trace.optimizers[optimizer.source])
    return adopt(optimizer, translator)


@_around(OptimizerVariable, "get_python_args")
def _initialize_group(trace: Trace, get: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would make each group's state as it came to it, and a restore makes all at once."""
    given, named = get(optimizer, *args, **kwargs)
    preparation = trace.optimizers.get(optimizer.source)
    if not (preparation and is_pytorchs(optimizer.value)) or named:
        trace.doubt = "its optimizer is not PyTorch's own"
    elif preparation.lists is None:
        preparation.lists = len(given) - 1
        preparation.apply(optimizer.value)
    return given, named


# What it makes


@_around(OutputGraph, "__init__")
def _begin_attempt(trace: Trace, begin: Any, *args: Any, **kwargs: Any) -> None:
    trace.earlier_looks += trace.looks
    trace.looks, trace.kept, trace.hashers = [], [], []
    begin(*args, **kwargs)


@_around(OutputGraph, "install_global_unsafe")
def _install_global(trace: Trace, install: Any, output: Any, name: str, value: Any) -> None:
    trace.installed[name] = value
    trace.kept.append(name)
    install(output, name, value)


@_around(InstructionTranslatorBase, "import_source")
def _import(trace: Trace, find: Any, translator: Any, name: str, *args: Any) -> Any:
    source = find(translator, name, *args)
    trace.imports[source.global_name] = name
    statement = translator.current_instruction
    if statement.opname == "IMPORT_NAME":  # of a.b.c, its source has only a
        trace.looks.append(Look("outline", sys.modules.get(statement.argval), is_firm=False))
    return source


@_around(ContinueExecutionCache, "lookup")
def _make_resume(trace: Trace, make: Any, *args: Any) -> Any:
    code = make(*args)
    trace.resumes[id(code)] = args
    return code


@_around(ShapeEnv, "produce_guards_verbose")
def _write_conditions(trace: Trace, write: Any, *args: Any, **kwargs: Any) -> Any:
    """The last call is the one for Dynamo's guards."""
    languages = write(*args, **kwargs)
    trace.conditions = list(languages[0].exprs)
    return languages


@_around(CheckFunctionManager, "__init__")
def _finish(
    trace: Trace, build: Any, manager: Any, code: CodeType, output: Any, *args: Any, **kwargs: Any
) -> None:
    looks, trace.looks = trace.looks, []  # the builder makes guards of its own
    build(manager, code, output, *args, **kwargs)
    trace.looks, trace.codes = looks, list(output.tracing_context.traced_code)
    if trace.guards:
        trace.doubt = "Dynamo has compiled another frame in the middle of it"
    if output.aotautograd_guards:
        trace.doubt = "its graph goes through AOTAutograd"
    with trace.noting():
        trace.guards = Guards.of(output)
        for check in trace.guards.checks:
            trace.look_as(check, is_firm=True)
        for source in trace.guards.ordered:
            trace.look("keys", source)
