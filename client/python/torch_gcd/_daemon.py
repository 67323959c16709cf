"""What the backend asks of the daemon."""

import functools
import logging
import os
import re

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
def _open(device: torch.device) -> object:
    with _stats.timed("load"):
        ordinal = device.index if device.type == "cuda" else _EMULATOR
        return _native.open_device(ordinal, _private.shim_library(device))


def compile_graph(
    source: str, device: torch.device, graph: Graph | None = None
) -> tuple[object, "_native.Summary"]:
    """`graph` only serves to say where in the user's program something is."""
    named = os.environ.get("GCD_TARGET", "")
    target = named if device.type == "cuda" and named != "emu" else ""
    try:
        program, summary = _native.compile(_open(device), source, target, nvrtc_dir())
    except _native.Error as error:
        raise explain(error, graph) from None
    outcome = ("misses", "hits", "joined")[summary["source"]]
    _stats.add(outcome)
    _stats.add("request_seconds", summary["request_seconds"])
    _stats.add("load_seconds", summary["load_seconds"])
    _stats.add("opaque_steps", len(summary["opaque"]))
    log.info("gcd: graph %.12s is among the %s", summary["key"], outcome)
    for position, reason in summary["opaque"]:
        if call := graph and graph.calls[position]:
            log.info("gcd: PyTorch runs %s (%s): %s", call.op, describe(call.node), reason)
    return program, summary
