"""The direct route: runs Dynamo's graph on fake tensors, and notes the ATen ops that come out."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import combinations
from typing import Any

import torch

from torch_gcd import _admission, _compilation, _conventions, _daemon, _eager, _private, _stats
from torch_gcd._debug.verify import runner_type
from torch_gcd._errors import GcdError, NotDirect
from torch_gcd._graph import Call, Graph, Value, by_name, leaves, map_leaves, values_in
from torch_gcd._memo import Memo
from torch_gcd._rules import Rules, Way, has_rule
from torch_gcd._runner import Runner, Tracking

aten = torch.ops.aten

_RESHAPES_IN_PLACE = {
    aten.as_strided_: aten.as_strided,
    aten.detach_: aten.detach,
    aten.squeeze_: aten.squeeze,
    aten.t_: aten.t,
    aten.transpose_: aten.transpose,
    aten.unsqueeze_: aten.unsqueeze,
}
# `x[i] = 4` reaches these with the number in a CPU tensor, which may as well be on x's device.
_ASSIGNMENTS = (aten.copy_.default, aten.fill_.Tensor, aten.index_put_.default)


def _only_asks(graph: Graph, op: _private.OpOverload, result: Any) -> bool:
    """Whether it reads what the fake tensor already knows, such as its device or a size."""
    if op.namespace not in ("aten", "prim") or result is None:
        return False
    if op is aten._local_scalar_dense.default:
        return not isinstance(result, _private.Symbolic) or graph.can_evaluate(result)
    return not any(isinstance(leaf, torch.Tensor) for leaf in leaves(result))


def _is_number(constant: torch.Tensor) -> bool:
    return not _private.is_fake(constant) and constant.is_cpu and constant.numel() == 1


def _is(size: Any, *numbers: int) -> bool:
    """Comparing a symbolic size would add a guard."""
    return isinstance(size, int) and size in numbers


def _masks_rows(mask: torch.Tensor | None) -> bool:
    strides = mask.stride() if mask is not None and mask.dtype == torch.bool else ()
    return bool(strides) and _is(strides[-1], 0)


def _refuse_overlapping_write(call: Call) -> None:
    """Most ops reject it in eager, and neither tracing nor AOTAutograd does. So eager must run."""
    for target in call.writes:
        dims = zip(target.sizes, target.strides, strict=True)
        if any(_is(stride, 0) and not _is(size, 0, 1) for size, stride in dims):
            raise GcdError(f"{call.op} writes to a tensor whose elements share memory")


def _may_overlap_itself(value: Value) -> bool:
    dims = [(n, step) for n, step in zip(value.sizes, value.strides, strict=True) if not _is(n, 1)]
    return any(_is(step, 0) for _, step in dims) or not all(
        _private.is_proven(n * a <= b) or _private.is_proven(m * b <= a)
        for (n, a), (m, b) in combinations(dims, 2)
    )


def _refuse_ambiguous_views(graph: Graph) -> None:
    """An output's view is made again from its strides. If its base's elements share memory, those
    do not say which of them the gradient is for."""
    for value in values_in(graph.outputs):
        if value.base and value.history.tracked and _may_overlap_itself(value.root()):
            raise NotDirect("aliasing", "an output views a tensor whose elements may share memory")


def _is_differentiable(fake: Any) -> bool:
    return isinstance(fake, torch.Tensor) and (fake.is_floating_point() or fake.is_complex())


class _Recorder(_private.TorchDispatchMode):
    def __init__(self, graph: Graph, inputs: Sequence[Any], rules: Rules) -> None:
        super().__init__()
        self.rules = rules
        self.graph, self.on_gpu = graph, graph.device.type == "cuda"
        self.node: Any = None  # the FX node that is running
        self.values = {id(fake): graph.add_input(fake) for fake in inputs}
        self.inputs = set(graph.inputs)
        for value in graph.inputs:
            value.history.tracked = getattr(value.fake, "requires_grad", False)
        self.parameters = [v for v in graph.inputs if v.history.tracked and v.native]
        self.is_symbolic = any(value.symbols for value in graph.inputs)
        self.region = self.regions = 0
        self.results: dict[torch.fx.Node, Any] = {}
        self.numbers: dict[int, tuple[torch.Tensor, Any]] = {}  # one-element constants, until used
        is_uniform = not (
            self.is_symbolic or rules.overrides or _daemon.log.isEnabledFor(logging.DEBUG)
        )
        self.memo = Memo(graph, self.values) if is_uniform else None

    def fill(self, fake: torch.Tensor, number: Any) -> Any:
        named = {"dtype": fake.dtype, "device": fake.device}
        args = (list(fake.shape), number)
        return self.graph.add_call(aten.full.default, args, named, fake, self.node)

    def assigned(self, leaf: Any) -> Any:
        if id(leaf) not in self.numbers or leaf.dim():
            return self.value(leaf)
        twin = torch.empty((), dtype=leaf.dtype, device=self.graph.device)
        return self.fill(twin, self.numbers[id(leaf)][1])

    def value(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) in self.numbers:
            self.values[id(leaf)] = self.fill(*self.numbers.pop(id(leaf)))
        if id(leaf) not in self.values:
            if _private.is_fake(leaf):
                raise NotDirect(
                    "mismatch", f"{self.node.name} uses a tensor from outside the graph"
                )
            self.values[id(leaf)] = self.graph.add_constant(leaf)
        return self.values[id(leaf)]

    def __torch_dispatch__(
        self, func: _private.OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        way = self.rules.lookup(func, self.node).way
        if way is Way.EXPAND and func is aten.scaled_dot_product_attention.default:
            return self.attend(by_name(func, args, kwargs))
        if way is Way.EXPAND:
            return _private.expand(self, func, args, kwargs, self.on_gpu)
        if _conventions.differs(func) and any(map(self.needs_gradient, leaves((args, kwargs)))):
            with self:
                return _conventions.restate(func, args, kwargs)
        if func is aten.lift_fresh.default and _is_number(args[0]):
            result = func(*args)
            with _private.outside_tracing():
                self.numbers[id(result)] = result, args[0].item()
            return result
        op, operands, named = self.restate(func, args, kwargs)
        with _private.with_symbolic_sizes() if self.is_symbolic else nullcontext():
            result = func(*args, **kwargs)
        if not _only_asks(self.graph, func, result):
            values = self.graph.add_call(op, operands, named, result, self.node)
            self.graph.calls[-1].opaque = way is Way.PYTORCH and has_rule(func)
            _refuse_overlapping_write(self.graph.calls[-1])
            self.track(self.graph.calls[-1])
            for fake, value in zip(leaves(result), leaves(values), strict=True):
                if isinstance(value, Value):
                    self.check(value)
                    self.values[id(fake)] = value
        return result

    def is_tracked(self, leaf: Any) -> bool:
        return id(leaf) in self.values and self.values[id(leaf)].history.tracked

    def needs_gradient(self, leaf: Any) -> bool:
        return torch.is_grad_enabled() and self.is_tracked(leaf)

    def attend(self, named: dict[str, Any]) -> Any:
        """Which kernel computes attention is PyTorch's to decide, by what it would see in eager."""
        op, mask = aten.scaled_dot_product_attention.default, named.get("attn_mask")
        # No fused kernel takes a mask that is broadcast along the keys. Such a mask only zeroes
        # whole rows, which can be done afterwards, at the strides that the unfused result has.
        is_short = named["query"].dtype in (torch.float16, torch.bfloat16)
        rows = named.pop("attn_mask") if self.on_gpu and is_short and _masks_rows(mask) else None
        with _private.requiring_grad([x for x in named.values() if self.is_tracked(x)]):
            result = _private.expand(self, op, (), named, self.on_gpu)
        if rows is None:
            return result
        with self:
            result = aten.mul(result, aten.slice(rows, -1, 0, 1))
            return aten.clone(result, memory_format=torch.contiguous_format)

    def track(self, call: Call) -> None:
        """The daemon differentiates what a plan holds, and would not miss a gradient elsewhere."""
        if _private.is_inside_function():
            raise NotDirect("python_call", f"{self.node.name} hides an autograd.Function")
        call.no_grad, call.region = not torch.is_grad_enabled(), self.region
        if call.no_grad or call.op is aten.detach.default:
            return
        sources = [value for value in values_in((call.args, call.kwargs)) if value.history.tracked]
        for value in (*call.writes, *filter(None, call.results)):
            if value.base and value not in call.writes:
                value.history = value.base.history
            if sources and _is_differentiable(value.fake):
                value.history.tracked = True
                self.graph.parameters = self.parameters
                if not all(v.native for v in (value, *sources)):
                    raise NotDirect("gradients", f"{self.node.name} passes one outside the plan")

    def may_be_cast_once(self, node: torch.fx.Node, result: Any) -> bool:
        """Whether autocast may keep its cast of a weight for another node."""
        has_one_user = node.op == "placeholder" and len(node.users) == 1 and not self.region
        return (
            _private.is_any_autocast_enabled()
            and not has_one_user
            and any(getattr(leaf, "requires_grad", False) for leaf in leaves(result))
        )

    def call(self, args: Any, kwargs: Any, memo: Memo | None) -> Any:
        node = self.node
        visit = memo and memo.visit(node.target, args, kwargs)
        if memo and visit and (repeated := memo.repeat(visit, node)):
            for call in repeated[0]:
                self.track(call)
            return repeated[1]
        if node.op == "call_method":
            result = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            result = node.target(*args, **kwargs)
        if memo and visit:
            memo.learn(visit, result)
        return result

    def run(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """`inputs` are for the placeholders, and then for the attributes."""
        given = [*module.graph.find_nodes(op="placeholder"), *_admission.attributes(module)]
        results = dict(zip(given, inputs, strict=True))
        for node in module.graph.nodes:
            self.node = node
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), results.get)
            if body := _admission.checkpointed(module, node):
                outer, self.regions = self.region, self.regions + 1
                self.region = outer or self.regions
                results[node], self.region = self.run(body, args[1:]), outer
            elif node.op in ("call_method", "call_function"):
                may_repeat = not any(
                    self.may_be_cast_once(x, results[x]) for x in node.all_input_nodes
                )
                results[node] = self.call(args, kwargs, self.memo if may_repeat else None)
        self.results.update(results)
        return args[0]

    def restate(self, op: _private.OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The call as the graph is to have it."""
        if op is aten.lift_fresh.default and not _private.is_fake(constant := args[0]):
            # Each run needs its own copy of a constant, which it may go on to change.
            return aten.clone.default, (self.value(constant),), {}
        if op in _ASSIGNMENTS and args[0].device == self.graph.device:
            args = (self.value(args[0]), *map_leaves(self.assigned, args[1:]))
        args, kwargs = map_leaves(self.value, (args, kwargs))
        if torch.Tag.inplace_view in op.tags:
            if op.overloadpacket not in _RESHAPES_IN_PLACE or args[0] in self.inputs:
                raise NotDirect("aliasing", f"{op} changes a tensor's shape or storage")
            overload = op.__name__.partition(".")[2]
            op = getattr(_RESHAPES_IN_PLACE[op.overloadpacket], overload)
        if op is aten.as_strided.default and args[0].root() in self.inputs:
            raise NotDirect("aliasing", "as_strided depends on where an input lies in its storage")
        return op, args, kwargs

    def check(self, value: Value) -> None:
        if value.base and value.base.native != value.native:
            raise NotDirect("aliasing", f"{self.node.name} views memory in a way that plans cannot")
        if value.native and tuple(map(str, value.sizes)) != tuple(map(str, value.fake.shape)):
            raise NotDirect("aliasing", f"{self.node.name} resizes its argument")


def _signature(tree: Any) -> list[Any]:
    tensors = [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]
    return [(t.dtype, [n if isinstance(n, int) else None for n in t.shape]) for t in tensors]


def _agrees(ours: Any, dynamos: Any) -> bool:
    """Symbolic sizes are not compared: Dynamo may since have learnt more about them."""
    a, b = _signature(ours), _signature(dynamos)
    return len(a) == len(b) and all(
        x[0] == y[0]
        and len(x[1]) == len(y[1])
        and all(None in sizes or sizes[0] == sizes[1] for sizes in zip(x[1], y[1], strict=True))
        for x, y in zip(a, b, strict=True)
    )


def _record(
    module: torch.fx.GraphModule, inputs: Sequence[Any], device: torch.device, rules: Rules
) -> Graph:
    graph = Graph(device)
    fake_mode, fakes = _private.fake_inputs(inputs)
    recorder = _Recorder(graph, fakes, rules)
    with _private.recording(fake_mode), recorder:
        graph.finish(map_leaves(recorder.value, recorder.run(module, fakes)))
    # Both sides now show each tensor as the graph leaves it.
    for node, result in recorder.results.items():
        if "example_value" in node.meta and not _agrees(result, _admission.example(node)):
            raise NotDirect("mismatch", f"{node.name} records with another dtype or other sizes")
    return graph


def record(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    device: torch.device,
    rules: Rules,
    make_runner: Callable[[Graph], Callable[[list[Any]], Any]],
) -> Callable[..., Any]:
    """A function that stands for the module, and calls what `make_runner` makes of its graph."""
    with _stats.timed("record"):
        final_grad_mode = _admission.check(module, inputs)
        _daemon.known_ops()
        with _private.outside_saved_tensor_hooks():
            _conventions.clamps_are_strict()
        held = list(_admission.attributes(module).values())
        try:
            graph = _record(module, [*inputs, *held], device, rules)
        except (GcdError, NotDirect, _private.RestartAnalysis):
            raise
        except Exception as error:
            raise NotDirect("other", f"recording failed: {error}") from error
    runner = make_runner(graph)
    if final_grad_mode == torch.is_grad_enabled():
        return lambda *args: runner([*args, *held])

    def run_and_set_grad_mode(*args: Any) -> Any:
        results = runner([*args, *held])
        torch.set_grad_enabled(final_grad_mode)
        return results

    return run_and_set_grad_mode


def _passes_gradient(call: Call) -> bool:
    made = (*call.writes, *filter(None, call.results))
    return not call.no_grad and any(value.history.tracked for value in made)


def _make_runner(module: torch.fx.GraphModule, graph: Graph) -> Callable[[list[Any]], Any]:
    compilation = _compilation.current()
    calls = [i for i, call in enumerate(graph.calls) if graph.parameters and _passes_gradient(call)]
    allowed = compilation.allowed(
        "gradients",
        len(calls),
        lambda n: compilation.site(graph.calls[calls[n]].node, graph.calls[calls[n]].op),
    )
    if allowed == len(calls):
        _refuse_ambiguous_views(graph)
        outputs = map(_admission.example, leaves(module.graph.output_node().args[0]))
        return runner_type()(graph, [Tracking.of(output) for output in outputs])
    if not allowed:
        raise NotDirect("requested", "a bisection has turned off the daemon's gradients")
    return _eager.after(graph, calls[allowed], Runner)


def compile_direct(
    module: torch.fx.GraphModule, inputs: Sequence[Any], device: torch.device, rules: Rules
) -> Callable[..., Any]:
    def compile_graph(graph: Graph) -> Callable[[list[Any]], Any]:
        try:
            return _make_runner(module, graph)
        except _daemon.Refused as refusal:
            reason = "gradients" if graph.parameters else "aliasing"
            raise NotDirect(reason, str(refusal)) from refusal

    return record(module, inputs, device, rules, compile_graph)
