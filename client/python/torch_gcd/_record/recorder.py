"""Runs the nodes of Dynamo's graph one by one, under the dispatcher."""

import logging
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torch_gcd import _daemon, _stats
from torch_gcd._dynamo.hidden import is_hidden
from torch_gcd._dynamo.higher_order import bodies_of, body_named_by, handler_of
from torch_gcd._dynamo.nodes import attributes, example, outputs_of
from torch_gcd._errors import GcdError, NotDirect
from torch_gcd._graph.collectives import arrange_collectives
from torch_gcd._graph.graph import Graph, Tracking
from torch_gcd._graph.rules import Rules
from torch_gcd._graph.trees import leaves
from torch_gcd._private.dynamo import NESTED_REGION, VMAP_CALLS, RestartAnalysis
from torch_gcd._private.fakes import fake_inputs
from torch_gcd._private.modes import (
    is_any_autocast_enabled,
    is_inside_vmap,
    outside_saved_tensor_hooks,
    recording,
)
from torch_gcd._record.admission import admit
from torch_gcd._record.checks import refuse_none_for_a_function, refuse_other_types
from torch_gcd._record.conventions import clamps_are_strict
from torch_gcd._record.dispatcher import Dispatcher
from torch_gcd._record.functions import apply_function
from torch_gcd._record.memo import Memo
from torch_gcd._record.policies import Policy
from torch_gcd._record.scalars import drop_unused_arithmetic
from torch_gcd._record.scratch import refuse_shared_scratch
from torch_gcd._record.wrappers import (
    inner_inputs,
    refuse_replacing_inside,
    refuse_writes_inside,
    unwrap_outputs,
)
from torch_gcd._settings import log


def record(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    device: torch.device,
    rules: Rules,
    refused: Container[Any] = (),
) -> Graph:
    """Raises NotDirect if the graph might do anything that its calls would not show. The ops in
    `refused` get their gradients from PyTorch."""
    with _stats.timed("record"):
        graph, final_grad_mode = Graph(device), admit(module, inputs)
        _daemon.op_table()  # this and the next must not first be asked under the dispatcher
        with outside_saved_tensor_hooks():
            clamps_are_strict()
        graph.edges.held = list(attributes(module).values())
        graph.tracking = list(map(_tracking_of, outputs_of(module.graph)))
        try:
            _fill(graph, module, [*inputs, *graph.edges.held], rules, refused)
        except (GcdError, NotDirect, RestartAnalysis):
            raise
        except Exception as error:
            raise NotDirect("other", f"recording failed: {error}") from error
    if final_grad_mode != torch.is_grad_enabled():
        graph.edges.final_grad_mode = final_grad_mode
    return graph


def _tracking_of(output: Any) -> Tracking:
    """Later releases give a repeated region's results their flags, but no history."""
    tracking, sources = Tracking.of(example(output)), getattr(output, "all_input_nodes", ())
    is_from_region = any(source.target is NESTED_REGION for source in sources)
    return Tracking.HISTORY if is_from_region and tracking is Tracking.FLAG else tracking


def _fill(
    graph: Graph,
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    rules: Rules,
    refused: Container[Any],
) -> None:
    fake_mode, fakes = fake_inputs(inputs)
    inner = inner_inputs(graph.edges, fakes)
    dispatcher = Dispatcher(graph, fakes + inner, rules, refused)
    varies = rules.overrides or log.isEnabledFor(logging.DEBUG)
    recorder = _Recorder(dispatcher, None if varies else Memo(graph, dispatcher.values))
    with recording(fake_mode), dispatcher:
        dispatcher.finish(unwrap_outputs(graph, recorder.run(module, fakes)))
    refuse_replacing_inside(graph.edges, fakes, inner)
    refuse_writes_inside(graph, inner)
    refuse_none_for_a_function(graph)
    refuse_shared_scratch(graph)
    refuse_other_types(recorder.results)
    drop_unused_arithmetic(graph)
    arrange_collectives(graph)


def _function_of(node: Any) -> Any:
    if node.op == "call_method":
        return lambda owner, /, *args, **kwargs: getattr(owner, node.target)(*args, **kwargs)
    return node.target


class _Recorder:
    def __init__(self, dispatcher: Dispatcher, memo: Memo | None) -> None:
        self.dispatcher, self.memo = dispatcher, memo
        self.regions = 0
        self.results: dict[torch.fx.Node, Any] = {}

    def run(
        self, module: torch.fx.GraphModule, inputs: Sequence[Any], is_as_traced: bool = True
    ) -> Any:
        """`inputs` are for the placeholders, and then for the attributes. Dynamo's examples are
        right if it `is_as_traced`."""
        given = [*module.graph.find_nodes(op="placeholder"), *attributes(module)]
        results = dict(zip(given, inputs, strict=True))
        for node in module.graph.nodes:
            self.dispatcher.node = node
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), results.get)
            if handler := handler_of(node):
                others = [
                    x for x, n in zip(args, node.args, strict=True) if body_named_by(n) is None
                ]
                results[node] = handler.record(self, bodies_of(node), others, kwargs)
            elif is_hidden(node):
                results[node] = self.dispatcher.formulas.apply_hidden(
                    _function_of(node), args, kwargs
                )
            elif node.op in ("call_method", "call_function"):
                is_unique = any(self.may_be_cast_once(x, results[x]) for x in node.all_input_nodes)
                is_unique = is_unique or node.target in VMAP_CALLS or is_inside_vmap()
                memo = None if is_unique or self.dispatcher.policy else self.memo
                results[node] = self.call(node, args, kwargs, memo)
        self.results.update(results if is_as_traced else {})
        return args[0]

    @contextmanager
    def recomputing(self, contexts: Callable[[], Any] | None) -> Iterator[None]:
        """A region inside another is part of it. `contexts` make a policy."""
        d, self.regions = self.dispatcher, self.regions + 1
        outer = d.region, d.policy
        d.region, d.policy = d.region or self.regions, Policy(contexts) if contexts else None
        yield
        d.region, d.policy = outer

    def apply_function(
        self, bodies: list[torch.fx.GraphModule], args: Sequence[Any], constant: Container[int]
    ) -> Any:
        return apply_function(self.dispatcher, self.run, bodies, args, constant)

    def may_be_cast_once(self, node: torch.fx.Node, result: Any) -> bool:
        """Whether autocast may keep its cast of a weight for another node."""
        is_local = node.op == "placeholder" and len(node.users) == 1 and not self.dispatcher.region
        return (
            is_any_autocast_enabled()
            and not is_local
            and any(getattr(leaf, "requires_grad", False) for leaf in leaves(result))
        )

    def call(self, node: Any, args: Any, kwargs: Any, memo: Memo | None) -> Any:
        visit = memo and memo.visit(node.target, args, kwargs)
        if memo and visit and (repeated := memo.repeat(visit, node)):
            for call in repeated[0]:
                self.dispatcher.track(call)
            return repeated[1]
        result = _function_of(node)(*args, **kwargs)
        if memo and visit:
            memo.learn(visit, result)
        return result
