"""PyTorch's side of CUDA graphs. libgcd decides what to record, and asks here for memory and for
what has become of a function's weights."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd import _daemon, _native
from torch_gcd._collector import collector_paused
from torch_gcd._errors import GcdWarning
from torch_gcd._private.cuda import allocating_in_pool, convolutions_use_tf32, delaying_synchronize
from torch_gcd._private.tensors import base_of, is_static
from torch_gcd._run.picking import picker


class _Pool:
    """For what PyTorch's library ops allocate in a capture. It lasts as long as this object."""

    def __init__(self) -> None:
        self.handle: Any = None


# A stream's workspace may be replaced by a larger one, which takes over its pool.
_pools: weakref.WeakValueDictionary[Any, _Pool] = weakref.WeakValueDictionary()


class Workspace:
    """Memory that recordings on the current stream refer to."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.address = self._memory.data_ptr()
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        self._pool = _pools.setdefault((device, stream), _Pool())
        self._exits = ExitStack()

    def enter(self, stream: int) -> int:
        device, pool = self._memory.device, self._pool
        if device.type == "cuda":
            pool.handle = pool.handle or torch.cuda.graph_pool_handle()
            with ExitStack() as exits:
                # Python launches a Triton kernel, which lets finalizers and other threads run.
                exits.enter_context(collector_paused())
                exits.enter_context(delaying_synchronize())
                exits.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream, device)))
                exits.enter_context(allocating_in_pool(device, pool.handle, owner=pool))
                self._exits = exits.pop_all()
        return 0

    def leave(self) -> int:
        self._exits.close()
        return 0


_lent: dict[int, torch.Tensor] = {}


def lend(constants: list[torch.Tensor]) -> list[torch.Tensor]:
    """A graph that the user is capturing will read these, and may outlive their function."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        _lent.update((id(tensor), tensor) for tensor in constants)
    return constants


def library_settings() -> int:
    """What a recording would freeze and Dynamo does not guard. Without cuDNN, convolutions use
    cuBLAS and its workspace, which recordings on several streams could not share."""
    cudnn = torch.backends.cudnn
    if not cudnn.enabled:
        return 0
    return 1 | (convolutions_use_tf32() << 1) | (cudnn.deterministic << 2)


class _Weight:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._known, self._address = weakref.ref(base_of(tensor)), tensor.data_ptr()

    def is_current(self, tensor: torch.Tensor) -> bool:
        return self._known() is base_of(tensor) and self._address == tensor.data_ptr()

    def is_succeeded_by(self, tensor: torch.Tensor) -> bool:
        """Whether it shows that the call has the same module, or its successor. Modules that stand
        side by side often share a buffer, and seldom a parameter."""
        known = self._known()
        return known is None or (
            known is base_of(tensor)
            and (isinstance(known, torch.nn.Parameter) or not self.is_current(tensor))
        )


class Statics:
    """The static inputs of one plan, as its first call shows them, and the modules that they have
    come from."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.flags = bytes(torch.is_tensor(x) and is_static(x) for x in inputs)
        self.positions = [position for position, flag in enumerate(self.flags) if flag]
        self.pick = picker(self.positions)
        self._modules: list[dict[int, _Weight]] = []
        self._lock = threading.Lock()

    def check(self, picked: Sequence[torch.Tensor]) -> tuple[int, int]:
        """The position of one that has moved or -1, and the number of modules."""
        inputs = dict(zip(self.positions, picked, strict=True))
        fresh = {i: _Weight(inputs[i]) for i in self.positions}
        with self._lock:
            changes = [
                [i for i in fresh if not module[i].is_current(inputs[i])]
                for module in self._modules
            ]
            if not all(changes):
                return -1, len(self._modules)
            for module, changed in zip(self._modules, changes, strict=True):
                if any(module[i].is_succeeded_by(inputs[i]) for i in fresh):
                    module.update(fresh)
                    return changed[0], len(self._modules)
            self._modules.append(fresh)
            return -1, len(self._modules)


@dataclass
class Recordings:
    """Those of one of Dynamo's graphs, forward and backward."""

    replayer: object
    names: list[str]  # of the graph's inputs

    def warn(self, reason: str, name: str | None) -> None:
        message = f"gcd: a function goes on without CUDA graphs: {reason}"
        warnings.warn(f"{message} ({name})" if name else message, GcdWarning, stacklevel=2)


def open_recordings(
    device: torch.device, names: list[str], choice: bool | None, limit: int
) -> Recordings:
    with _daemon.translating_errors():
        return Recordings(_native.new_replayer(_daemon.open_device(device), choice, limit), names)
