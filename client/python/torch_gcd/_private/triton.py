"""How PyTorch traces users' Triton kernels."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.triton_kernel_wrap import (
    kernel_side_table,
    triton_kernel_wrapper_mutation,
)
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode

# It takes `kernel_idx`, `constant_args_idx`, `grid`, `tma_descriptor_metadata` and `kwargs`, by
# name. The first two are positions in tables that only this process has.
LAUNCH_KERNEL: Any = triton_kernel_wrapper_mutation
kernel_at: Callable[[int], Any] = kernel_side_table.get_kernel
constants_at = kernel_side_table.get_constant_args


def launches_in(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """With those in its bodies."""
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes if node.target is LAUNCH_KERNEL]


def block_of(descriptor: Any) -> list[int] | None:
    """The block's shape, from an entry of `tma_descriptor_metadata`. None for the early kind."""
    kind, details = descriptor
    return list(details[0]) if kind == "stable" else None


def body_of_triton_op(op: OpOverload, device: torch.device) -> Callable[..., Any] | None:
    """The function that torch.library.triton_op() was given, if the op runs that on the device."""
    definition = OPDEFS.get(op.name())
    if not definition or device.type in definition._backend_fns:
        return None
    expand = definition._torch_dispatch_fns.get(FunctionalTensorMode)
    is_triton_op = expand and expand.__module__ == "torch._library.triton"
    return inspect.getclosurevars(expand).nonlocals.get("fn") if is_triton_op else None
