"""What the schema of one of PyTorch's ops says about a call, and what it leaves out."""

from typing import Any

import torch

from torch_gcd._errors import GcdError
from torch_gcd._graph.strides import overlaps_itself
from torch_gcd._graph.trees import leaves
from torch_gcd._private.ops import OpOverload, arguments_of

# Their schemas do not say that they update running statistics, and these arguments do.
_NORMS = ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
_RUNNING_STATISTICS = ("running_mean", "running_var")
_FILLS = (torch.ops.aten.fill_, torch.ops.aten.zero_)
# Their results take the operand's strides, so where that overlaps itself a write shows twice.
SCATTERS = ("select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter")


def name_of_op(op: Any) -> str:
    return str(getattr(op, "__name__", "")).partition(".")[0]


def is_in_place(op: OpOverload) -> bool:
    return name_of_op(op).endswith("_")


def is_tagged_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def by_name(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    names = [argument.name for argument in arguments_of(op)]
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: given[name] for name in names if name in given}


def written_arguments(op: OpOverload, named: dict[str, Any]) -> list[Any]:
    names = [a.name for a in arguments_of(op) if a.alias_info and a.alias_info.is_write]
    if op.overloadpacket.__name__ in _NORMS and named.get("training"):
        names += _RUNNING_STATISTICS
    return [leaf for leaf in leaves([named.get(name) for name in names]) if leaf is not None]


def refuse_overlapping_write(op: Any, target: torch.Tensor) -> None:
    """But for a fill, eager rejects it or gives what the order of its threads makes of it."""
    if op.overloadpacket not in _FILLS and overlaps_itself(target):
        raise GcdError(f"{op} writes to a tensor whose elements share memory")


def draws_numbers(op: Any, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random even without dropout."""
    if not is_tagged_random(op):
        return False
    return "attention" not in str(op) or bool(by_name(op, args, kwargs).get("dropout_p"))
