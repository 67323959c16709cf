"""Eager may sort equal elements into any order. Told to keep theirs, it has one answer: gcd's."""

from typing import Any

import torch

from torch_gcd._graph.schemas import by_name
from torch_gcd._private.ops import TorchDispatchMode

SORTS = ("aten.sort", "aten.argsort", "aten.msort", "aten.topk")
_KERNELS = (torch.ops.aten.sort.default, torch.ops.aten.sort.stable, torch.ops.aten.topk.default)


class Stably(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **kwargs or {})
        if op not in _KERNELS:
            return results
        x, given = args[0], by_name(op, args, kwargs or {})
        dim, descending = given.get("dim", -1), given.get("descending", False)
        descending = given.get("largest", True) if "k" in given else descending
        stable = x.sort(stable=True, dim=dim, descending=descending)
        for result, whole in zip(results, stable, strict=True):
            result.copy_(whole.narrow(dim, 0, result.size(dim)) if x.dim() else whole)
        return results
