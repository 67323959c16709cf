"""The entry point: reads the options, picks a route, and runs the graph uncompiled if all fails."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_gcd import _admission, _daemon, _private, _stats
from torch_gcd._aot import compile_via_aot
from torch_gcd._direct import compile_direct
from torch_gcd._errors import GcdError, NotDirect, fall_back
from torch_gcd._graph import leaves
from torch_gcd._rules import Rules
from torch_gcd._runner import NotRun
from torch_gcd._wait import Switch

# Inductor's modes are accepted, so that a script need change only its backend.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_OPTIONS = ("route", "op_rules", "wait")
_ROUTES = ("auto", "direct", "aot")


def _require_known(what: str, given: Any, known: Sequence[Any]) -> None:
    if given not in known:
        raise ValueError(f"gcd: unknown {what} {given!r}; known: {', '.join(map(repr, known))}")


def choose_device(module: torch.fx.GraphModule) -> torch.device | None:
    """The graph's first GPU. Tensors on any other device are left to PyTorch."""
    for node in module.graph.nodes:
        for leaf in leaves([_admission.example(node), node.meta.get("val")]):
            if isinstance(leaf, torch.Tensor) and leaf.device.type == "cuda":
                return leaf.device
    return torch.device("cpu") if os.environ.get("GCD_TARGET") == "emu" else None


def _compile(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    device: torch.device,
    route: str,
    rules: Rules,
) -> Callable[..., Any]:
    try:
        if route == "aot":
            raise NotDirect("requested", "options={'route': 'aot'}")
        compiled = compile_direct(module, inputs, device, rules)
        _stats.add("direct")
        return compiled
    except NotDirect as departure:
        if route == "direct":
            raise GcdError(f"the graph cannot take the direct route: {departure}") from departure
        _daemon.log.info("gcd: going through AOTAutograd: %s", departure)
        _daemon.count_departure(departure.reason)
    compiled = compile_via_aot(module, inputs, device, rules)
    _stats.add("via_aot")
    return compiled


@functools.cache
def _mention_cpu_graphs() -> None:
    _daemon.log.warning("gcd: graphs without a GPU tensor run uncompiled, unless GCD_TARGET=emu")


def gcd(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    _require_known("mode", mode or "default", _MODES)
    options = options or {}
    for name in options:
        _require_known("option", name, _OPTIONS)
    route, rules = options.get("route", "auto"), Rules(options.get("op_rules"))
    _require_known("route", route, _ROUTES)
    wait = options.get("wait", True)
    _require_known("value of wait", wait, (True, False))

    device = choose_device(module)
    if device is None:
        fall_back(GcdError("the graph has no GPU tensor, and GCD_TARGET is not emu"), warn=False)
        _mention_cpu_graphs()
        return module.forward
    try:
        with _daemon.deferring(not wait) as pending:
            compiled = _compile(module, inputs, device, route, rules)
    except _private.RestartAnalysis:
        raise
    except Exception as error:
        fall_back(error)
        return module.forward

    def run(*args: Any) -> Any:
        try:
            return compiled(*args)
        except NotRun as error:
            fall_back(error)
        return module.forward(*args)

    return Switch(module.forward, run, pending) if pending else run
