"""Which kernel computes attention is PyTorch's to decide, by what it would see in eager."""

from typing import Any

import torch

from torch_gcd._private.modes import requiring_grad
from torch_gcd._private.ops import TorchDispatchMode, expand_composite
from torch_gcd._record.checks import is_one_of

aten = torch.ops.aten


def _masks_rows(mask: torch.Tensor | None) -> bool:
    strides = mask.stride() if mask is not None and mask.dtype == torch.bool else ()
    return bool(strides) and is_one_of(strides[-1], 0)


def attend(
    mode: TorchDispatchMode, named: dict[str, Any], tracked: list[torch.Tensor], on_gpu: bool
) -> Any:
    """`tracked` are those of the arguments that require a gradient in eager."""
    # No fused kernel takes a mask that is broadcast along the keys. Such a mask only zeroes
    # whole rows, which can be done afterwards, at the strides that the unfused result has.
    is_short = named["query"].dtype in (torch.float16, torch.bfloat16)
    is_split = on_gpu and is_short and _masks_rows(named.get("attn_mask"))
    rows = named.pop("attn_mask") if is_split else None
    with requiring_grad(tracked):
        result = expand_composite(
            mode, aten.scaled_dot_product_attention.default, (), named, on_gpu
        )
    if rows is None:
        return result
    with mode:
        result = aten.mul(result, aten.slice(rows, -1, 0, 1))
        return aten.clone(result, memory_format=torch.contiguous_format)
