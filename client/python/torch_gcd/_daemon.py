"""What the backend asks of the daemon."""

import functools
import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from torch_gcd import _native, _private, _stats
from torch_gcd._errors import GcdError
from torch_gcd._graph import Graph
from torch_gcd._install import nvrtc_dir

log = logging.getLogger("torch_gcd")
if os.environ.get("GCD_LOG", "").lower() in ("info", "debug"):
    log.setLevel(os.environ["GCD_LOG"].upper())
    log.addHandler(logging.StreamHandler())

_EMULATOR = -1
_OUTCOMES = ("misses", "hits", "joined")


class Refused(GcdError):
    """The graph is right, and the daemon cannot compile call number `call` as it is stated."""

    call = -1


def describe(node: torch.fx.Node) -> str:
    """Where in the user's program a node comes from. The daemon never learns this."""
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    places = re.findall(r'File "([^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    return ", ".join([*modules[-1:], *(":".join(place) for place in places[-1:])]) or node.name


def explain(error: _native.Error, graph: Graph | None = None) -> GcdError:
    message, code, call, _ = error.args
    if graph and 0 <= call < len(graph.calls):
        message = f"{re.sub(r'^line [0-9]+: ', '', message)} ({describe(graph.calls[call].node)})"
    if code != _native.ERROR_UNSUPPORTED or call < 0:
        return GcdError(message)
    refusal = Refused(message)
    refusal.call = call
    return refusal


@functools.cache
def known_ops() -> dict[str, str]:
    """The way in which each op with a rule is done: "compile" or "library"."""
    try:
        with _stats.timed("connect"):
            words = _native.ops(nvrtc_dir()).split()
        return dict(zip(words[::2], words[1::2], strict=True))
    except _native.Error as error:
        raise explain(error) from None


def count_departure(reason: str) -> None:
    try:
        _native.count(reason, nvrtc_dir())
    except _native.Error as error:
        raise explain(error) from None


@functools.cache
def open_device(device: torch.device) -> object:
    with _stats.timed("load"):
        ordinal = device.index if device.type == "cuda" else _EMULATOR
        return _native.open_device(ordinal, _private.shim_library(device))


class Pending:
    """A program whose plan is known, and whose kernels a thread is waiting for.

    The thread loads nothing: on a GPU that could spoil another's capture, or meet a collective.
    """

    def __init__(self, program: object, source: str, device: torch.device, target: str) -> None:
        self._program, self._device, self._request = program, device, (source, target, nvrtc_dir())
        self._error: _native.Error | None = None
        self._thread = threading.Thread(target=self._ask, name="gcd", daemon=True)
        self._thread.start()

    def _ask(self) -> None:
        try:
            _native.compile(None, *self._request)
        except _native.Error as error:
            self._error = error

    def is_ready(self) -> bool:
        return not self._thread.is_alive()

    def load(self) -> None:
        """Waits if need be. Afterwards the program can run."""
        with _stats.timed("request"):
            self._thread.join()
        if self._error:
            raise explain(self._error)
        try:
            loaded, summary = _native.compile(open_device(self._device), *self._request)
        except _native.Error as error:
            raise explain(error) from None
        _native.adopt(self._program, loaded)
        _stats.add("request_seconds", summary["request_seconds"])
        _stats.add("load_seconds", summary["load_seconds"])


_pending: ContextVar[list[Pending] | None] = ContextVar("pending", default=None)


@contextmanager
def deferring(enabled: bool) -> Iterator[list[Pending]]:
    """Within it, a graph that misses is only planned, and joins the list."""
    pending: list[Pending] = []
    token = _pending.set(pending if enabled else None)
    try:
        yield pending
    finally:
        _pending.reset(token)


def _request(source: str, device: torch.device, target: str) -> tuple[object, "_native.Summary"]:
    if (pending := _pending.get()) is not None:
        program, summary = _native.plan(open_device(device), source, target, nvrtc_dir())
        if _OUTCOMES[summary["source"]] == "misses":
            pending.append(Pending(program, source, device, summary["target"]))
            return program, summary
    return _native.compile(open_device(device), source, target, nvrtc_dir())


def compile_graph(
    source: str, device: torch.device, graph: Graph | None = None
) -> tuple[object, "_native.Summary"]:
    """`graph` only serves to say where in the user's program something is."""
    named = os.environ.get("GCD_TARGET", "")
    target = named if device.type == "cuda" and named != "emu" else ""
    try:
        program, summary = _request(source, device, target)
    except _native.Error as error:
        raise explain(error, graph) from None
    outcome = _OUTCOMES[summary["source"]]
    _stats.add(outcome)
    _stats.add("request_seconds", summary["request_seconds"])
    _stats.add("load_seconds", summary["load_seconds"])
    _stats.add("opaque_steps", len(summary["opaque"]))
    log.info("gcd: graph %.12s is among the %s", summary["key"], outcome)
    for position, reason in summary["opaque"]:
        if call := graph and graph.calls[position]:
            log.info("gcd: PyTorch runs %s (%s): %s", call.op, describe(call.node), reason)
    return program, summary
