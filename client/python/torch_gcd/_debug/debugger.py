"""The watcher that serves explain(), GCD_DUMP and GCD_VERIFY."""

from collections.abc import Callable

import torch

from torch_gcd import _native
from torch_gcd._debug.dump import write_dump
from torch_gcd._debug.notes import Applied, Entry, Notes
from torch_gcd._debug.verify import Verified
from torch_gcd._errors import NotDirect
from torch_gcd._graph.graph import Graph
from torch_gcd._private.dynamo import name_of_frame
from torch_gcd._settings import is_set
from torch_gcd._watcher import GraphFunction, Watcher


class Debugger(Watcher):
    is_idle = False

    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.module, self.notes = module, Notes(name_of_frame(), module.code)

    def after_pass(self, name: str, seconds: float, changed: torch.fx.Node | None) -> None:
        self.notes.passes.append(Applied(name, seconds, self.module.code))

    def around(
        self, graph: Graph, compile_graph: Callable[[Graph], GraphFunction]
    ) -> GraphFunction:
        compiled = compile_graph(graph)
        return Verified(graph, compiled) if is_set("GCD_VERIFY") else compiled

    def after_request(self, graph: Graph, source: str, summary: "_native.Summary") -> None:
        self.notes.entries.append(Entry(graph, source, summary))

    def on_departure(self, departure: NotDirect) -> bool:
        self.notes.route = f"via AOTAutograd ({departure})"
        self.notes.entries.clear()
        return True

    def finish(self, failure: Exception | None) -> None:
        self.notes.route = f"uncompiled ({failure})" if failure else self.notes.route or "direct"
        if not failure:
            write_dump(self.notes)
