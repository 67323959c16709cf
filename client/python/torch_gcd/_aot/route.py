"""Has AOTAutograd trace Dynamo's graph, around the things that it gets wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_gcd import _stats
from torch_gcd._aot.cache import cache_tag
from torch_gcd._aot.differences import warn_of_differences
from torch_gcd._aot.inputs import (
    keeping_merged_in_place,
    refuse_other_offsets,
    refuse_overlap,
    traced_offsets,
)
from torch_gcd._aot.kernels import refuse_shared_arguments
from torch_gcd._aot.translate import detach_views, translate_part
from torch_gcd._aot.unused import watching_unused_outputs
from torch_gcd._aot.views import compile_apart
from torch_gcd._aot.writes import writing_by_index
from torch_gcd._dynamo.limits import refuse_differentiating_backward
from torch_gcd._errors import GcdError, Refused
from torch_gcd._graph.graph import Graph
from torch_gcd._graph.rules import Rules
from torch_gcd._private.fakes import READS_DATA
from torch_gcd._run.compiled import CompiledGraph
from torch_gcd._watcher import GraphFunction


@dataclass
class _Part:
    """A forward or a backward, as AOTAutograd calls and caches it."""

    function: Any
    is_backward: bool
    mutated: list[int] = field(default_factory=list)
    offsets: dict[int, int] = field(default_factory=dict)

    def __call__(self, args: list[Any]) -> Any:
        if self.is_backward:
            refuse_differentiating_backward(args)
        if self.mutated:
            refuse_overlap(args, self.mutated)
        refuse_other_offsets(args, self.offsets)
        return self.function(args)


def _compile_leaving_views(
    graph: Graph, compile_graph: Callable[[Graph], GraphFunction]
) -> GraphFunction:
    """Each view that the daemon refuses is left to PyTorch."""
    while True:
        try:
            return compile_graph(graph)
        except Refused as refusal:
            call = graph.calls[refusal.call]
            # A plan's tensors do not lie in their storages as eager's do.
            if call.op is torch.ops.aten.as_strided.default or not detach_views(call, graph):
                raise


@_stats.timed("aot")
def through_aot(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    device: torch.device,
    rules: Rules,
    compile_graph: Callable[[Graph], GraphFunction],
    load: Callable[[CompiledGraph], None] | None,
) -> Callable[..., Any]:
    """`load` is for graphs from AOTAutograd's cache. Without it the cache is not used."""
    from torch_gcd._private import aot, partition

    refuse_shared_arguments(module)

    def compile_part(part: torch.fx.GraphModule, is_backward: bool) -> _Part:
        graph = translate_part(part, device, rules)
        graph.is_backward = is_backward
        function = _compile_leaving_views(graph, compile_graph)
        if is_backward:
            return _Part(function, True)
        return _Part(
            function, False, partition.mutated_inputs(len(graph.inputs)), traced_offsets(part.graph)
        )

    def load_part(part: _Part) -> None:
        assert load
        load(part.function)

    def compile_rest() -> Callable[..., Any]:
        tag = cache_tag(module, device) if load else None
        try:
            with writing_by_index(module):
                return aot.compile_parts(module, inputs, compile_part, load_part, tag)
        except READS_DATA as error:
            raise GcdError(
                "a call needs the value of a tensor or of a NumPy number. Pass it a Python number, "
                f"made outside the compiled function: {error}"
            ) from error

    warn_of_differences(module.graph)
    compiled = watching_unused_outputs(module.graph, compile_apart(module, compile_rest))
    return keeping_merged_in_place(module.graph, inputs, compiled)
