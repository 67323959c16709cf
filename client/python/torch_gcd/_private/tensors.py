"""What PyTorch knows of a tensor and does not publish."""

import torch
from torch._subclasses.fake_tensor import FakeTensor

PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)
to_capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
# Its namesake for a single capsule never drops the handle, and so leaks the tensor.
from_capsules = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor  # by a function transform
memory_format_of = torch._prims_common.suggest_memory_format


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_batched(tensor: torch.Tensor) -> bool:
    return is_wrapped(tensor) or torch._C._functorch.is_legacy_batchedtensor(tensor)


def storage_of(tensor: torch.Tensor) -> int | None:
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_static(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter, a buffer or marked as one that stays, or a view of all of one."""
    base = base_of(tensor)
    is_marked = isinstance(base, torch.nn.Parameter) or hasattr(base, "_dynamo_static_input_type")
    return is_marked and tensor.numel() >= base.numel()


def is_gradient_watched(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and (tensor.retains_grad or bool(tensor._backward_hooks))


def may_overlap(sharers: list[torch.Tensor]) -> bool:
    """As AOTAutograd judges it."""
    return len(torch._C._dynamo.guards.compute_overlapping_tensors(sharers, symbolic=False)) > 1


def comes_from_function(tensor: torch.Tensor) -> bool:
    """Whether its backward is that of an autograd.Function."""
    return isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)
