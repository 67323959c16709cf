"""The entry point: reads the options, picks a route, and runs the graph uncompiled if all fails."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_gcd import _admission, _cudagraphs, _daemon, _private, _stats
from torch_gcd._aot import compile_via_aot
from torch_gcd._direct import compile_direct
from torch_gcd._errors import GcdError, NotDirect, fall_back
from torch_gcd._graph import leaves
from torch_gcd._options import Options
from torch_gcd._runner import NotRun
from torch_gcd._wait import Switch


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
    options: Options,
) -> Callable[..., Any]:
    route, rules = options.route, options.op_rules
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
    chosen = Options.read(mode, options or {})
    device = choose_device(module)
    if device is None:
        fall_back(GcdError("the graph has no GPU tensor, and GCD_TARGET is not emu"), warn=False)
        _mention_cpu_graphs()
        return module.forward
    try:
        names = list(map(_private.name_of_input, module.graph.find_nodes(op="placeholder")))
        function = _cudagraphs.Function(
            device, names, chosen.cudagraphs, chosen.cudagraph_rerecord_limit
        )
        with _daemon.deferring(not chosen.wait) as pending, _cudagraphs.compiling(function):
            compiled = _compile(module, inputs, device, chosen)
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
