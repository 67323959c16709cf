"""From what a plan has made to the outputs of the call."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd import _native
from torch_gcd._graph.graph import Tracking
from torch_gcd._run.scope import Scope, fill


def view_of(base: torch.Tensor, alias: tuple[Any, ...]) -> torch.Tensor:
    *_, sizes, strides, offset = alias
    offset += base.storage_offset()
    if 0 in strides and base.requires_grad:
        # The gradient of as_strided() would round after each dimension that it sums.
        distinct = [n if stride else min(n, 1) for n, stride in zip(sizes, strides, strict=True)]
        return base.as_strided(distinct, strides, offset).expand(sizes)
    return base.as_strided(sizes, strides, offset)


@dataclass
class Outputs:
    """Positions are among the plan's outputs, of which the last may be there only to be viewed."""

    count: int
    differentiable: list[int]
    copies: list[tuple[int, int]]  # each output that autograd must see copied to an input
    tracking: list[Tracking]
    twins: list[int]  # for each of the graph's own, the first that is the same tensor
    tree: Any  # None if the plan supplies all the outputs

    @functools.cached_property
    def _has_twins(self) -> bool:
        return len(set(self.twins)) < len(self.twins)

    def build(self, made: list[Any], tensors: list[torch.Tensor], scope: Scope) -> Any:
        results = made[: len(self.twins)]
        if self._has_twins or tuple in map(type, results):
            results = self._with_aliases(made, tensors)
        if self.tree is None:
            return results
        scope.tensors = scope.sizes = iter(results)
        return fill(self.tree, scope)

    def _with_aliases(self, made: list[Any], tensors: list[torch.Tensor]) -> list[Any]:
        results: list[Any] = []
        for position, twin in enumerate(self.twins):
            if twin < position:
                results.append(results[twin])
            else:
                is_alias = isinstance(made[position], tuple)
                results.append(self._alias(position, made, tensors) if is_alias else made[position])
        return results

    def _alias(self, position: int, made: list[Any], tensors: list[torch.Tensor]) -> torch.Tensor:
        """Views are made here, so that autograd knows of them."""
        kind, origin = made[position][:2]
        base: torch.Tensor = (made if kind == _native.OUTPUT_VIEW_OF_OUTPUT else tensors)[origin]
        tracking = self.tracking[position]
        if kind == _native.OUTPUT_INPUT:
            return base
        with torch.set_grad_enabled(tracking is Tracking.HISTORY):
            untie = base.requires_grad and tracking is Tracking.NOTHING
            return view_of(base.detach() if untie else base, made[position])
