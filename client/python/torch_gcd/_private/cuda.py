"""PyTorch's libraries and its allocator."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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


_capturing = threading.RLock()


@contextmanager
def delaying_synchronize() -> Iterator[None]:
    """Another thread that begins to wait for the whole device first waits for the end of this."""

    # By this name native/replay.c knows a thread that may still be waiting at the next capture.
    def synchronize(original: Callable[..., None], *args: Any) -> None:
        with _capturing:
            pass
        original(*args)

    names, bindings = ("_cuda_synchronize", "_accelerator_synchronizeDevice"), vars(torch._C)
    with _capturing:
        originals = {name: bindings[name] for name in names if name in bindings}
        try:
            bindings.update({name: partial(synchronize, f) for name, f in originals.items()})
            yield
        finally:
            bindings.update(originals)
