"""From the arguments of a call to the inputs of its plan."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd._graph.sizes import number_in
from torch_gcd._run.cudagraphs import lend
from torch_gcd._run.picking import Picker, picker
from torch_gcd._run.scope import Keep, Leaf, Scope, remember

_SEEDS = -(2**63), 2**63 - 1


@dataclass
class Inputs:
    """Positions are among the arguments and then the constants."""

    constants: list[torch.Tensor]
    tensors: list[int]  # those that the plan takes
    parameters: list[int]  # which of them, counted among themselves, get a gradient
    is_seeded: bool
    scalars: list[Leaf]
    keeps: list[Keep]
    numbers: dict[str, int]  # by symbol, the argument that is or holds its value

    @functools.cached_property
    def _pick_tensors(self) -> Picker:
        return picker(self.tensors)

    @functools.cached_property
    def pick_parameters(self) -> Picker:
        return picker(self.parameters)

    def gather(
        self, args: Sequence[Any], device: torch.device
    ) -> tuple[Scope, list[torch.Tensor], list[int]]:
        given = [*args, *lend(self.constants)] if self.constants else args
        tensors = list(self._pick_tensors(given))
        if self.is_seeded:
            tensors.append(torch.randint(*_SEEDS, (), device=device))
        scope = Scope()
        remember(self.keeps, given, scope)
        for name, position in self.numbers.items():
            scope.symbols[name] = number_in(given[position])
        return scope, tensors, [scalar.read(scope) for scalar in self.scalars]
