"""What the backend asks of the daemon."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

import torch

from torch_gcd import _native, _stats
from torch_gcd._errors import GcdError, Refused
from torch_gcd._graph.origins import origin_of
from torch_gcd._install import nvrtc_dir
from torch_gcd._private.cuda import shim_library
from torch_gcd._progress import showing
from torch_gcd._settings import log, named_target

TUNING = "allow tuning"  # a line of a graph's text


class Located(Protocol):
    """A call of a graph, as far as a message needs it."""

    @property
    def op(self) -> object: ...

    @property
    def node(self) -> torch.fx.Node: ...


class Program(NamedTuple):
    """The daemon's answer for one graph."""

    handle: object
    summary: "_native.Summary"
    is_loaded: bool = True  # else only its plan is known, and its kernels are still to be compiled


def translate(error: _native.Error) -> GcdError:
    message, code, call, _ = error.args
    if code != _native.ERROR_UNSUPPORTED or call < 0:
        return GcdError(message)
    refusal = Refused(message)
    refusal.call = call
    return refusal


@contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except _native.Error as error:
        raise translate(error) from None


@functools.cache
def op_table() -> dict[str, list[str]]:
    """By the name of each op that the daemon knows, how it is done and then its flags."""
    with _stats.timed("connect"), translating_errors():
        rows = map(str.split, _native.ops(nvrtc_dir()).splitlines())
    return {name: facts for name, *facts in rows}


def count_departure(reason: str) -> None:
    with translating_errors():
        _native.count(reason, nvrtc_dir())


def count_restore(seconds_saved: float) -> None:
    """A daemon of release 0.1.0 has no such counter."""
    microseconds = min(max(round(seconds_saved * 1e6), 0), 2**32 - 1)
    with suppress(_native.Error):
        _native.count_restore(microseconds, nvrtc_dir())


@functools.cache
def open_device(device: torch.device) -> object:
    with _stats.timed("load"):
        ordinal = device.index if device.type == "cuda" else _native.EMULATOR
        return _native.open_device(ordinal, shim_library(device))


def _arguments(source: str, device: torch.device) -> tuple[object, str, str, str | None]:
    named = named_target()
    target = named if device.type == "cuda" and named != "emu" else ""
    return open_device(device), source, target, nvrtc_dir()


def inspect(source: str, device: torch.device) -> "_native.Inspection":
    with translating_errors():
        return _native.inspect(*_arguments(source, device))


def _ask(source: str, device: torch.device, skips: "_native.Skips | None", waits: bool) -> Program:
    arguments = _arguments(source, device)
    if skips is not None:
        return Program(*_native.compile(*arguments, skips))
    if not waits:
        try:
            handle, summary = _native.plan(*arguments)
            if summary["outcome"] == "misses":
                return Program(handle, summary, is_loaded=False)
        except _native.Error as error:
            if error.args[2] < 0:  # a call at fault is asked for in earnest, to be counted
                raise
    return Program(*_native.compile(*arguments))


def count_outcome(summary: "_native.Summary") -> None:
    _stats.add(summary["outcome"])
    log.info("gcd: graph %.12s is among the %s", summary["key"], summary["outcome"])


def request(
    source: str,
    device: torch.device,
    calls: Sequence[Located] = (),
    skips: "_native.Skips | None" = None,
    waits: bool = True,
) -> Program:
    """`calls` only serve to say where in the user's program something is. With `skips`, even none,
    the request leaves nothing in the cache."""
    try:
        with showing("compiling and tuning" if TUNING in source else "compiling"):
            program = _ask(source, device, skips, waits)
    except _native.Error as error:
        failure, (message, _, position, _) = translate(error), error.args
        if 0 <= position < len(calls):
            cause = re.sub(r"^line \d+: ", "", message)
            failure.args = (f"{cause} ({origin_of(calls[position].node)})",)
        raise failure from error
    summary = program.summary
    count_outcome(summary)
    _stats.add("request_seconds", summary["request_seconds"])
    _stats.add("load_seconds", summary["load_seconds"])
    _stats.add("opaque_steps", len(summary["opaque"]))
    if summary["times"]:
        log.info("gcd: its choices are\n%s", summary["times"])
    for position, reason in summary["opaque"] if calls else ():
        call = calls[position]
        log.info("gcd: PyTorch runs %s (%s): %s", call.op, origin_of(call.node), reason)
    return program
