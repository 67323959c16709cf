"""PyTorch's libraries and its allocator."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


def shim_library(device: torch.device) -> str:
    return str(Path(torch.__file__).parent / "lib" / f"libtorch_{device.type}.so")


def convolutions_use_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


@contextmanager
def allocating_in_pool(device: torch.device, pool: Any, owner: object) -> Iterator[None]:
    """For the current stream. What is freed stays in the pool until its owner dies. The public
    MemPool will not do: its destructor waits for the GPU, and aborts during another's capture."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)
    weakref.finalize(owner, torch._C._cuda_releasePool, device.index, pool).atexit = False
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)
