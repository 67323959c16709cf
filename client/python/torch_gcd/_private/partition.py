"""AOTAutograd's cut of its joint graph into a forward and a backward."""

import operator
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.utils.checkpoint import CheckpointPolicy

from torch_gcd._graph.schemas import is_tagged_random
from torch_gcd._private.tensors import storage_of

aten = torch.ops.aten


def mutated_inputs(count: int) -> list[int]:
    """Empty if AOTAutograd merged inputs that alias."""
    context = TracingContext.try_get()
    facts = context.fw_metadata.input_info if context and context.fw_metadata else []
    return [i for i, fact in enumerate(facts) if fact.mutates_data and len(facts) == count]


def _save_random_numbers(joint: torch.fx.Graph) -> None:
    """To draw them again, a checkpoint would rewind PyTorch's generator, which plans do not use."""
    for node in joint.nodes:
        if is_tagged_random(node.target):
            for saved in (node, *(x for x in node.users if x.target is operator.getitem)):
                saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _save_copies_of_written_inputs(forward: torch.fx.GraphModule, first_saved: int) -> None:
    """The cut may save an input for the value that it had before forward wrote to it."""
    graph, end = forward.graph, forward.graph.output_node()
    inputs = graph.find_nodes(op="placeholder")
    written = [
        node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)
    ]
    written += (inputs[i] for i in mutated_inputs(len(inputs)))
    storages = {storage_of(node.meta["val"]) for node in written}
    outputs: list[Any] = list(end.args[0])  # type: ignore[arg-type]
    for position, node in enumerate(outputs[first_saved:], first_saved):
        fake = node.meta.get("val")
        if (
            torch.is_tensor(fake)
            and storage_of(fake) in storages
            and node.target is not aten.copy_.default
        ):
            with graph.inserting_after(inputs[-1] if node.op == "placeholder" else node):
                outputs[position] = graph.call_function(aten.copy.default, (node, node))
            outputs[position].meta["val"] = fake.new_empty_strided(fake.shape, fake.stride())
    end.args = (tuple(outputs),)
    forward.recompile()


def partition(joint: torch.fx.GraphModule, inputs: Any, **how: Any) -> Any:
    _save_random_numbers(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **how)
    _save_copies_of_written_inputs(forward, how["num_fwd_outputs"])
    return forward, backward
