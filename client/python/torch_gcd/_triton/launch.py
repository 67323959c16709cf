"""One launch of a Triton kernel, as the op of an opaque step.

A kernel is given bare pointers, and may reach wherever their storages do. So the step's operands
are the tensors that own the memory, and the kernel's arguments are made again as views of those.
"""

import copy
import functools
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from torch_gcd._errors import GcdError
from torch_gcd._graph.strides import span_of

Grid = tuple[int, int, int]
# The position of its owner, its sizes, its strides, and its offset from the owner's first element.
Place = tuple[int, Sequence[int], Sequence[int], int]


class _Untuned(Exception):
    """The autotuner has no choice for these arguments yet."""


def _refuse_to_tune(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Untuned


def _view(owners: list[torch.Tensor], place: Place) -> torch.Tensor:
    position, sizes, strides, offset = place
    owner = owners[position]
    return owner.as_strided(sizes, strides, owner.storage_offset() + offset)


def _memory_of(owner: torch.Tensor) -> torch.Tensor:
    return owner.as_strided([span_of(owner.shape, owner.stride())], [1])


@dataclass(eq=False)
class Launch:
    OP = "gcd.triton"  # in the text form

    kernel: Any  # a JITFunction, or an Autotuner around one
    constants: dict[str, Any]
    blocks: dict[str, list[int]]  # the block's shape, for each argument that is a descriptor
    written: list[int]  # positions among the owners

    def __str__(self) -> str:
        return f"the Triton kernel {getattr(self.kernel, 'base_fn', self.kernel).__name__}"

    def __call__(
        self,
        owners: list[torch.Tensor],
        places: dict[str, Place],
        numbers: dict[str, Any],
        grids: list[Grid],
    ) -> None:
        """There is a grid for each of an autotuner's configurations."""
        named = self.constants | numbers | {name: _view(owners, at) for name, at in places.items()}
        for name, block in self.blocks.items():
            from triton.tools.tensor_descriptor import TensorDescriptor

            named[name] = TensorDescriptor.from_tensor(named[name], block)
        grid = grids[0] if len(grids) == 1 else functools.partial(self._choose_grid, grids)
        is_on_gpu = bool(owners) and owners[0].is_cuda
        with torch.cuda.device(owners[0].device) if is_on_gpu else nullcontext():
            with suppress(_Untuned):
                self._tuned[grid](**named)
                return
            if is_on_gpu and torch.cuda.is_current_stream_capturing():
                raise GcdError(f"{self} must be autotuned first: run it once outside the capture")
            self._tune([_memory_of(owners[i]) for i in self.written], grid, named)
            self.kernel[grid](**named)

    @functools.cached_property
    def _tuned(self) -> Any:
        """The kernel, sharing its choices, but raising _Untuned where it would make one."""
        if not hasattr(self.kernel, "configs"):
            return self.kernel
        twin = copy.copy(self.kernel)
        twin.early_config_prune = _refuse_to_tune
        return twin

    def _tune(self, written: list[torch.Tensor], grid: Any, named: dict[str, Any]) -> None:
        """The trials must leave no trace. Dynamo may have dropped the user's `restore_value`."""
        originals = [memory.clone() for memory in written]
        self.kernel[grid](**named)
        for memory, original in zip(written, originals, strict=True):
            memory.copy_(original)

    def _choose_grid(self, grids: list[Grid], named: dict[str, Any]) -> Grid:
        """One configuration may set only some of the values that another does."""
        fitting = (
            (len(config.kwargs), grid)
            for config, grid in zip(self.kernel.configs, grids, strict=True)
            if all(named.get(name, value) == value for name, value in config.kwargs.items())
        )
        return max(fitting)[1]
