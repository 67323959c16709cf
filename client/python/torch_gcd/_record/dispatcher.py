"""Adds each ATen op that reaches the dispatcher to the graph, or else its definition."""

from collections.abc import Container, Sequence
from typing import Any

import torch

from torch_gcd._dynamo.hidden import is_hidden
from torch_gcd._errors import NotDirect
from torch_gcd._graph.graph import Call, Graph, Value, values_in
from torch_gcd._graph.rules import Rules, Way, has_flag, has_rule, warn_of_ignored_kernel
from torch_gcd._graph.schemas import by_name, is_in_place, refuse_overlapping_write
from torch_gcd._graph.trees import leaves, map_leaves
from torch_gcd._private.fakes import constant_of
from torch_gcd._private.modes import (
    depth_in_fake_mode,
    is_inside_function,
    outside_tracing,
    with_symbolic_sizes,
)
from torch_gcd._private.ops import (
    OpOverload,
    backward_definitions,
    expand_composite,
    expand_out_dtype_under,
)
from torch_gcd._private.symbols import Symbolic
from torch_gcd._private.tensors import PLAIN_TENSOR_TYPES, is_fake
from torch_gcd._private.triton import LAUNCH_KERNEL, body_of_triton_op
from torch_gcd._record.attention import attend, has_no_fused_kernel
from torch_gcd._record.checks import refuse_reach_into_storage, refuse_resizing
from torch_gcd._record.conventions import has_other_gradient, restate_clamp
from torch_gcd._record.formulas import Formulas
from torch_gcd._record.kernels import record_launch
from torch_gcd._record.policies import Policy
from torch_gcd._record.results import Results
from torch_gcd._record.tracer import Tracer
from torch_gcd._record.upsampling import is_upsampling, upsample

aten = torch.ops.aten

_RESHAPES_IN_PLACE = {
    aten.as_strided_: aten.as_strided,
    aten.detach_: aten.detach,
    aten.squeeze_: aten.squeeze,
    aten.t_: aten.t,
    aten.transpose_: aten.transpose,
    aten.unsqueeze_: aten.unsqueeze,
}


def _only_asks(graph: Graph, op: OpOverload, result: Any) -> bool:
    """Whether it reads what the fake tensor already knows, such as its device or a size."""
    if op.namespace not in ("aten", "prim") or result is None:
        return False
    if op is aten._local_scalar_dense.default:
        return not isinstance(result, Symbolic) or graph.can_evaluate(result)
    return not any(isinstance(leaf, torch.Tensor) for leaf in leaves(result))


def _is_idle(op: OpOverload, args: Any, result: Any) -> bool:
    """Whether it gives its very operand, whose gradient even no_grad then leaves alone."""
    return op.is_view and result is args[0]


def _is_number(constant: torch.Tensor) -> bool:
    return not is_fake(constant) and constant.is_cpu and constant.numel() == 1


def is_differentiable(fake: Any) -> bool:
    return isinstance(fake, torch.Tensor) and (fake.is_floating_point() or fake.is_complex())


class Dispatcher(Tracer):
    """`refused` are the ops whose gradients the daemon has refused in this graph."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Any], rules: Rules, refused: Container[Any]
    ) -> None:
        super().__init__(graph, inputs)
        self.rules, self.refused = rules, refused
        self.on_gpu = graph.device.type == "cuda"
        self.is_symbolic = any(value.symbols for value in graph.inputs)
        self.policy: Policy | None = None  # of the region
        self.formulas, self.results = Formulas(self), Results(graph)

    def finish(self, outputs: Any) -> None:
        self.graph.finish(map_leaves(self.value, outputs))
        self.formulas.finish()
        self.copies.check_outputs(self.graph)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or not self.is_recording:
            return func(*args, **kwargs)
        if self.follows_autograd and depth_in_fake_mode() > self.depth:
            return func(*args, **kwargs)
        if not all(kind in PLAIN_TENSOR_TYPES for kind in types):
            return NotImplemented  # so the subclass takes the op apart, into ops that come here
        if func is aten.detach.default and self.follows_autograd:
            return self.alias(args[0], func(*args))
        if func is aten._assert_scalar.default and args[0] is True:
            return None
        way = self.rules.lookup(func, self.node).way
        if way is Way.EXPAND and func is aten.scaled_dot_product_attention.default:
            named = by_name(func, args, kwargs)
            if not has_no_fused_kernel(named):
                tracked = list(filter(self.is_tracked, named.values()))
                return attend(self, named, tracked, self.on_gpu)
            way = Way.COMPILE
        # PyTorch cannot trace the backward of a refused one with symbolic sizes.
        if way is Way.EXPAND and is_upsampling(func, self.refused if self.is_symbolic else ()):
            with self:
                return upsample(func, args, kwargs)
        if way is Way.EXPAND:
            return expand_composite(self, func, args, kwargs, self.on_gpu)
        body = way is Way.PYTORCH and body_of_triton_op(func, self.graph.device)
        if body and not any(map(self.needs_gradient, leaves((args, kwargs)))):
            with self, torch.no_grad():
                return body(*args, **kwargs)
        is_of_formula = way is Way.PYTORCH and "_backward" in func.name() and is_hidden(self.node)
        if is_of_formula and (definition := backward_definitions().get(func)):
            with self:
                result = definition(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if has_other_gradient(func) and any(map(self.needs_gradient, leaves((args, kwargs)))):
            with self:
                return restate_clamp(func, args, kwargs)
        if func is aten._to_copy.default and not isinstance(args[0], torch.Tensor):
            result = func(*args, **kwargs)  # of a number, which vmap gives its operand's dtype
            self.numbers[id(result)] = result, args[0]
            return result
        if way is Way.COMPILE and self.scalars.can_move(func, args, kwargs):
            return self.move_scalars(func, args, kwargs)
        if func is aten.lift_fresh.default and _is_number(args[0]):
            result = func(*args)
            with outside_tracing():
                self.numbers[id(result)] = result, args[0].item()
            return result
        op, operands, named = self.restate(func, args, kwargs)
        if self.is_symbolic:
            with with_symbolic_sizes():
                result = func(*args, **kwargs)
        elif way is Way.COMPILE:
            result = self.results.of(func, args, kwargs, (operands, *named.items()))
        else:
            result = func(*args, **kwargs)
        if _only_asks(self.graph, func, result) or (op is func and _is_idle(op, args, result)):
            return result
        if self.needs_formula(func, way, (args, kwargs), result):
            return self.apply_formula(func, args, kwargs, result)
        values = self.graph.add_call(op, operands, named, result, self.node)
        call = self.graph.calls[-1]
        call.opaque |= way is Way.PYTORCH and has_rule(func)
        warn_of_ignored_kernel(call, self.graph.device)
        if self.policy and self.region:
            with with_symbolic_sizes():
                call.kept = self.policy.keeps(func, args, kwargs)
        for target in (value for value in call.writes if value.native):
            refuse_overlapping_write(func, target.fake)
        refuse_reach_into_storage(call, self.inputs)
        self.copy_crossing_views(call)
        self.track(call)
        self.scalars.note(call)
        for fake, value in zip(leaves(result), leaves(values), strict=True):
            if isinstance(value, Value):
                refuse_resizing(value, self.node)
                self.values[id(fake)] = value
        return result

    def needs_formula(self, op: OpOverload, way: Way, arguments: Any, result: Any) -> bool:
        """Whether a gradient passes through the call, and the daemon would not know how."""
        if not any(map(self.needs_gradient, leaves(arguments))) or has_flag(op, "detached"):
            return False
        if not any(map(is_differentiable, leaves(result))) or torch.Tag.inplace_view in op.tags:
            return False
        result = result[0] if has_flag(op, "tokens") and isinstance(result, tuple) else result
        tensors = [leaf for leaf in leaves((arguments, result)) if isinstance(leaf, torch.Tensor)]
        is_foreign = not all(map(self.graph.is_native, tensors))
        return is_foreign or (not op.is_view and (way is Way.PYTORCH or op in self.refused))

    def apply_formula(self, op: OpOverload, args: Any, kwargs: Any, example: Any) -> Any:
        is_last = all(map(self.graph.is_native, filter(is_differentiable, leaves(example))))
        result = self.formulas.apply(op, args, kwargs, is_last)
        if not is_in_place(op):
            return result
        if not is_last:
            raise NotDirect("gradients", f"{self.node.name} writes to a tensor outside the plan")
        with self:
            return aten.copy_.default(args[0], result)

    def copy_crossing_views(self, call: Call) -> None:
        """Such as view_as_complex, and views as another dtype."""
        views = [(view, view.base) for view in call.results if view and view.base]
        if any(
            v.native != base.native or (v.native and v.fake.dtype != base.fake.dtype)
            for v, base in views
        ):
            call.opaque = call.copies = True
            for view, _ in views:
                self.copies.note(view)
                view.base = None

    def move_scalars(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """A constant that is sent to the device stays one, whose value later ops may ask for."""
        if op is aten._to_copy.default and constant_of(args[0]) is not None:
            result = op(*args, **kwargs)
            self.numbers[id(result)] = result, constant_of(args[0], result.dtype)
            return result
        with self:
            return self.scalars.move(op, args, kwargs)

    def track(self, call: Call) -> None:
        """The daemon differentiates what a plan holds, and would not miss a gradient elsewhere."""
        if is_inside_function() and not self.follows_autograd:
            raise NotDirect("python_call", f"{self.node.name} hides an autograd.Function")
        self.copies.check_writes(call)
        call.no_grad = self.follows_autograd or not torch.is_grad_enabled()
        call.region = self.region
        if call.no_grad or call.op is aten.detach.default:
            return
        sources = [value for value in values_in((call.args, call.kwargs)) if value.history.tracked]
        for value in (*call.writes, *filter(None, call.results)):
            if value.base and value not in call.writes:
                value.history = value.base.history
            if sources and is_differentiable(value.fake):
                value.history.tracked = True
                self.graph.parameters = self.parameters
                if not all(v.native for v in (value, *sources)):
                    raise NotDirect("gradients", f"{self.node.name} passes one outside the plan")

    def restate(self, op: OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The call as the graph is to have it."""
        if op is aten.lift_fresh.default and not is_fake(constant := args[0]):
            # Each run needs its own copy of a constant, which it may go on to change.
            return aten.clone.default, (self.value(constant),), {}
        args, kwargs = map_leaves(self.value, (args, kwargs))
        if torch.Tag.inplace_view in op.tags:
            if op.overloadpacket not in _RESHAPES_IN_PLACE or args[0] in self.inputs:
                raise NotDirect("aliasing", f"{op} changes a tensor's shape or storage")
            overload = op.__name__.partition(".")[2]
            op = getattr(_RESHAPES_IN_PLACE[op.overloadpacket], overload)
        return op, args, kwargs


LAUNCH_KERNEL.py_impl(Dispatcher)(record_launch)
expand_out_dtype_under(Dispatcher)
