"""What runs around the compiled pieces of a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd._private.dynamo import hidden_from_dynamo
from torch_gcd._private.symbols import evaluate_code
from torch_gcd._run.scope import Keep, Scope, remember


@dataclass
class Piece:
    """Like any compiled graph, it takes each of its symbolic sizes to be 2 or more. Dynamo cannot
    guard that of a size that depends on data."""

    compiled: Callable[..., Any]
    eager: Callable[..., Any]
    keeps: list[Keep]  # of the arguments
    least_size: str  # the code that works it out

    def __call__(self, *args: Any) -> Any:
        remember(self.keeps, args, scope := Scope())
        is_usual = evaluate_code(self.least_size, scope.symbols) >= 2
        return (self.compiled if is_usual else self.eager)(*args)


def in_order(x: Any, order: Sequence[int] | None) -> Any:
    """With its dimensions in that order in memory. PyTorch may trace other strides for an op."""
    if order is None or len(order) != x.dim() or x.permute(order).is_contiguous():
        return x
    return x.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


class _WithZeros(torch.autograd.Function):
    """Gives its operands. If any then gets a gradient, the others get zeros."""

    @staticmethod
    def forward(ctx: Any, *operands: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.zeros = [x.new_zeros(()).expand_as(x) for x in operands]
        return operands

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *incoming: Any) -> Any:
        if all(g is None for g in incoming):
            return incoming
        return tuple(
            z.clone() if g is None else g for g, z in zip(incoming, ctx.zeros, strict=True)
        )


class _Tied(torch.autograd.Function):
    """Gives a copy of a constant, as if it came from the source."""

    @staticmethod
    def forward(ctx: Any, constant: torch.Tensor, source: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.zeros = source.new_zeros(()).expand_as(source)
        return constant.clone()

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, incoming: Any) -> Any:
        return None, None if incoming is None else ctx.zeros.clone()


@dataclass
class Branches:
    """Stands for torch.cond, whose gradients do not show which branch was taken."""

    if_true: Callable[..., Any]
    if_false: Callable[..., Any]
    tracked: list[bool]  # for each result, whether it is to require a gradient

    def __call__(self, condition: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
        branch, args = self.if_true if condition else self.if_false, list(operands)
        wanted = [i for i, x in enumerate(args) if torch.is_tensor(x) and x.requires_grad]
        if not (wanted and any(self.tracked)):
            return tuple(branch(*args))
        for i, x in zip(wanted, _WithZeros.apply(*(args[i] for i in wanted)), strict=True):
            args[i] = x
        return tuple(
            _Tied.apply(y, args[wanted[0]]) if is_tracked and not y.requires_grad else y
            for y, is_tracked in zip(branch(*args), self.tracked, strict=True)
        )
