"""The entry points: they read the options, pick a route, and fall back to eager if all fails."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from torch_gcd import _daemon, _stats
from torch_gcd._assembly import Parts, assemble
from torch_gcd._dynamo.aliases import refuse_overlapping_owners
from torch_gcd._dynamo.corrections import correct
from torch_gcd._dynamo.flex import spell_out_flex
from torch_gcd._dynamo.inference import WithRegions, restate_regions
from torch_gcd._dynamo.limits import inner_outputs, refuse_escaping_tangents, refuse_new_storage
from torch_gcd._dynamo.nodes import device_of
from torch_gcd._dynamo.passes import apply_passes
from torch_gcd._dynamo.rule_keys import warn_of_unknown_keys
from torch_gcd._errors import GcdError, NotDirect, fall_back
from torch_gcd._frames import compile_frame
from torch_gcd._graph.eager import run_eagerly
from torch_gcd._graph.flags import guard_math_flags
from torch_gcd._graph.rules import Rules
from torch_gcd._options import Options
from torch_gcd._pieces import compile_direct
from torch_gcd._pipeline import Compilation
from torch_gcd._private.dynamo import RestartAnalysis, name_of_input
from torch_gcd._private.frames import intercept_frames
from torch_gcd._progress import showing
from torch_gcd._record.recorder import record
from torch_gcd._run.compiled import StandIn
from torch_gcd._run.wait import Switch
from torch_gcd._settings import cache_use, log
from torch_gcd._twice import can_be_repeated, differentiable_twice
from torch_gcd._watcher import Watcher, watcher_of

Module = torch.fx.GraphModule


def gcd(
    module: Module,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,  # later releases pass on torch.compile's, which labels their logs
) -> Callable[..., Any]:
    watcher = watcher_of(module)
    chosen = watcher.adjust(Options.read(mode, options or {}))
    warn_of_unknown_keys(chosen.op_rules.overrides, module.graph)
    apply_passes(chosen.pre_grad_passes, module, inputs, watcher.after_pass)
    if (device := device_of(module.graph)) is None:
        watcher.finish(cause := GcdError("the graph has no GPU tensor, and GCD_TARGET is not emu"))
        fall_back(cause, warn=False)
        _mention_cpu_graphs()
        return spell_out_flex(module).forward
    regions = restate_regions(module)
    try:
        with regions.begun() if regions else nullcontext():
            correct(module, inputs)
            function = watcher.stand_in(inputs, device, chosen)
            function = function or _compile(module, inputs, device, chosen, watcher)
    except RestartAnalysis:
        raise
    except Exception as error:
        watcher.finish(error)
        fall_back(error, is_fatal=cache_use() == "require")
        function = spell_out_flex(module).forward
    return WithRegions(regions, function) if regions else function


def gcd_pre_dispatch_eager(module: Module, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Records a graph as the direct route does, and has PyTorch run it op by op. If this is right
    and gcd is wrong, the fault is the compiler's."""
    graph = record(module, inputs, device_of(module.graph) or torch.device("cpu"), Rules())
    return StandIn.of(graph, run_eagerly(graph))


@showing("recording")
def _compile(
    module: Module, inputs: Sequence[Any], device: torch.device, options: Options, watcher: Watcher
) -> Callable[..., Any]:
    refuse_escaping_tangents(module.graph)
    refuse_new_storage(module.graph)
    refuse_overlapping_owners(module.graph)
    guard_math_flags(module.graph)
    names = list(map(name_of_input, module.graph.find_nodes(op="placeholder")))
    if is_twice := options.double_backward and can_be_repeated(module):
        options = replace(options, op_rules=options.op_rules.leaving_draws())
    compilation = Compilation.begin(device, names, options, watcher)
    pending = compilation.pending
    try:
        compiled = _route(module, inputs, options.route, compilation)
    finally:
        compilation.pending = None  # a backward that fails is tried again when it is needed
    if is_twice:
        compiled = differentiable_twice(module, compiled, device, options.op_rules)
    watcher.finish(None)
    uncompiled = spell_out_flex(module).forward
    parts = Parts(compiled, uncompiled, inner_outputs(module.graph), device, names)
    function = assemble(parts, pending)
    if options.wait and isinstance(function, Switch):
        function.wait_at_end_of_trace()
    return function


def _route(
    module: Module, inputs: Sequence[Any], route: str, compilation: Compilation
) -> Callable[..., Any]:
    try:
        if route == "aot":
            raise NotDirect("requested", "options={'route': 'aot'}")
        compiled = compile_direct(module, inputs, compilation)
        _stats.add("direct")
        return compiled
    except NotDirect as departure:
        if route == "direct" and departure.reason != "requested":
            raise GcdError(f"the graph cannot take the direct route: {departure}") from departure
        log.info("gcd: going through AOTAutograd: %s", departure)
        if compilation.watcher.on_departure(departure):
            _daemon.count_departure(departure.reason)
    compiled = compilation.via_aot(spell_out_flex(module), inputs)
    _stats.add("via_aot")
    return compiled


@functools.cache
def _mention_cpu_graphs() -> None:
    log.warning("gcd: graphs without a GPU tensor run uncompiled, unless GCD_TARGET=emu")


intercept_frames(gcd, compile_frame)
