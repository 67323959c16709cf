"""The route through AOTAutograd, which hands over forward and backward as graphs of plain ops."""

import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_gcd import _compilation, _daemon, _native, _private, _stats, _text
from torch_gcd._debug.verify import runner_type
from torch_gcd._errors import GcdError
from torch_gcd._graph import Call, Graph, Value
from torch_gcd._rules import Rules, Way, has_rule
from torch_gcd._runner import NotRun, Runner, refuse_double_backward

aten = torch.ops.aten
_PYTORCHS_NAMESPACES = ("aten", "prim", "prims", "_c10d_functional")


def _detach(call: Call) -> bool:
    """Has PyTorch make the call's views. These graphs write to no view, so a copy will do too."""
    views = [result for result in call.results if result and result.base]
    for view in views:
        view.base = None
    call.opaque |= bool(views)
    return bool(views)


def _is_arithmetic(node: torch.fx.Node) -> bool:
    """Whether it works out a number from sizes, which the number's symbols say just as well."""
    is_number = isinstance(node.meta.get("val"), _private.Symbolic | int | float)
    return is_number and (
        not isinstance(node.target, _private.OpOverload) or node.target.__name__.startswith("sym_")
    )


def _add_call(graph: Graph, node: torch.fx.Node, args: Any, kwargs: Any, rules: Rules) -> Any:
    assert callable(node.target)
    if "val" not in node.meta and node.users:
        raise GcdError(f"nothing is known of the result of {node.name}")
    op = node.target
    if op is torch.ops.prims.convert_element_type.default:
        op, args, kwargs = aten._to_copy.default, args[:1], {"dtype": args[1]}
    results = graph.add_call(op, args, kwargs, node.meta.get("val"), node)
    call = graph.calls[-1]
    if isinstance(node.target, _private.OpOverload) and has_rule(node.target):
        call.opaque = rules.lookup(node.target, node).way is Way.PYTORCH
    crosses = any(r and r.base and not (r.native and r.base.native) for r in call.results)
    reaches_into_input = node.target is aten.as_strided.default and args[0].root() in graph.inputs
    if crosses or reaches_into_input or not isinstance(node.target, _private.OpOverload):
        _detach(call)
    return results


def _translate(module: torch.fx.GraphModule, device: torch.device, rules: Rules) -> Graph:
    graph = Graph(device)
    results: dict[torch.fx.Node, Any] = {}
    for node in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
        if node.op == "placeholder":
            value = graph.add_input(fake := node.meta.get("val"))
            results[node] = fake if isinstance(fake, _private.Symbolic) else value
        elif node.op == "get_attr":
            found = operator.attrgetter(node.target)(module)
            results[node] = graph.add_constant(found) if torch.is_tensor(found) else found
        elif node.op == "output":
            graph.finish(args[0])
        elif node.target is operator.getitem and not isinstance(args[0], Value):
            results[node] = args[0][args[1]]
        elif _is_arithmetic(node):
            results[node] = node.meta["val"]
        else:
            results[node] = _add_call(graph, node, args, kwargs, rules)
    return graph


def _compile(
    module: torch.fx.GraphModule, device: torch.device, rules: Rules, is_backward: bool
) -> Runner:
    with _stats.timed("record"):
        graph = _translate(module, device, rules)
    while True:
        try:
            return runner_type()(graph, is_backward=is_backward)
        except _daemon.Refused as refusal:
            if not _detach(graph.calls[refusal.call]):
                raise


def _extent(tensor: torch.Tensor) -> range:
    reach = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start = tensor.data_ptr()
    return range(start, start + (reach + 1) * tensor.element_size() if tensor.numel() else start)


def _refuse_overlap(args: Sequence[Any], mutated: list[int]) -> None:
    """AOTAutograd assumes that inputs which were apart when it traced them stay so."""
    sharers: dict[int | None, list[int]] = {}
    for position, arg in enumerate(args):
        if type(arg) in _private.PLAIN_TENSOR_TYPES and arg.layout == torch.strided:
            sharers.setdefault(_private.storage_of(arg), []).append(position)
    for group in sharers.values():
        for written in (position for position in group if len(group) > 1 and position in mutated):
            a = _extent(args[written])
            for other in group:
                b = _extent(args[other])
                if other != written and max(a.start, b.start) < min(a.stop, b.stop):
                    raise NotRun(
                        f"inputs {written} and {other} overlap, and the graph writes to one"
                    )


@dataclass
class _Part:
    runner: Runner
    mutated: list[int]

    def __call__(self, args: list[Any]) -> Any:
        if self.runner.is_backward:
            refuse_double_backward()
        if self.mutated:
            _refuse_overlap(args, self.mutated)
        return self.runner(args)

    def load(self) -> None:
        self.runner.load()


@functools.cache
def _identity() -> str:
    """Of the daemon, and of the classes here, whose objects the cache holds."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return _native.build + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _cache_tag(module: torch.fx.GraphModule, device: torch.device) -> str | None:
    """What AOTAutograd's key lacks. It cannot cover a custom op's definition: then None."""
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    for target in (node.target for graph in graphs for node in graph.nodes):
        is_op = isinstance(target, _private.OpOverload | _private.OpOverloadPacket)
        if is_op and str(target).partition(".")[0] not in _PYTORCHS_NAMESPACES:
            return None
    autocast = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    ]
    cuda = torch.backends.cuda
    kernels = [
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        torch.backends.cudnn.enabled,
    ]
    return f"gcd {_identity()} {_text.flags(device)} {autocast} {kernels}"


def compile_via_aot(
    module: torch.fx.GraphModule, inputs: Sequence[Any], device: torch.device, rules: Rules
) -> Callable[..., Any]:
    compilation = _compilation.current()

    def compile_part(part: torch.fx.GraphModule, is_backward: bool) -> _Part:
        count = len(part.graph.find_nodes(op="placeholder"))
        with compilation.active():  # a backward that fails is tried again when it is needed
            runner = _compile(part, device, rules, is_backward)
        return _Part(runner, [] if is_backward else aot.mutated_inputs(count))

    with _stats.timed("aot"):
        from torch_gcd._private import aot

        is_uncached = rules.overrides or compilation.is_watched or _daemon.cache_use() == "off"
        tag = None if is_uncached else _cache_tag(module, device)
        return aot.compile_parts(module, inputs, compile_part, tag)
