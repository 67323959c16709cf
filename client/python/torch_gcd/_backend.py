"""The entry point: reads the options, picks a route, and runs the graph uncompiled if all fails."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from torch_gcd import (
    _admission,
    _compilation,
    _cudagraphs,
    _daemon,
    _eager,
    _passes,
    _private,
    _stats,
)
from torch_gcd._aot import compile_via_aot
from torch_gcd._compilation import Compilation
from torch_gcd._debug import dump
from torch_gcd._debug.trial import Trial
from torch_gcd._direct import compile_direct, record
from torch_gcd._errors import GcdError, NotDirect, fall_back, is_set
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


def _begin(module: torch.fx.GraphModule) -> Compilation:
    trial, collected = Trial.of_this_process(), _compilation.collected.get()
    if not (trial or collected is not None or os.environ.get("GCD_DUMP") or is_set("GCD_VERIFY")):
        return Compilation()
    examples = leaves([_admission.example(node) for node in module.graph.nodes])
    types = [(x.dtype, x.shape, x.requires_grad) for x in examples if isinstance(x, torch.Tensor)]
    identity = _compilation.digest(f"{module.code} {types}")
    compilation = Compilation(_private.name_of_frame(), module.code, identity, trial, True)
    if collected is not None:
        collected.append(compilation)
    return compilation


def _is_on(stage: str, module: torch.fx.GraphModule) -> bool:
    """Of a stage that a bisection turns off for a whole graph at once."""
    compilation = _compilation.current()
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    return bool(compilation.allowed(stage, 1, lambda _: compilation.site(next(calls, None))))


def _route(
    module: torch.fx.GraphModule, inputs: Sequence[Any], device: torch.device, options: Options
) -> Callable[..., Any]:
    compilation = _compilation.current()
    try:
        if options.route == "aot":
            raise NotDirect("requested", "options={'route': 'aot'}")
        compiled = compile_direct(module, inputs, device, options.op_rules)
        _stats.add("direct")
        compilation.route = "direct"
        return compiled
    except NotDirect as departure:
        if options.route == "direct" and departure.reason != "requested":
            raise GcdError(f"the graph cannot take the direct route: {departure}") from departure
        _daemon.log.info("gcd: going through AOTAutograd: %s", departure)
        compilation.route = f"via AOTAutograd ({departure})"
        compilation.parts.clear()
        if not compilation.trial:
            _daemon.count_departure(departure.reason)
    compiled = compile_via_aot(module, inputs, device, options.op_rules)
    _stats.add("via_aot")
    return compiled


def _replay(
    module: torch.fx.GraphModule, inputs: Sequence[Any], device: torch.device, options: Options
) -> Callable[..., Any]:
    """What either route would record, run by PyTorch."""
    if options.route != "aot":
        with suppress(NotDirect):
            return record(module, inputs, device, options.op_rules, _eager.replay)
    replayed: Callable[..., Any] = _private.aot_eager(module, inputs)
    return replayed


def _compile(
    module: torch.fx.GraphModule, inputs: Sequence[Any], device: torch.device, options: Options
) -> Callable[..., Any]:
    if not _is_on("recorder", module):
        return module.forward
    if not _is_on("compiler", module):
        return _replay(module, inputs, device, options)
    compilation = _compilation.current()
    names = list(map(_private.name_of_input, module.graph.find_nodes(op="placeholder")))
    choice = options.cudagraphs if _is_on("cudagraphs", module) else False
    limit = options.cudagraph_rerecord_limit
    compilation.function = _cudagraphs.Function(device, names, choice, limit)
    waits = options.wait or compilation.is_watched or _daemon.cache_use() != "on"
    pending = compilation.pending = None if waits else []
    try:
        compiled = _route(module, inputs, device, options)
    finally:
        compilation.pending = None
    dump.write(compilation)

    def run(*args: Any) -> Any:
        try:
            return compiled(*args)
        except NotRun as error:
            fall_back(error, is_fatal=_daemon.cache_use() == "require")
        return module.forward(*args)

    return Switch(module.forward, run, pending) if pending else run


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
    chosen, compilation = Options.read(mode, options or {}), _begin(module)
    with compilation.active():
        _passes.apply_all(chosen.pre_grad_passes, module, inputs)
        if (device := choose_device(module)) is None:
            cause = GcdError("the graph has no GPU tensor, and GCD_TARGET is not emu")
            compilation.route = f"uncompiled ({cause})"
            fall_back(cause, warn=False)
            _mention_cpu_graphs()
            return module.forward
        try:
            return _compile(module, inputs, device, chosen)
        except _private.RestartAnalysis:
            raise
        except Exception as error:
            compilation.route = f"uncompiled ({error})"
            fall_back(error, is_fatal=_daemon.cache_use() == "require")
            return module.forward
