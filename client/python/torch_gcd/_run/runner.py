"""Calls libgcd to run a plan, and answers when it calls back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torch_gcd import _native
from torch_gcd._daemon import Program
from torch_gcd._errors import GcdError, NotRun
from torch_gcd._private.modes import (
    has_saved_tensor_hooks,
    is_any_autocast_enabled,
    without_autocast,
)
from torch_gcd._run.cudagraphs import Recordings, Statics, Workspace, library_settings
from torch_gcd._run.picking import Picker, picker
from torch_gcd._run.scope import OpaqueStep, Scope

BACKWARDS_INPUT = "one of backward's"


class _Caller(NamedTuple):
    """What one run of a plan may call back for."""

    runner: "Runner"
    scope: Scope
    statics: Statics
    static_inputs: Sequence[torch.Tensor]

    def step(self, position: int, capsules: list[Any], sizes: list[int]) -> Any:
        return self.runner.steps[position].run(self.scope, capsules, sizes)

    def bind(self, position: int, capsules: list[Any], sizes: list[int]) -> Callable[[], Any]:
        return self.runner.steps[position].bind(self.scope, capsules, sizes)

    def reserve(self, size: int) -> Workspace:
        return Workspace(self.runner.device, size)

    def weights(self) -> tuple[int, int]:
        return self.statics.check(self.static_inputs)


@dataclass(eq=False)
class Runner:
    program: Program
    device: torch.device
    steps: dict[int, OpaqueStep]  # by the position of the call
    recordings: Recordings
    name_of_input: Callable[[int], str]  # by its position in forward
    _statics: dict[bool, Statics] = field(default_factory=dict)

    @functools.cached_property
    def calls_pytorch(self) -> bool:
        return bool(self.program.summary["library"] or self.steps)

    @functools.cached_property
    def _pick_mutated(self) -> Picker:
        return picker(self.program.summary["mutated"])

    def forward(self, scope: Scope, tensors: list[torch.Tensor], scalars: list[int]) -> list[Any]:
        """A hook must see every saved tensor, so then the tape gets none."""
        inputs = [*tensors, *scalars]
        made = self._run(inputs, None, not has_saved_tensor_hooks(), scope)
        if mutated := self._pick_mutated(tensors):
            torch.autograd.graph.increment_version(mutated)
        return made

    def backward(self, scope: Scope, inputs: list[Any], tape: object, is_last: bool) -> list[Any]:
        """It empties `inputs`, and if `is_last` the tape, so that the plan can free as it goes."""
        return self._run(inputs, tape, is_last, scope)

    def _run(self, inputs: list[Any], tape: object, may_take: bool, scope: Scope) -> list[Any]:
        backward = tape is not None
        if not (statics := self._statics.get(backward)):
            statics = self._statics[backward] = Statics(inputs)
        caller = _Caller(self, scope, statics, statics.pick(inputs))
        has_library = self.program.summary["library"] and self.device.type == "cuda"
        settings = library_settings() if has_library else 0
        program, replayer = self.program.handle, self.recordings.replayer
        call = (program, inputs, tape, may_take, caller, replayer, statics.flags, settings)
        try:
            # The graph has autocast's casts already.
            if self.calls_pytorch and is_any_autocast_enabled():
                with without_autocast():
                    made, reason, position = _native.run(*call)
            else:
                made, reason, position = _native.run(*call)
        except _native.Error as error:
            message, code, _, began = error.args
            if code == _native.ERROR_MEMORY:
                raise torch.OutOfMemoryError(f"gcd: {message}") from None
            raise (GcdError if backward or began else NotRun)(message) from error
        if reason:
            name = BACKWARDS_INPUT if backward else self.name_of_input(position)
            self.recordings.warn(reason, name if position >= 0 else None)
        return made
