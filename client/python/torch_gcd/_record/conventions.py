"""Gradients on which releases of PyTorch differ. The daemon's are those of 2.11."""

import functools
from typing import Any

import torch

from torch_gcd._errors import NotDirect
from torch_gcd._graph.schemas import by_name
from torch_gcd._private.modes import outside_tracing
from torch_gcd._private.ops import OpOverload

aten = torch.ops.aten
_CLAMPS = (aten.clamp, aten.clamp_min, aten.clamp_max)
_CLAMPS_IN_PLACE = (aten.clamp_, aten.clamp_min_, aten.clamp_max_)


@functools.cache
def clamps_are_strict() -> bool:
    """Whether a value at a bound gets no gradient. Ask before recording, since this runs ops."""
    with outside_tracing(), torch.inference_mode(False), torch.enable_grad():
        # Calling the node itself starts none of autograd's threads, so the process may still fork.
        node: Any = torch.zeros((), device="cpu", requires_grad=True).clamp_min(0).grad_fn
        return not node(torch.ones((), device="cpu"))


def has_other_gradient(op: OpOverload) -> bool:
    return op.overloadpacket in (*_CLAMPS, *_CLAMPS_IN_PLACE) and clamps_are_strict()


def restate_clamp(op: OpOverload, args: Any, kwargs: Any) -> torch.Tensor:
    """The call, in ops whose gradients are the same in all releases."""
    bounds = by_name(op, args, kwargs)
    x = bounds.pop("self")
    if op.overloadpacket in _CLAMPS_IN_PLACE or any(map(torch.is_tensor, bounds.values())):
        raise NotDirect("gradients", f"this release of PyTorch has its own gradient for {op}")
    tests = {"min": aten.gt, "max": aten.lt}
    inside = [tests[name](x, bound) for name, bound in bounds.items() if bound is not None]
    clamped = op(aten.detach(x), **bounds)
    return torch.where(functools.reduce(aten.logical_and, inside), x, clamped)
