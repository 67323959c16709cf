"""Writes a recorded graph in the text form that libgcd reads (docs/formats.md)."""

import math
import re
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torch_gcd import _stats
from torch_gcd._daemon import TUNING
from torch_gcd._graph.flags import budget_lines, float8_lines, math_flags
from torch_gcd._graph.graph import DTYPES, Call, Graph, Marker, Value, is_held, is_operand
from torch_gcd._graph.rules import has_flag, is_left_to_pytorch
from torch_gcd._graph.schemas import by_name
from torch_gcd._graph.sizes import SizeWriter, is_size, numbers_in
from torch_gcd._graph.trees import leaves
from torch_gcd._private.ops import OpOverload, arguments_of
from torch_gcd._private.symbols import data_dependent_symbols, expression_of
from torch_gcd._triton.launch import Launch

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


def _draws(call: Call) -> bool:
    """Whether the daemon would draw its random numbers."""
    if call.opaque or not (isinstance(call.op, OpOverload) and has_flag(call.op, "draws")):
        return False
    named = by_name(call.op, call.args, call.kwargs)
    is_idle = has_flag(call.op, "drops") and (named.get("train") is False or named.get("p") == 0)
    return not (is_idle or named.get("generator"))


def _shows_new_numbers(value: Value) -> bool:
    return any(map(data_dependent_symbols, numbers_in(value.fake)))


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
        if isinstance(leaf, torch.dtype) and is_held(leaf):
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
        if isinstance(call.op, Marker):
            lists = (*call.args[:2], call.backward.gradients) if call.backward else call.args
            return list(map(self.argument, lists))
        if not isinstance(call.op, OpOverload) or call.opaque:
            raise _Unspellable
        given, left = list(call.args), dict(call.kwargs)
        for argument in arguments_of(call.op)[len(given) :]:
            if left:
                given.append(left.pop(argument.name, argument.default_value))
        return [self.argument(argument) for argument in given]

    def call(self, call: Call) -> tuple[str, list[int]]:
        # Results at the end that nothing uses need not be made, and may be of any kind.
        kept = [(i, result) for i, result in enumerate(call.results) if result]
        least = len(kept) if isinstance(call.op, Marker) else 1
        while len(kept) > least and not (kept[-1][1].used or _shows_new_numbers(kept[-1][1])):
            kept.pop()
        # PyTorch traces some results that nothing uses with the wrong sizes.
        is_opaque = isinstance(call.op, OpOverload) and is_left_to_pytorch(call.op)
        native = [(i, r) for i, r in kept if r.native and (r.used or r.base or not is_opaque)]
        name = re.sub(r"[^\w.]", "_", str(call.op), flags=re.ASCII)
        try:
            # A rule's results are numbered from its first, so none may be left out in between.
            if [i for i, _ in native] != list(range(len(kept))):
                raise _Unspellable
            line = f"{name}({', '.join(self.arguments(call))})"
        except _Unspellable:
            given = list(leaves((call.args, call.kwargs)))
            operands = list(filter(is_operand, given))
            name = name if isinstance(call.op, OpOverload) else "python"
            if isinstance(call.op, Launch):  # a CUDA graph must know of all that it has baked in
                name = Launch.OP
                operands += [leaf for leaf in given if isinstance(leaf, torch.SymFloat)]
            line = f"opaque {name}({self.argument(operands)})"
        if self.graph.parameters:
            line = f"keep {line}" if call.kept else line
            line = f"recompute {call.region} {line}" if call.region else line
            line = f"no_grad {line}" if call.no_grad else line
        if writes := [self.names[value] for value in call.writes if value.native]:
            line += f" writes {', '.join(writes)}"
        if native:
            line += f" : {', '.join(self.type(result) for _, result in native)}"
            line = f"{', '.join(self.define(result) for _, result in native)} = {line}"
        return line, [i for i, result in native if not result.base]


@_stats.timed("record")
def write_text(graph: Graph, tunes: bool = False) -> Text:
    writer = _Writer(graph)
    tensors = [v for v in graph.inputs + [value for value, _ in graph.constants] if v.native]
    roles = dict.fromkeys(graph.parameters, " requires_grad")
    inputs = [f"{writer.define(v)} = input {writer.type(v)}{roles.get(v, '')}" for v in tensors]
    seeded = any(map(_draws, graph.all_calls()))
    inputs += ["%seed = input i64[] seed"] * seeded
    calls = [writer.call(call) for call in graph.all_calls()]
    outputs = [writer.item(leaf) for leaf in leaves(graph.outputs) if is_operand(leaf)]

    shown = {expression_of(n) for v in tensors for n in v.sizes if not isinstance(n, int)}
    scalars = {
        key: name for key, name in writer.sizes.symbols.items() if key[1] or key[0] not in shown
    }
    lines = [
        *math_flags(graph.device),
        *([TUNING] if tunes else []),
        *float8_lines({value.fake.dtype for value in writer.names}),
        *(budget_lines() if graph.parameters else ()),
        *writer.sizes.declarations,
        *inputs,
        *(f"%{name} = input {name}" for name in scalars.values()),
        *(line for line, _ in calls),
        f"output {', '.join(outputs)}\n",
    ]
    return Text("\n".join(lines), list(scalars), [taken for _, taken in calls], seeded)
