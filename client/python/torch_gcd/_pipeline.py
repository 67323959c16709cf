"""From one of Dynamo's graphs to a compiled function: record, write, request, link."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_gcd import _daemon
from torch_gcd._aot.route import through_aot
from torch_gcd._daemon import Program
from torch_gcd._dynamo.cuts import NeedsCut
from torch_gcd._errors import NotDirect, Refused
from torch_gcd._graph.graph import Graph
from torch_gcd._graph.rules import Rules
from torch_gcd._graph.text import write_text
from torch_gcd._options import Options
from torch_gcd._record.checks import refuse_ambiguous_views
from torch_gcd._record.recorder import record
from torch_gcd._run.compiled import CompiledGraph, StandIn
from torch_gcd._run.cudagraphs import Recordings, open_recordings
from torch_gcd._run.link import link
from torch_gcd._run.wait import Pending, is_tracing
from torch_gcd._settings import cache_use
from torch_gcd._watcher import GraphFunction, Watcher


@dataclass
class Compilation:
    """What the steps share."""

    device: torch.device
    rules: Rules
    watcher: Watcher
    recordings: Recordings
    pending: list[Pending] | None  # unless it is None, a miss joins it and is not waited for
    tunes: bool = False
    overwritten: list[int] | None = None  # of a piece; see CompiledGraph

    @staticmethod
    def begin(
        device: torch.device, names: list[str], options: Options, watcher: Watcher
    ) -> "Compilation":
        limit = options.cudagraph_rerecord_limit
        recordings = open_recordings(device, names, options.cudagraphs, limit)
        waits = options.wait and not is_tracing()
        waits = waits or options.tunes or not watcher.is_idle or cache_use() != "on"
        pending: list[Pending] | None = None if waits else []
        return Compilation(device, options.op_rules, watcher, recordings, pending, options.tunes)

    def for_piece(
        self, names: list[str], varies: bool, overwritten: list[int] | None
    ) -> "Compilation":
        """If it `varies` with the data, a CUDA graph would seldom be used again."""
        shared = replace(self.recordings, names=names)
        recordings = open_recordings(self.device, names, False, 0) if varies else shared
        return replace(self, recordings=recordings, overwritten=overwritten)

    def compile_graph(self, graph: Graph) -> CompiledGraph:
        text = write_text(graph, self.tunes)
        program = self.request(text.source, graph)
        compiled = link(graph, text, program.summary)
        compiled.overwritten = self.overwritten
        compiled.load(program, self.recordings)
        return compiled

    def direct(
        self, module: torch.fx.GraphModule, inputs: Sequence[Any], refused: Collection[Any] = ()
    ) -> tuple[StandIn, Graph]:
        """Raises NotDirect if the graph must take the other route."""
        graph = record(module, inputs, self.device, self.rules, refused)
        refuse_ambiguous_views(graph)
        try:
            return StandIn.of(graph, self.watcher.around(graph, self.compile_graph)), graph
        except Refused as refusal:
            op = graph.all_calls()[refusal.call].op
            if graph.parameters and op not in refused:
                try:  # PyTorch's formula for its gradient may do better
                    return self.direct(module, inputs, {*refused, op})
                except NotDirect as departure:
                    if isinstance(departure, NeedsCut):
                        raise
            reason = "gradients" if graph.parameters else "aliasing"
            raise NotDirect(reason, str(refusal)) from refusal

    def via_aot(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        def compile_part(graph: Graph) -> GraphFunction:
            return self.watcher.around(graph, self.compile_graph)

        def load_part(compiled: CompiledGraph) -> None:
            compiled.load(self.request(compiled.source), self.recordings)

        is_plain = not (self.rules.overrides or self.tunes)
        is_cached = self.watcher.is_idle and is_plain and cache_use() != "off"
        return through_aot(
            module, inputs, self.device, self.rules, compile_part, load_part if is_cached else None
        )

    def request(self, source: str, graph: Graph | None = None) -> Program:
        calls, skips = graph.all_calls() if graph else (), self.watcher.skips(source)
        program = _daemon.request(source, self.device, calls, skips, waits=self.pending is None)
        if self.pending is not None and not program.is_loaded:
            self.pending.append(Pending(program, source, self.device))
            self.pending[-1].start()
        if graph:
            self.watcher.after_request(graph, source, program.summary)
        return program
