"""Which kernel computes attention is PyTorch's to decide, by what it would see in eager."""

from typing import Any

import torch

from torch_gcd._graph.flags import allows_any_attention
from torch_gcd._private.modes import requiring_grad
from torch_gcd._private.ops import TorchDispatchMode, expand_composite
from torch_gcd._record.checks import is_one_of

aten = torch.ops.aten


def has_no_fused_kernel(named: dict[str, Any]) -> bool:
    """No fused kernel of PyTorch's for a GPU takes a mask that is broadcast along the keys, as
    transformers makes one. The daemon's own do, so it is given the call as it is."""
    mask, is_short = named.get("attn_mask"), named["query"].dtype in (torch.float16, torch.bfloat16)
    if mask is None or mask.dtype != torch.bool or not mask.dim():
        return False
    return is_short and is_one_of(mask.stride(-1), 0) and allows_any_attention()


def attend(
    mode: TorchDispatchMode, named: dict[str, Any], tracked: list[torch.Tensor], on_gpu: bool
) -> Any:
    """`tracked` are those of the arguments that require a gradient in eager."""
    with requiring_grad(tracked):
        return expand_composite(mode, aten.scaled_dot_product_attention.default, (), named, on_gpu)
