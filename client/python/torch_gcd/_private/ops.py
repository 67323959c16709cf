"""Ops and the dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import core_aten_decompositions
from torch._higher_order_ops.out_dtype import out_dtype, out_dtype_dense
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

from torch_gcd._private.modes import is_any_autocast_enabled

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "TorchDispatchMode"]


def ops_in_place(name: str) -> list[OpOverload]:
    """The overloads behind a method such as "add_". There are none for any other name."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    packet = getattr(torch.ops.aten, name, None) if is_in_place else None
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def name_of_collective(op: Any) -> str | None:
    """Of a functional collective, or of the wait for one."""
    is_one = isinstance(op, OpOverload) and op.namespace.startswith("_c10d_functional")
    return op.overloadpacket.__name__ if is_one else None


def arguments_of(op: OpOverload) -> list[Any]:
    return list(op._schema.arguments)


def is_composite(op: OpOverload) -> bool:
    name, key = op.name(), DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


@functools.cache
def backward_definitions() -> dict[Any, Callable[..., Any]]:
    """The ops of autograd's own formulas, which have no rules, in terms of ops that do."""
    table = core_aten_decompositions().items()
    return {op: definition for op, definition in table if "_backward" in op.name()}


def expand_composite(
    mode: TorchDispatchMode, op: OpOverload, args: Any, kwargs: Any, on_gpu: bool
) -> Any:
    """Runs a composite's definition under the mode, from inside the mode's own handler."""
    # A handler runs with autocast off, which would lose the casts of the ops inside. But an op that
    # autocast knows does run so. A view has no casts, and must not be made a view twice.
    keys = (
        DispatchKey.AutocastCUDA if on_gpu else DispatchKey.AutocastCPU,
        DispatchKey.ADInplaceOrView,
    )
    is_plain = any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    with torch.overrides.enable_reentrant_dispatch():
        if is_any_autocast_enabled() and not is_plain:
            with mode:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    with mode:
        return op.decompose(*args, **kwargs)


def expand_out_dtype_under(kind: type[TorchDispatchMode]) -> None:
    """It is the higher-order op by which quantized tensors multiply integers."""

    @out_dtype.py_impl(kind)
    def expand(mode: TorchDispatchMode, *args: Any) -> Any:
        with mode:
            return out_dtype_dense(*args)


def is_custom_op(target: object) -> bool:
    own = "aten", "prim", "prims", "_c10d_functional"
    is_op = isinstance(target, OpOverload | OpOverloadPacket)
    return is_op and str(target).partition(".")[0] not in own


def has_kernel_from_user(op: OpOverload, device: torch.device) -> bool:
    """One that Python has registered over the stock kernel. PyTorch's own are in _native."""
    name = f"{op.namespace}/{op.name().partition('::')[2]}/{device.type.upper()}"
    return name in torch.library._impls and "/_native/" not in torch._C._dispatch_dump(op.name())
