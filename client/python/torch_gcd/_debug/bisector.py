"""The watcher of one run of a bisection: it turns off what the trial says, and notes the rest."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from torch_gcd import _native
from torch_gcd._debug.debugger import Debugger
from torch_gcd._debug.prefix import eager_after
from torch_gcd._debug.trial import DAEMONS_STAGES, Suspect, Trial
from torch_gcd._dynamo.nodes import example
from torch_gcd._dynamo.passes import name_of_pass
from torch_gcd._errors import NotDirect
from torch_gcd._graph.eager import run_eagerly
from torch_gcd._graph.graph import Call, Graph
from torch_gcd._graph.origins import line_of, module_of
from torch_gcd._graph.trees import leaves
from torch_gcd._options import Options
from torch_gcd._private.dynamo import aot_eager
from torch_gcd._record.recorder import record
from torch_gcd._run.compiled import StandIn
from torch_gcd._watcher import GraphFunction


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _passes_gradient(call: Call) -> bool:
    made = (*call.writes, *filter(None, call.results))
    return not call.no_grad and any(value.history.tracked for value in made)


class Bisector(Debugger):
    def __init__(self, module: torch.fx.GraphModule, trial: Trial) -> None:
        super().__init__(module)
        examples = leaves([example(node) for node in module.graph.nodes])
        types = [(x.dtype, x.shape, x.requires_grad) for x in examples if torch.is_tensor(x)]
        self.trial, self.identity = trial, _digest(f"{module.code} {types}")  # the same in each run
        self.user_passes = 0

    def suspect(self, node: torch.fx.Node | None, op: Any = "", name: str = "") -> Suspect:
        origin = (module_of(node), line_of(node)) if node else ()
        return Suspect(self.notes.name, name, str(op).removesuffix(".default"), *origin)

    def allowed(self, stage: str, count: int, suspect: Callable[[int], Suspect]) -> int:
        """How many of a stage's applications to this graph the trial lets it make."""
        allowance = self.trial.allowance(stage, self.identity)
        allowed = count if allowance is None else min(allowance, count)
        suspects = {allowed: suspect(allowed)} if allowed < count else {}
        self.trial.note(stage, self.identity, count, suspects)
        return allowed

    def is_on(self, stage: str) -> bool:
        """Of a stage that is turned off for a whole graph at once."""
        calls = (node for node in self.module.graph.nodes if node.op.startswith("call_"))
        return bool(self.allowed(stage, 1, lambda _: self.suspect(next(calls, None))))

    def adjust(self, options: Options) -> Options:
        passes, self.user_passes = options.pre_grad_passes, len(options.pre_grad_passes)
        allowed = self.allowed(
            "user_passes", len(passes), lambda n: self.suspect(None, "", name_of_pass(passes[n]))
        )
        cudagraphs = options.cudagraphs if self.is_on("cudagraphs") else False
        return dataclasses.replace(options, pre_grad_passes=passes[:allowed], cudagraphs=cudagraphs)

    def after_pass(self, name: str, seconds: float, changed: torch.fx.Node | None) -> None:
        if changed:
            op = getattr(changed.target, "__name__", changed.target)
            suspects = {len(self.notes.passes): self.suspect(changed, op, name)}
            self.trial.note("user_passes", self.identity, self.user_passes, suspects)
        super().after_pass(name, seconds, changed)

    def stand_in(
        self, inputs: Sequence[Any], device: torch.device, options: Options
    ) -> Callable[..., Any] | None:
        """Without the compiler, PyTorch runs what either route would record."""
        if not self.is_on("recorder"):
            return self.module.forward
        if self.is_on("compiler"):
            return None
        if options.route != "aot":
            with suppress(NotDirect):
                graph = record(self.module, inputs, device, options.op_rules)
                return StandIn.of(graph, run_eagerly(graph))
        traced: Callable[..., Any] = aot_eager(self.module, inputs)
        return traced

    def around(
        self, graph: Graph, compile_graph: Callable[[Graph], GraphFunction]
    ) -> GraphFunction:
        """Past the allowed calls, PyTorch runs the graph and differentiates it."""
        if self.notes.route:  # AOTAutograd has the gradients
            return super().around(graph, compile_graph)
        calls = [call for call in graph.calls if graph.parameters and _passes_gradient(call)]
        allowed = self.allowed(
            "gradients", len(calls), lambda n: self.suspect(calls[n].node, calls[n].op)
        )
        if allowed == len(calls):
            return super().around(graph, compile_graph)
        if not allowed:
            raise NotDirect("requested", "a bisection has turned off the daemon's gradients")
        return eager_after(graph, graph.calls.index(calls[allowed]), compile_graph)

    def skips(self, source: str) -> "_native.Skips":
        firsts = {stage: self.trial.allowance(stage, _digest(source)) for stage in DAEMONS_STAGES}
        return tuple((stage, first) for stage, first in firsts.items() if first is not None)

    def after_request(self, graph: Graph, source: str, summary: "_native.Summary") -> None:
        super().after_request(graph, source, summary)
        skips = dict(self.skips(source))
        for stage, count, name, position in summary["passes"]:
            if stage in DAEMONS_STAGES:
                call = next(iter(graph.all_calls()[position:]), None)
                suspect = self.suspect(call.node if call else None, call.op if call else "", name)
                self.trial.note(
                    stage, _digest(source), count, {skips[stage]: suspect} if name else {}
                )

    def on_departure(self, departure: NotDirect) -> bool:
        super().on_departure(departure)
        return False
