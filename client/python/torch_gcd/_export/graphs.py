"""From a trace to a graph in text form and its kernels. All that needs PyTorch is refused here."""

import hashlib
import re
from dataclasses import dataclass

import sympy
import torch

from torch_gcd import _native
from torch_gcd._dynamo.corrections import correct
from torch_gcd._errors import GcdError, NotDirect
from torch_gcd._export.directory import bytes_of
from torch_gcd._export.trace import Trace, attention_kernels, users_line
from torch_gcd._graph.graph import Call, Graph, Value
from torch_gcd._graph.rules import Rules, has_flag
from torch_gcd._graph.text import Text, write_text
from torch_gcd._install import nvrtc_dir
from torch_gcd._private.ops import HigherOrderOperator
from torch_gcd._record.recorder import record


@dataclass
class Recorded:
    source: str
    calls: list[Call]
    weights: list[tuple[str, torch.Tensor]]  # the graph's inputs, after the model's own
    written: list[str]  # those of them that it changes
    lost: dict[str, str]  # see StatefulRun


def _refusal(op: object, node: torch.fx.Node, cause: str) -> GcdError:
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = modules[-1].partition(".")[2] if modules else ""
    frames = re.findall(r'File "([^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    place = f"module '{module}'" if module else "the model's own forward"
    return GcdError(f"{op} cannot be exported, in {place}{users_line(frames)}: {cause}")


def _record(trace: Trace) -> Graph:
    for node in trace.module.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            raise _refusal(node.target, node, "it needs PyTorch")
        if node.target is torch.ops.aten.lstm.input:
            raise _refusal(node.target, node, "its state is traced with other sizes than eager's")
        if node.meta.get("unbacked_bindings"):
            raise _refusal(node.target, node, "it needs PyTorch, to read a size or a number")
    fakes = [node.meta["val"] for node in trace.module.graph.find_nodes(op="placeholder")]
    try:
        with attention_kernels(trace.device):
            correct(trace.module, fakes)
            return record(trace.module, fakes, trace.device, Rules())
    except NotDirect as departure:
        for node in trace.module.graph.nodes:
            if node.op == "call_function" and f" {node.target} " in str(departure):
                raise _refusal(node.target, node, f"it needs PyTorch ({departure})") from departure
        raise GcdError(f"the model needs PyTorch: {departure}") from departure


def _refuse_inputs_from_python(trace: Trace, graph: Graph, text: Text) -> None:
    if text.seeded:
        call = next(call for call in graph.calls if has_flag(call.op, "draws"))
        cause = "it draws random numbers. Call eval() on the model, or pass the noise as an input"
        raise _refusal(call.op, call.node, cause)
    names = {symbol: sympy.Symbol(name) for symbol, name in trace.symbol_names.items()}
    for number, _ in text.scalars:
        raise GcdError(
            f"the number {number.xreplace(names)} needs Python. Without it, each Dim must be the "
            "size of some input, and may go only into integer arithmetic"
        )
    if (condition := trace.assumptions.find_unproven()) is not None:
        raise GcdError(
            f"the trace holds only if {condition.xreplace(names)}, which the sizes' ranges do not "
            "ensure. Narrow them with a Dim's min and max, or leave that size static"
        )


def _name_constant(tensor: torch.Tensor) -> str:
    """By its value, so that graphs share one only if it is the same in all."""
    digest = hashlib.blake2b(
        f"{tensor.dtype}{tensor.shape}{tensor.stride()}".encode(), digest_size=8
    )
    digest.update(bytes_of(tensor))
    return f"constant-{digest.hexdigest()}"


def record_trace(trace: Trace) -> Recorded:
    graph = _record(trace)
    text = write_text(graph)
    _refuse_inputs_from_python(trace, graph, text)
    count = len(trace.sizes)
    if graph.edges.uploads or not all(value.native for value in graph.inputs[:count]):
        raise GcdError(
            f"the model and its inputs must all be on one device, such as {trace.device}"
        )
    given: dict[Value, tuple[str | None, torch.Tensor]] = {
        **dict(zip(graph.inputs[count:], trace.weights, strict=True)),
        **{value: (None, tensor) for value, tensor in graph.constants},
    }
    written = []
    for call in graph.calls:
        for name, _ in (given[v.root()] for v in call.writes if v.root() in given):
            if name is None:
                raise _refusal(call.op, call.node, "it writes to a tensor outside the model")
            written.append(name)
    for value, (name, tensor) in given.items():
        if not value.native or tensor.is_meta:
            raise GcdError(f"'{name or 'a constant'}' is a {tensor.type()}, which gcd cannot hold")
    weights = [(name or _name_constant(tensor), tensor) for name, tensor in given.values()]
    convolves = any(call.op is torch.ops.aten.convolution.default for call in graph.calls)
    source = "allow cudnn\n" * (convolves and torch.backends.cudnn.enabled) + text.source
    return Recorded(source, graph.calls, weights, written, trace.lost)


def compile_for(graph: Recorded, target: str) -> bytes:
    try:
        return _native.export_kernels(graph.source, target, nvrtc_dir())
    except _native.Error as error:
        message, _, position, _ = error.args
        if not 0 <= position < len(graph.calls):
            raise GcdError(f"compiling for {target}: {message}") from None
        call = graph.calls[position]
        cause = re.sub(r"^line \d+: (node \d+ \(.*?\): )?", "", message)
        raise _refusal(call.op, call.node, cause) from None
