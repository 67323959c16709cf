"""PyTorch's side of CUDA graphs. libgcd decides what to record, and asks here for memory and for
what has become of a function's weights."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from torch_gcd import _daemon, _native, _private
from torch_gcd._errors import GcdWarning


class Workspace:
    """The memory of a lane's recordings, with a pool for what PyTorch's library ops allocate."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.address = self._memory.data_ptr()
        self._pool: Any = None
        self._exits = ExitStack()
        self._reserved = 0

    def enter(self, stream: int) -> int:
        device = self._memory.device
        if device.type == "cuda":
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            self._reserved = torch.cuda.memory_reserved(device)
            with ExitStack() as exits:
                exits.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream, device)))
                exits.enter_context(_private.allocating_in_pool(device, self._pool, owner=self))
                self._exits = exits.pop_all()
        return 0

    def leave(self) -> int:
        self._exits.close()
        device = self._memory.device
        return torch.cuda.memory_reserved(device) - self._reserved if self._pool else 0


def library_settings() -> int:
    """What a recording would freeze and Dynamo does not guard. Without cuDNN, convolutions use
    cuBLAS and its workspace, which recordings on several streams could not share."""
    cudnn = torch.backends.cudnn
    if not cudnn.enabled:
        return 0
    return 1 | (_private.convolutions_use_tf32() << 1) | (cudnn.deterministic << 2)


class _Weight:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._known, self._address = weakref.ref(_private.base_of(tensor)), tensor.data_ptr()

    def is_current(self, tensor: torch.Tensor) -> bool:
        return self._known() is _private.base_of(tensor) and self._address == tensor.data_ptr()

    def is_succeeded_by(self, tensor: torch.Tensor) -> bool:
        """Whether it shows that the call has the same module, or its successor. Modules that stand
        side by side often share a buffer, and seldom a parameter."""
        known = self._known()
        return known is None or (
            known is _private.base_of(tensor)
            and (isinstance(known, torch.nn.Parameter) or not self.is_current(tensor))
        )


class Statics:
    """The static inputs of one plan, as its first call shows them, and the modules that they have
    come from."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.flags = bytes(torch.is_tensor(x) and _private.is_static(x) for x in inputs)
        self.positions = [position for position, flag in enumerate(self.flags) if flag]
        self._modules: list[dict[int, _Weight]] = []
        self._lock = threading.Lock()

    def check(self, inputs: Any) -> tuple[int, int]:
        """The position of one that has moved or -1, and the number of modules."""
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


class Function:
    """The recordings of one of Dynamo's graphs, forward and backward."""

    def __init__(
        self, device: torch.device, names: list[str], choice: bool | None, limit: int
    ) -> None:
        try:
            self.replayer = _native.new_replayer(_daemon.open_device(device), choice, limit)
        except _native.Error as error:
            raise _daemon.explain(error) from None
        self.names = names

    def warn(self, reason: str, name: str | None) -> None:
        message = f"gcd: a function goes on without CUDA graphs: {reason}"
        warnings.warn(f"{message} ({name})" if name else message, GcdWarning, stacklevel=2)
