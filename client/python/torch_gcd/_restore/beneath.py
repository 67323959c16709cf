"""Facts about what a graph calls. Dynamo does not look inside those functions, but the recorder
runs them, and they may have been patched."""

import types
from collections.abc import Iterator
from typing import Any

import torch

from torch_gcd._dynamo.flex import attend_flexibly
from torch_gcd._dynamo.hidden import is_hidden
from torch_gcd._private.dynamo import contexts_of
from torch_gcd._private.ops import is_custom_op
from torch_gcd._private.restore.state import NAMESPACES
from torch_gcd._private.triton import launches_in
from torch_gcd._restore.code import is_users, words_in
from torch_gcd._restore.describe import C_CALLABLES, OPS, Describer
from torch_gcd._restore.entry import Doubt
from torch_gcd._restore.gather import Gatherer

_FOLLOWED = {getattr(space, "__file__", None) for space in NAMESPACES}


def _nodes(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            if contexts_of(part):
                raise Doubt("its graph has a checkpoint whose policy may change")
            if any(is_hidden(n) and n.target is not attend_flexibly for n in part.graph.nodes):
                raise Doubt("its graph runs code that Dynamo has not read")
            yield from part.graph.nodes


def _require_stock(name: str, value: Any) -> list[types.CodeType]:
    """Nothing notes what the user's code reads while it really runs. Gives the value's code, and
    that of the functions which it wraps."""
    if is_custom_op(value):
        raise Doubt(f"its graph calls the custom op {value}, whose definition may change")
    if isinstance(value, OPS):
        return []
    (describer := Describer()).roughly(value)
    is_known = isinstance(value, (type, types.FunctionType, *C_CALLABLES)) or not callable(value)
    if not is_known or any(map(is_users, describer.codes.values())):
        raise Doubt(f"its graph may call {name}, which is not PyTorch's own")
    return list(describer.codes.values())


class _Walk:
    def __init__(self, gatherer: Gatherer) -> None:
        self.gatherer = gatherer
        self.names: set[str] = set()

    def visit(self, name: str, value: Any) -> None:
        for code in _require_stock(name, value):
            if code.co_filename in _FOLLOWED:
                self.follow(words_in(code))

    def follow(self, names: set[str]) -> None:
        """Any of the names may be that of a function or of a method."""
        fresh, locator = sorted(filter(str.isidentifier, names - self.names)), self.gatherer.locator
        self.names.update(fresh)
        for name in fresh:
            self.visit(f"Tensor.{name}", vars(torch.Tensor).get(name))
            for space in NAMESPACES:
                if callable(value := vars(space).get(name)) and not isinstance(value, type):
                    place = locator.add(locator.of_module(space.__name__), f"getattr(v, {name!r})")
                    self.gatherer.add("outline", place)
                    self.visit(f"{space.__name__}.{name}", value)


def add_facts_beneath(gatherer: Gatherer, module: torch.fx.GraphModule) -> None:
    if launches_in(module):
        raise Doubt("its graph launches a Triton kernel, whose definition may change")
    walk, nodes = _Walk(gatherer), list(_nodes(module))
    gatherer.add_object(torch.Tensor)
    for target in dict.fromkeys(node.target for node in nodes if node.op == "call_function"):
        walk.visit(getattr(target, "__name__", "a function"), target)
        gatherer.add_object(target)
    for name in sorted({str(node.target) for node in nodes if node.op == "call_method"}):
        walk.visit(f"Tensor.{name}", vars(torch.Tensor).get(name))
    for space in NAMESPACES:  # one that is added later could hide another
        gatherer.add("functions", gatherer.locator.of_module(space.__name__), sorted(walk.names))
    for name, method in vars(torch.Tensor).items():
        if name in gatherer.words or (name.startswith("__") and callable(method)):
            _require_stock(f"Tensor.{name}", method)
