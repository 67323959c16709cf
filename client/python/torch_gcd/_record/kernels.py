"""Records the launch of a user's Triton kernel."""

from dataclasses import replace
from typing import Any

import torch

from torch_gcd._dynamo.nodes import example
from torch_gcd._errors import GcdError, NotDirect
from torch_gcd._graph.graph import BACKWARD, Call, Graph, Value, is_operand
from torch_gcd._graph.rules import daemon_takes_kernels
from torch_gcd._graph.strides import overlaps_itself
from torch_gcd._graph.trees import leaves
from torch_gcd._private.symbols import Symbolic, traced_value
from torch_gcd._private.triton import LAUNCH_KERNEL, block_of, constants_at, kernel_at
from torch_gcd._record.tracer import Tracer
from torch_gcd._triton.launch import Launch
from torch_gcd._triton.writes import written_parameters


def _is_in_plan(graph: Graph, leaf: Any) -> bool:
    """A CUDA graph is replayed whenever all that the plan knows of is the same."""
    if isinstance(leaf, torch.SymFloat):
        return graph.can_evaluate(leaf)
    return is_operand(leaf) or not isinstance(leaf, Value | Symbolic)


def _steps_of(tensor: torch.Tensor) -> list[int]:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return [traced_value(stride) for size, stride in dims if traced_value(size) > 1]


def _refuse_other_strides(node: torch.fx.Node, arguments: dict[str, Any]) -> None:
    """The kernel's other arguments have been worked out from the strides that Dynamo saw."""
    traced: Any = node.kwargs["kwargs"] if node.target is LAUNCH_KERNEL else {}
    for name, given in traced.items():
        if torch.is_tensor(seen := example(given)) and _steps_of(seen) != _steps_of(
            arguments[name]
        ):
            raise GcdError(f"{name} of a Triton kernel records with other strides than Dynamo saw")


def _without_scratch(written: list[Value], calls: list[Call]) -> list[Value]:
    """In a backward, forward's tensors will be copied first."""
    if calls[0].op is not BACKWARD:
        return written
    return [owner for owner in written if any(owner in call.results for call in calls)]


def record_launch(
    tracer: Tracer,
    *,
    kernel_idx: int,
    constant_args_idx: int,
    grid: list[Any],
    tma_descriptor_metadata: dict[str, Any],
    kwargs: dict[str, Any],
    launch_kwargs: Any = None,  # those given by name, in later releases; a Launch names all
) -> None:
    if not tracer.is_recording:
        return
    if not daemon_takes_kernels():
        raise NotDirect("higher_order_op", "the daemon is too old for a Triton kernel")
    kernel, constants = kernel_at(kernel_idx), constants_at(constant_args_idx)
    tensors = {name: tracer.value(x) for name, x in kwargs.items() if torch.is_tensor(x)}
    numbers = {name: x for name, x in kwargs.items() if name not in tensors}
    blocks: Any = {name: block_of(entry) for name, entry in tma_descriptor_metadata.items()}
    is_nested = any(isinstance(x, torch.Tensor | Symbolic) for x in leaves(constants))
    is_held = all(_is_in_plan(tracer.graph, leaf) for leaf in leaves((tensors, numbers, grid)))
    if is_nested or not is_held or None in blocks.values():
        raise NotDirect("higher_order_op", f"{tracer.node.name} has an argument that no plan holds")
    _refuse_other_strides(tracer.node, kwargs)

    owners = list(dict.fromkeys(x.root() for x in tensors.values()))
    places = {
        name: (owners.index(x.root()), x.sizes, x.strides, x.offset - x.root().offset)
        for name, x in tensors.items()
    }
    written = sorted({places[name][0] for name in written_parameters(kernel) & places.keys()})
    launch = Launch(kernel, constants, blocks, written)
    if any(overlaps_itself(owners[i].fake) for i in written):
        raise GcdError(f"{launch} writes to a tensor whose elements share memory")
    tracer.graph.add_call(
        launch, (owners, places, numbers, list(map(tuple, grid))), {}, None, tracer.node
    )
    call = tracer.graph.calls[-1]
    call.writes, call.region = [owners[i] for i in written], tracer.region
    call.no_grad = True  # autograd never learns of the writes
    tracer.copies.check_writes(
        replace(call, writes=_without_scratch(call.writes, tracer.graph.calls))
    )
