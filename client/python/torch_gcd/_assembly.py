"""Makes the function that Dynamo calls in place of its graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd._dynamo.limits import has_tangent, watching_inner_outputs
from torch_gcd._errors import NotRun, fall_back
from torch_gcd._run.wait import Pending, Switch
from torch_gcd._settings import cache_use


@dataclass
class Parts:
    """A later process assembles a restored frame's function from the same, and has no graph."""

    compiled: Callable[..., Any]
    eager: Callable[..., Any]
    inner_outputs: dict[int, list[int]]
    device: torch.device
    names: list[str]  # of the inputs


Assembled = dict[int, tuple[Callable[..., Any], Parts]]  # by the function's id
_noted: ContextVar[Assembled | None] = ContextVar("noted", default=None)


@contextmanager
def noting_parts() -> Iterator[Assembled]:
    noted: Assembled = {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def assemble(parts: Parts, pending: list[Pending] | None) -> Callable[..., Any]:
    compiled = watching_inner_outputs(parts.inner_outputs, parts.compiled)
    function = or_uncompiled(compiled, parts.eager)
    function = Switch(parts.eager, function, pending) if pending else function
    if (noted := _noted.get()) is not None:
        noted[id(function)] = function, parts
    return function


def or_uncompiled(compiled: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        try:
            if has_tangent(args):
                raise NotRun(
                    "an input has a tangent of forward-mode AD, which the graph would lose"
                )
            return compiled(*args)
        except NotRun as error:
            fall_back(error, is_fatal=cache_use() == "require")
        return eager(*args)

    return run
