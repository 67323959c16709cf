"""Dynamo's guards: what each kind looks at, and how a later process builds them again.

A guard takes the value that it expects from the frame for which it is built. So once the facts have
shown that a frame is like the traced one, Dynamo's own builder can make the same guards for it.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo import guards as dynamo
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._dynamo.source import ImportSource
from torch._guards import Guard, GuardsSet
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, _ShapeGuardsHelper
from torch.utils._ordered_set import OrderedSet

from torch_gcd._private.frames import Frame
from torch_gcd._private.restore.sources import Source, compile_step, last_step

# The aspect of its value, as _restore/facts.py names them, that each kind of guard holds fixed.
_KINDS = {
    "type": "TYPE_MATCH",
    "value": "BOOL_MATCH CONSTANT_MATCH EQUALS_MATCH NONE_MATCH",
    "identity": "BUILTIN_MATCH CLASS_MATCH CLOSURE_MATCH FUNCTION_MATCH ID_MATCH MODULE_MATCH",
    "length": "EMPTY_NN_MODULE_HOOKS_DICT SEQUENCE_LENGTH",
    "keys": "DICT_KEYS_MATCH MAPPING_KEYS_CHECK ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH",
    "items": "DICT_VERSION",
    "member": "DICT_CONTAINS DICT_NOT_CONTAINS SET_CONTAINS SET_NOT_CONTAINS",
    "attribute": "HASATTR",
    "own attribute": "NOT_PRESENT_IN_GENERIC_DICT",
    "position": "RANGE_ITERATOR_MATCH TUPLE_ITERATOR_LEN",
    "outline": "DUPLICATE_INPUT FAKE_TENSOR_MATCH NO_TANGENT_MATCH NOT_NONE_MATCH TENSOR_MATCH "
    "WEAKREF_ALIVE",
    # These are about the process, or about sizes, and the entry has them in other forms.
    "": "AUTOGRAD_SAVED_TENSORS_HOOKS DEFAULT_DEVICE DETERMINISTIC_ALGORITHMS DUAL_LEVEL "
    "FSDP_TRAINING_STATE FUNCTORCH_STACK_MATCH FX_ANNOTATION GLOBAL_STATE GRAD_MODE SHAPE_ENV "
    "TORCH_FUNCTION_STATE",
}
ASPECTS = {kind: aspect for aspect, kinds in _KINDS.items() for kind in kinds.split()}

Mask = tuple[int | None, ...]  # sizes or strides, with None for a symbol


class Check(NamedTuple):
    """A guard, without the value that it expects."""

    source: Source
    kind: str
    arguments: dict[str, Any]

    @staticmethod
    def of(guard: Guard) -> "Check":
        arguments = dict(getattr(guard.create_fn, "keywords", {}))
        arguments.pop("value", None)
        kind = "UNKNOWN" if getattr(guard.create_fn, "args", ()) else guard.create_fn_name()
        if kind == "TENSOR_MATCH" and dynamo.match_on_id_for_tensor(guard):
            kind, arguments = "ID_MATCH", {}
        return Check(guard.originating_source, kind, arguments)

    @property
    def is_incidental(self) -> bool:
        """Dynamo guards a module that it imports for itself when it makes the source, and it makes
        some of those once for a whole process."""
        return type(self.source) is ImportSource

    def subjects(self) -> list[tuple[Source, Any]]:
        """Each source that it looks at, with the key or the attribute that it asks for."""
        source: Any = self.source
        if self.kind == "DUPLICATE_INPUT":
            return [(source, None), (self.arguments["source_b"], None)]
        if self.kind == "HASATTR" and "attr" not in self.arguments:
            while not hasattr(source, "member") and last_step(source)[1] == "v":
                source = source.base
            return [(source.base, getattr(source, "member", "__code__"))]
        return [(source, self.arguments.get("attr", self.arguments.get("key")))]


@dataclass
class Guards:
    checks: list[Check]
    ordered: list[Source]  # the dicts whose order matters
    masks: dict[Source, tuple[Mask, Mask]]
    builtins: str  # the global through which sources reach them

    @staticmethod
    def of(output: Any) -> "Guards":
        def mask(numbers: Any) -> Mask:
            return tuple(dynamo.convert_to_concrete_values(numbers))

        geometry = output.input_source_to_sizes_strides.items()
        return Guards(
            [Check.of(guard) for guard in sorted(output.guards, key=Guard.sort_key)],
            sorted(output.guard_on_key_order, key=lambda source: source.name),
            {source: (mask(g["size"]), mask(g["stride"])) for source, g in geometry},
            output.name_of_builtins_dict_key_in_fglobals,
        )


def failing_condition(conditions: list[str], frame: Frame) -> str | None:
    """Of the conditions on symbolic sizes."""
    names = SYMPY_INTERP | dynamo._get_closure_vars() | {"L": frame.locals, "G": frame.globals}
    return next((condition for condition in conditions if not eval(condition, names)), None)


@contextmanager
def _building_quickly() -> Iterator[None]:
    """Dynamo compiles a source's text at each use, and spells out what only an export or a log
    reads."""
    values: dict[str, Any] = {}

    def get(builder: Any, subject: Any, closure_vars: Any = None) -> Any:
        source = getattr(subject, "originating_source", subject)
        if source.name not in values:
            base, step = last_step(source)
            scopes = builder.scope["L"], builder.scope["G"]
            values[source.name] = compile_step(step)(base and get(builder, base), *scopes)
        return values[source.name]

    def ignore(*args: Any, **kwargs: Any) -> None:
        pass

    with (
        mock.patch.multiple(dynamo.GuardBuilder, get=get, _set_guard_export_info=ignore),
        mock.patch.object(torch._logging, "trace_structured", ignore),
    ):
        yield
    values.clear()


def _guard(check: Check) -> Guard:
    create = getattr(dynamo.GuardBuilder, check.kind)
    return Guard(
        check.source, functools.partial(create, **check.arguments) if check.arguments else create
    )


def build_guards(guards: Guards, conditions: list[str], frame: Frame) -> Any:
    """Gives what Dynamo will run at each call, or None if even this call fails it."""
    state = OutputGraphGuardsState(
        local_scope=frame.locals,
        global_scope=frame.globals,
        torch_function_mode_stack=torch.overrides._get_current_function_mode_stack(),
        guard_on_key_order=set(guards.ordered),
        input_source_to_sizes_strides={
            source: {"size": sizes, "stride": strides}
            for source, (sizes, strides) in guards.masks.items()
        },
        dual_level=-1,
        functorch_layers=[],
        current_device=torch.utils._device.CURRENT_DEVICE,
        global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
        _guards=GuardsSet(OrderedSet(map(_guard, guards.checks))),
        _aotautograd_guards=[],
        skip_guards_check=True,
        name_of_builtins_dict_key_in_fglobals=guards.builtins,
    )
    text = _ShapeGuardsHelper(conditions)
    with _building_quickly():
        manager = dynamo.CheckFunctionManager(
            frame.code,
            OutputGraphCommon(state),
            frame.arguments.get("cache_entries", frame.arguments["cache_entry"]),
            frame.arguments["hooks"].guard_fail_fn,
            shape_code_parts=dynamo.ShapeCodeParts(text, text, None, True, []),
        ).guard_manager
    return manager if manager.check(frame.locals) else None
