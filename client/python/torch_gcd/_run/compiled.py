"""What both routes make of a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from torch_gcd._daemon import Program
from torch_gcd._errors import GcdError
from torch_gcd._graph.graph import Edges, Graph
from torch_gcd._private.modes import apply_function
from torch_gcd._run.autograd import GcdFunction
from torch_gcd._run.cudagraphs import Recordings
from torch_gcd._run.inputs import Inputs
from torch_gcd._run.outputs import Outputs
from torch_gcd._run.runner import BACKWARDS_INPUT, Runner
from torch_gcd._run.scope import OpaqueStep, Scope


@dataclass(eq=False)
class CompiledGraph:
    """It can be pickled, and must then be loaded again."""

    source: str
    device: torch.device
    is_backward: bool
    inputs: Inputs
    steps: dict[int, OpaqueStep]
    outputs: Outputs
    late_slots: list[int] | None  # of the scope, for backward's steps; None if it can have none
    runner: Runner | None = None
    # The arguments that a later piece may write to. Unless it is None, so may it to any output.
    overwritten: list[int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"runner": None}

    def load(self, program: Program, recordings: Recordings) -> None:
        if {position for position, _ in program.summary["opaque"]} - set(self.steps):
            raise GcdError("the daemon leaves other calls to PyTorch than the one that was cached")
        names, tensors, is_backward = recordings.names, self.inputs.tensors, self.is_backward

        def name_of_input(position: int) -> str:
            is_named = position < len(tensors) and tensors[position] < len(names)
            name = names[tensors[position]] if is_named and position >= 0 else f"input {position}"
            return BACKWARDS_INPUT if is_backward else name

        self.runner = Runner(program, self.device, self.steps, recordings, name_of_input)

    def __call__(self, args: Sequence[Any]) -> Any:
        assert self.runner
        scope, tensors, scalars = self.inputs.gather(args, self.device)
        if self.outputs.differentiable:
            made = self._run_under_autograd(scope, tensors, scalars)
        else:
            made = self.runner.forward(scope, tensors, scalars)
        return self.outputs.build(made, tensors, scope)

    def _run_under_autograd(
        self, scope: Scope, tensors: list[torch.Tensor], scalars: list[int]
    ) -> list[Any]:
        made: list[Any] = []
        call = (self, scope, tensors, scalars, made)
        with torch.enable_grad():
            results = apply_function(GcdFunction, call, *self.inputs.pick_parameters(tensors))
            for position, result in zip(self.outputs.differentiable, results, strict=True):
                made[position] = result
            for position, target in self.outputs.copies:
                tensors[target].copy_(made[position])
        return made


@dataclass
class StandIn:
    """Takes the place of Dynamo's graph, from which a Graph was recorded."""

    function: Callable[[Sequence[Any]], Any]
    edges: Edges
    device: torch.device

    @staticmethod
    def of(graph: Graph, function: Callable[[Sequence[Any]], Any]) -> "StandIn":
        return StandIn(function, graph.edges, graph.device)

    def __call__(self, *args: Any) -> Any:
        edges = self.edges
        given = [*args, *edges.held]
        for position, path in edges.inner:
            given.append(attrgetter(path)(given[position]))
        # A fill takes its value at once, as eager's op would. A copy could wait for the GPU.
        for position in edges.uploads:
            scalar = given[position]
            given.append(torch.full((), scalar.item(), dtype=scalar.dtype, device=self.device))
        results = self.function(given)
        if edges.wrappings:
            results, parts = list(results[: -edges.parts]), iter(results[-edges.parts :])
            for position, wrapping in edges.wrappings.items():
                results[position] = wrapping.put_together(parts)
        if edges.final_grad_mode is not None:
            torch.set_grad_enabled(edges.final_grad_mode)
        return results
