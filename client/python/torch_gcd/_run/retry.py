"""Does again what has failed in PyTorch's C shim, so that it raises eager's own exception.

Batch-size finders know an out-of-memory error by its words, and cuDNN's refusal of a size too.
"""

from typing import Any

import torch

from torch_gcd._private.ops import arguments_of
from torch_gcd._private.tensors import from_capsules

# Each library op, with the tokens that its backward takes.
_SEEDED = ("logsumexp", "philox_seed", "philox_offset")
_ATTENTION = {
    "cudnn_attention": ("_scaled_dot_product_cudnn_attention", _SEEDED),
    "flash_attention": ("_scaled_dot_product_flash_attention", _SEEDED),
    "efficient_attention": ("_scaled_dot_product_efficient_attention", _SEEDED),
    "cpu_attention": ("_scaled_dot_product_flash_attention_for_cpu", ("logsumexp",)),
}


def allocate(ordinal: int, elements: int, itemsize: int) -> None:
    device = torch.device("cuda", ordinal) if ordinal >= 0 else torch.device("cpu")
    torch.empty(elements, itemsize, dtype=torch.uint8, device=device)


def _convolve(backward: bool, wanted: int, tensors: list[Any], integers: list[int]) -> None:
    transposed, groups, *steps = integers
    rank = len(steps) // 4
    stride, padding, dilation, extra = (steps[i : i + rank] for i in range(0, 4 * rank, rank))
    args = (*tensors, None, stride, padding, dilation, bool(transposed), extra, groups)
    if backward:
        torch.ops.aten.convolution_backward(*args, [bool(wanted & 1), bool(wanted & 2), False])
    else:
        torch.ops.aten.convolution(*args)


def _attend(
    name: str, backward: bool, wanted: int, tensors: list[Any], causal: bool, reals: list[float]
) -> None:
    forward, tokens = _ATTENTION[name]
    before = ("grad_out", "out", *tokens) if backward else ()
    names = (*before, "query", "key", "value", "attn_bias")
    known: dict[str, Any] = dict(zip(names, tensors, strict=False))
    known |= zip(("dropout_p", "scale"), reals, strict=False)
    known |= {
        "grad_out_": known.get("grad_out"),
        "attn_mask": known.get("attn_bias"),
        "max_q": known["query"].size(2),
        "max_k": known["key"].size(2),
        "is_causal": causal,
        "compute_log_sumexp": wanted > 1,
        "return_debug_mask": False,
        "grad_input_mask": [True, True, True, False],
    }
    op = getattr(torch.ops.aten, f"{forward}_backward" if backward else forward).default
    op(**{argument.name: known.get(argument.name) for argument in arguments_of(op)})


def run_library(
    name: str,
    backward: bool,
    wanted: int,
    capsules: list[Any],
    integers: list[int],
    reals: list[float],
) -> None:
    """The arguments are those of a Library in artifact.proto."""
    tensors = from_capsules(capsules)
    if name == "convolution":
        _convolve(backward, wanted, tensors, integers)
    elif name == "scaled_mm":
        dtype = tensors[4].dtype if tensors[4:] else torch.bfloat16  # a bias must match it
        torch.ops.aten._scaled_mm(*tensors, out_dtype=dtype)
    else:
        _attend(name, backward, wanted, tensors, bool(integers[0]), reals)
