"""Writes a recorded graph in the text form that libgcd reads (docs/formats.md)."""

import math
import re
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torch_gcd import _private, _rules
from torch_gcd._graph import DTYPES, Call, Graph, Value, by_name, is_size, leaves
from torch_gcd._sizes import SizeWriter, numbers_in

_WORD = re.compile(r"[\w.:-]{0,256}", re.ASCII)


@dataclass
class Text:
    source: str
    # The plan's inputs are the graph's native inputs and constants, any seed, and then these.
    scalars: list[tuple[sympy.Expr, bool]]  # True for a float, which is passed as its bits
    # By call, which leaves of its result the plan takes.
    taken: list[list[int]]
    seeded: bool


class _Unspellable(Exception):
    pass


def flags(device: torch.device) -> list[str]:
    lines = []
    matmul = torch.backends.cuda.matmul
    if device.type == "cuda" and matmul.fp32_precision == "tf32":
        lines.append("allow tf32")
    if (
        device.type == "cuda"
        and matmul.allow_bf16_reduced_precision_reduction
        and matmul.allow_fp16_reduced_precision_reduction
    ):
        lines.append("allow reduced_precision_sums")
    if torch.are_deterministic_algorithms_enabled():
        lines.append("require determinism")
    return [*lines, f"default {DTYPES[torch.get_default_dtype()]}"]


def _draws(call: Call) -> bool:
    """Whether the daemon would draw its random numbers."""
    op = call.op
    if not isinstance(op, _private.OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = by_name(op, call.args, call.kwargs)
    idle = "dropout" in op.name() and (named.get("train") is False or named.get("p") == 0)
    return _rules.has_rule(op) and not (
        idle or call.opaque or "attention" in op.name() or named.get("generator")
    )


def _shows_new_numbers(value: Value) -> bool:
    numbers = (n for n in numbers_in(value.fake) if isinstance(n, _private.Symbolic))
    return any(_private.is_data_dependent(_private.expression_of(n)) for n in numbers)


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sizes = SizeWriter()
        self.names: dict[Value, str] = {}

    def define(self, value: Value) -> str:
        self.names[value] = f"%{len(self.names)}"
        return self.names[value]

    def type(self, value: Value) -> str:
        text = f"{DTYPES[value.fake.dtype]}[{self.sizes.write_all(value.sizes)}]"
        text += f"{{{self.sizes.write_all(value.strides)}}}"
        if not value.base:
            return text
        offset = self.sizes.write(value.offset - value.root().offset)
        return f"{text}+{offset} in {self.names[value.base]}"

    def item(self, leaf: Any) -> str:
        if isinstance(leaf, Value) and leaf.native:
            return self.names[leaf]
        if is_size(leaf):
            return f"({self.sizes.write(leaf)})"
        if isinstance(leaf, torch.SymFloat) and self.graph.can_evaluate(leaf):
            return f"real({self.sizes.write_real(leaf)})"
        if isinstance(leaf, bool):
            return "true" if leaf else "false"
        if isinstance(leaf, int) and -(2**63) <= leaf < 2**63:
            return str(int(leaf))
        if isinstance(leaf, float):
            return "-nan" if math.isnan(leaf) and math.copysign(1, leaf) < 0 else repr(float(leaf))
        if isinstance(leaf, str) and _WORD.fullmatch(leaf):
            return f'"{leaf}"'
        if isinstance(leaf, torch.dtype) and leaf in DTYPES:
            return DTYPES[leaf]
        # The result's type says all that these decide.
        if (
            leaf is None
            or leaf is torch.strided
            or isinstance(leaf, torch.memory_format | torch.device)
        ):
            return "none"
        raise _Unspellable

    def argument(self, argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self.item, argument))}]"
        return self.item(argument)

    def arguments(self, call: Call) -> list[str]:
        """In the schema's order, with defaults where a later argument is given."""
        if not isinstance(call.op, _private.OpOverload) or call.opaque:
            raise _Unspellable
        given, left = list(call.args), dict(call.kwargs)
        for argument in _private.arguments_of(call.op)[len(given) :]:
            if left:
                given.append(left.pop(argument.name, argument.default_value))
        return [self.argument(argument) for argument in given]

    def call(self, call: Call) -> tuple[str, list[int]]:
        # Results at the end that nothing uses need not be made, and may be of any kind.
        kept = [(i, result) for i, result in enumerate(call.results) if result]
        while len(kept) > 1 and not (kept[-1][1].used or _shows_new_numbers(kept[-1][1])):
            kept.pop()
        # PyTorch traces some results that nothing uses with the wrong sizes.
        is_opaque = isinstance(call.op, _private.OpOverload) and _rules.is_left_to_pytorch(call.op)
        native = [(i, r) for i, r in kept if r.native and (r.used or r.base or not is_opaque)]
        name = re.sub(r"[^\w.]", "_", str(call.op), flags=re.ASCII)
        try:
            # A rule's results are numbered from its first, so none may be left out in between.
            if [i for i, _ in native] != list(range(len(kept))):
                raise _Unspellable
            line = f"{name}({', '.join(self.arguments(call))})"
        except _Unspellable:
            operands = [leaf for leaf in leaves((call.args, call.kwargs)) if is_operand(leaf)]
            name = name if isinstance(call.op, _private.OpOverload) else "python"
            line = f"opaque {name}({self.argument(operands)})"
        if self.graph.parameters:
            line = f"recompute {call.region} {line}" if call.region else line
            line = f"no_grad {line}" if call.no_grad else line
        if writes := [self.names[value] for value in call.writes if value.native]:
            line += f" writes {', '.join(writes)}"
        if native:
            line += f" : {', '.join(self.type(result) for _, result in native)}"
            line = f"{', '.join(self.define(result) for _, result in native)} = {line}"
        return line, [i for i, result in native if not result.base]


def is_operand(leaf: Any) -> bool:
    """Whether the plan supplies it."""
    return leaf.native if isinstance(leaf, Value) else is_size(leaf)


def write(graph: Graph) -> Text:
    writer = _Writer(graph)
    tensors = [v for v in graph.inputs + [value for value, _ in graph.constants] if v.native]
    roles = dict.fromkeys(graph.parameters, " requires_grad")
    inputs = [f"{writer.define(v)} = input {writer.type(v)}{roles.get(v, '')}" for v in tensors]
    seeded = any(map(_draws, graph.calls))
    inputs += ["%seed = input i64[] seed"] * seeded
    calls = [writer.call(call) for call in graph.calls]
    outputs = [writer.item(leaf) for leaf in leaves(graph.outputs) if is_operand(leaf)]

    shown = {_private.expression_of(n) for v in tensors for n in v.sizes if not isinstance(n, int)}
    scalars = {
        key: name for key, name in writer.sizes.symbols.items() if key[1] or key[0] not in shown
    }
    lines = [
        *flags(graph.device),
        *writer.sizes.declarations,
        *inputs,
        *(f"%{name} = input {name}" for name in scalars.values()),
        *(line for line, _ in calls),
        f"output {', '.join(outputs)}\n",
    ]
    return Text("\n".join(lines), list(scalars), [taken for _, taken in calls], seeded)
