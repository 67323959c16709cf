"""How a tensor lies in its storage."""

from typing import Any

import torch

from torch_gcd._private.symbols import traced_value


def is_expanded(tensor: torch.Tensor) -> bool:
    """This and the next three add no guard: they take a symbol at its traced value."""
    dims = zip(tensor.shape, tensor.stride(), strict=True) if tensor.layout == torch.strided else ()
    return any(traced_value(stride) == 0 and traced_value(size) > 1 for size, stride in dims)


def dims_from_outermost(tensor: torch.Tensor) -> list[int]:
    """Without those of size 1."""
    dims = (d for d in range(tensor.dim()) if traced_value(tensor.shape[d]) != 1)
    return sorted(dims, key=lambda d: -traced_value(tensor.stride()[d]))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether a dimension steps by less than those inside it reach."""
    reach = 0
    for d in reversed(dims_from_outermost(tensor)):
        size, stride = traced_value(tensor.shape[d]), traced_value(tensor.stride(d))
        if stride <= reach:
            return traced_value(tensor.numel()) > 0
        reach += (size - 1) * stride
    return False


def is_row_major(tensor: torch.Tensor) -> bool:
    dims = dims_from_outermost(tensor)
    return dims == sorted(dims)


def span_of(sizes: Any, strides: Any) -> Any:
    """How many elements of a storage lie from the first to the last."""
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return 0 if any(size == 0 for size in sizes) else reach + 1


def lies_within(view: torch.Tensor, owner: torch.Tensor) -> bool:
    """Whether all of its elements are the owner's. This one adds guards."""
    end = view.storage_offset() - owner.storage_offset() + span_of(view.shape, view.stride())
    return bool(end <= owner.numel()) and bool(
        span_of(owner.shape, owner.stride()) == owner.numel()
    )


def copy_of(leaf: Any) -> Any:
    """Of a tensor, with the same strides and no history. Anything else is itself."""
    if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
        return leaf
    memory = leaf.detach().as_strided([span_of(leaf.shape, leaf.stride())], [1])
    return memory.clone().as_strided(leaf.shape, leaf.stride()).detach()
