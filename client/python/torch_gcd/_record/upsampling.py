"""Takes F.interpolate's ops to those that eager runs, which the daemon has rules for.

PyTorch's definition of them in C++ cannot take symbolic sizes. The one in Python turns them into
indexing, which rounds otherwise and has a slow gradient.
"""

from collections.abc import Container
from typing import Any

import torch

from torch_gcd._graph.rules import has_rule
from torch_gcd._graph.schemas import by_name
from torch_gcd._private.ops import OpOverload


def is_upsampling(op: OpOverload, excepted: Container[Any]) -> bool:
    is_one = op.namespace == "aten" and "upsample" in op.name() and op.name().endswith(".vec")
    return is_one and has_rule(plain := op.overloadpacket.default) and plain not in excepted


def _scaled(size: Any, factor: float) -> Any:
    return size * int(factor) if factor == int(factor) else torch.sym_int(size * factor)


def upsample(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Without the cast to float32 that autocast adds in eager, since Dynamo has traced none."""
    named = by_name(op, args, kwargs)
    x, factors = named["input"], named["scale_factors"] or ()
    sizes = named["output_size"] or list(map(_scaled, x.shape[2:], factors))
    corners = [named["align_corners"]] if "align_corners" in named else []
    return op.overloadpacket.default(x, sizes, *corners, *factors)
