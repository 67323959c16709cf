"""What the backend asks of the daemon."""

import functools
import logging
import os
import re
import threading

import torch

from torch_gcd import _compilation, _native, _places, _private, _stats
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


def explain(error: _native.Error, graph: Graph | None = None) -> GcdError:
    message, code, call, _ = error.args
    if graph and 0 <= call < len(graph.calls):
        message = (
            f"{re.sub(r'^line [0-9]+: ', '', message)} ({_places.describe(graph.calls[call].node)})"
        )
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


def cache_use() -> str:
    return os.environ.get("GCD_CACHE") or "on"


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
        self._compiled: object = None
        self._error: _native.Error | None = None
        self._thread = threading.Thread(target=self._ask, name="gcd", daemon=True)
        self._thread.start()

    def _ask(self) -> None:
        try:
            self._compiled, _ = _native.compile(None, *self._request)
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
            with _stats.timed("load"):
                _native.adopt(self._program, self._compiled, open_device(self._device))
        except _native.Error as error:
            raise explain(error) from None


def _arguments(source: str, device: torch.device) -> tuple[object, str, str, str | None]:
    named = os.environ.get("GCD_TARGET", "")
    target = named if device.type == "cuda" and named != "emu" else ""
    return open_device(device), source, target, nvrtc_dir()


def _request(source: str, device: torch.device) -> tuple[object, "_native.Summary"]:
    compilation, arguments = _compilation.current(), _arguments(source, device)
    if compilation.trial or compilation.is_probe:
        return _native.compile(*arguments, compilation.skips(source))
    if compilation.pending is not None:
        program, summary = _native.plan(*arguments)
        if _OUTCOMES[summary["source"]] == "misses":
            compilation.pending.append(Pending(program, source, device, summary["target"]))
            return program, summary
    return _native.compile(*arguments)


def inspect(source: str, device: torch.device) -> "_native.Inspection":
    try:
        return _native.inspect(*_arguments(source, device))
    except _native.Error as error:
        raise explain(error) from None


def compile_graph(
    source: str, device: torch.device, graph: Graph | None = None
) -> tuple[object, "_native.Summary"]:
    """`graph` only serves to say where in the user's program something is."""
    try:
        program, summary = _request(source, device)
    except _native.Error as error:
        raise explain(error, graph) from error
    outcome = _OUTCOMES[summary["source"]]
    _stats.add(outcome)
    _stats.add("request_seconds", summary["request_seconds"])
    _stats.add("load_seconds", summary["load_seconds"])
    _stats.add("opaque_steps", len(summary["opaque"]))
    log.info("gcd: graph %.12s is among the %s", summary["key"], outcome)
    for position, reason in summary["opaque"]:
        if call := graph and graph.calls[position]:
            log.info("gcd: PyTorch runs %s (%s): %s", call.op, _places.describe(call.node), reason)
    if graph and _compilation.current().is_watched:
        _compilation.current().add(_compilation.Part(graph, source, summary))
    return program, summary
