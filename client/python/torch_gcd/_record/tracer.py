"""Knows which of the graph's values each fake tensor stands for, while ops are recorded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torch_gcd._errors import NotDirect
from torch_gcd._graph.graph import Call, Graph, Value
from torch_gcd._private.modes import (
    depth_in_fake_mode,
    with_symbolic_sizes,
)
from torch_gcd._private.ops import (
    TorchDispatchMode,
)
from torch_gcd._private.tensors import is_fake
from torch_gcd._record.aliases import Copies
from torch_gcd._record.scalars import Scalars

aten = torch.ops.aten


class Tracer(TorchDispatchMode):
    """Dispatcher adds what becomes of each op."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph = graph
        self.node: Any = None  # the FX node that is running
        self.values = {id(fake): graph.add_input(fake) for fake in inputs}
        self.inputs = set(graph.inputs)
        for value in graph.inputs:
            value.history.tracked = getattr(value.fake, "requires_grad", False)
        self.parameters = [v for v in graph.inputs if v.history.tracked and v.native]
        self.region = 0  # to recompute
        self.numbers: dict[int, tuple[torch.Tensor, Any]] = {}  # one-element constants, until used
        self.scalars = Scalars(graph, self.values, self.add_input)
        self.copies = Copies()
        self.aliases: list[torch.Tensor] = []  # kept alive, as `values` has their ids
        self.is_recording, self.follows_autograd, self.depth = True, False, 0

    def define(self, fake: torch.Tensor) -> Value:
        self.values[id(fake)] = value = self.graph.new_value(fake)
        return value

    def alias(self, fake: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """Makes `other` stand for the same value."""
        self.values[id(other)] = self.value(fake)
        self.aliases.append(other)
        return other

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        before, self.is_recording = self.is_recording, False
        with with_symbolic_sizes():
            yield
        self.is_recording = before

    @contextmanager
    def following_autograd(self) -> Iterator[None]:
        """The ops come from PyTorch's autograd, and the daemon is to differentiate none."""
        before = self.follows_autograd, self.depth
        self.follows_autograd, self.depth = True, depth_in_fake_mode()
        yield
        self.follows_autograd, self.depth = before

    @contextmanager
    def recording_apart(self) -> Iterator[list[Call]]:
        """Into a list of their own, whose values the calls outside never use."""
        outer, numbers, region = self.graph.calls, dict(self.numbers), self.region
        self.graph.calls, self.region = [], 0
        with torch.no_grad(), self.scalars.apart():
            yield self.graph.calls
        self.graph.calls, self.numbers, self.region = outer, numbers, region

    def fill(self, fake: torch.Tensor, number: Any) -> Any:
        named = {"dtype": fake.dtype, "device": fake.device}
        args = (list(fake.shape), number)
        value = self.graph.add_call(aten.full.default, args, named, fake, self.node)
        self.scalars.note(self.graph.calls[-1])
        return value

    def add_input(self, fake: torch.Tensor) -> None:
        self.values[id(fake)] = value = self.graph.add_input(fake)
        self.inputs.add(value)

    def value(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) in self.numbers:
            self.values[id(leaf)] = self.fill(*self.numbers.pop(id(leaf)))
        if id(leaf) not in self.values:
            if is_fake(leaf):
                raise NotDirect(
                    "mismatch", f"{self.node.name} uses a tensor from outside the graph"
                )
            self.values[id(leaf)] = self.graph.add_constant(leaf)
        return self.values[id(leaf)]

    def is_tracked(self, leaf: Any) -> bool:
        return id(leaf) in self.values and self.values[id(leaf)].history.tracked

    def needs_gradient(self, leaf: Any) -> bool:
        return torch.is_grad_enabled() and not self.follows_autograd and self.is_tracked(leaf)
