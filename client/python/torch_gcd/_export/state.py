"""Runs a call under torch.export so that the trace has the state that it leaves for the next.

Left alone, torch.export runs ops for real on a tensor that is no parameter or buffer, and forgets
an assignment to an attribute. Here each tensor gets a fake twin, and an assignment becomes a write.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_gcd._errors import GcdError
from torch_gcd._export.calls import ModelCall
from torch_gcd._export.names import new_name
from torch_gcd._export.snapshot import Change, Snapshot
from torch_gcd._private.export import map_tensors
from torch_gcd._private.tensors import storage_of

# torch.export loses track of a tensor at these.
_GET_DATA, _SET_DATA = (getattr(torch.Tensor.data, name) for name in ("__get__", "__set__"))


class _Swapping(torch.overrides.TorchFunctionMode):
    """Gives ops the twins, and notes which of them are used."""

    def __init__(self, twins: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self.twins = twins
        self.used: set[int] = set()

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.twins.get(id(tensor), tensor)

    def _use(self, tensor: torch.Tensor) -> torch.Tensor:
        self.used.add(id(self.twin(tensor)))
        return self.twin(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # for a higher-order op, which will be refused
            return func(*args, **kwargs or {})
        if func == _SET_DATA:
            raise GcdError("the model assigns to a tensor's .data. Use copy_() in its place")
        args, kwargs = map_tensors(self._use, (args, kwargs or {}))
        return args[0].detach() if func == _GET_DATA else func(*args, **kwargs)


class StatefulRun:
    def __init__(self, call: ModelCall) -> None:
        self.call = call
        self.roots = {(): call.model} | {(name,): value for name, value in call.fixed.items()}
        self.tensors: list[torch.Tensor] = []
        self.names: dict[int, str] = {}  # by the id of each of those
        self.outputs: list[str] = []
        # Assignments that cannot be kept, each with the reason. This trace never reads the tensors.
        self.lost: dict[str, str] = {}
        taken: set[str] = set()
        for path, tensor in Snapshot(self.roots).tensors:
            if id(tensor) not in self.names:
                self.tensors.append(tensor)
                taken.add(self.names.setdefault(id(tensor), new_name(path, taken)))

    def __call__(
        self, inputs: Sequence[torch.Tensor], twins: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """The outputs are contiguous, and have memory of their own."""
        mode, before = _Swapping(dict(zip(self.names, twins, strict=True))), Snapshot(self.roots)
        with mode:
            try:
                named = self.call.run(inputs)
            finally:
                changes = before.undo()
            outputs = [x.clone(memory_format=torch.contiguous_format) for x in named.values()]
        self.outputs = list(named)
        assigned = [tuple(map(mode.twin, _tensors_of(change))) for change in changes]
        assigned = [(old, new) for old, new in assigned if old is not new]
        names = dict(zip(map(id, twins), self.names.values(), strict=True))
        places = [mode.twin(tensor) for _, tensor in before.tensors]
        writes = []
        for old, new in assigned:
            if not (obstacle := _find_obstacle(old, new, assigned, places)):
                writes.append((old, new.clone()))
                continue
            self.lost[names[id(old)]] = f"the model replaces '{names[id(old)]}'{obstacle}"
            if id(old) in mode.used:
                raise GcdError(self.lost[names[id(old)]])
        for old, new in writes:
            old.copy_(new)
        return outputs


def _tensors_of(change: Change) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(change.old, torch.Tensor) and isinstance(change.new, torch.Tensor):
        return change.old, change.new
    raise GcdError(
        f"the model changes '{new_name(change.path, ())}', and an export keeps state only in "
        "tensors that are there from the start. If only its first call does so, call it beforehand"
    )


def _find_obstacle(
    old: torch.Tensor, new: torch.Tensor, assigned: Sequence[Any], places: list[torch.Tensor]
) -> str | None:
    """Why a copy into the old tensor would not do what the assignment does."""
    if (old.dtype, old.device, str(old.shape)) != (new.dtype, new.device, str(new.shape)):
        return (
            " with a tensor of another shape or dtype. Give it a fixed size, as a static cache has"
        )
    if sum(storage_of(x) == storage_of(old) for x in places) > 1:
        return ", whose memory it also holds under another name"
    replacements = {id(was): now for was, now in assigned}
    if sum(storage_of(replacements.get(id(x), x)) == storage_of(new) for x in places) > 1:
        return " with a tensor whose memory it also holds under another name"
    return None
