"""Keeps the outputs that share memory away from AOTAutograd.

It would make each again from the strides and offset of a copy, which are not the original's after a
write or an opaque step. So it is asked for the tensors that own the memory, and PyTorch then
repeats the graph's own views on those.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torch_gcd._dynamo.aliases import chain_of, is_view, owner_of, source_of
from torch_gcd._dynamo.hidden import calls_unread_function
from torch_gcd._dynamo.nodes import example, is_tensor, name_of
from torch_gcd._errors import GcdError
from torch_gcd._private.dynamo import SET_GRAD_ENABLED
from torch_gcd._private.ops import ops_in_place
from torch_gcd._private.tensors import base_of, comes_from_function, storage_of, version_of
from torch_gcd._record.admission import is_pure

Node = torch.fx.Node


def _shared_outputs(outputs: list[Any]) -> set[Node]:
    owners = {y: owner_of(y) for y in outputs if is_tensor(y)}
    counts = Counter(owners.values())
    return {y for y, owner in owners.items() if owner.op == "placeholder" or counts[owner] > 1}


def _can_be_repeated(link: Node) -> bool:
    """A write is not repeated, so it must not have changed its target's shape or history."""
    name = name_of(link)
    if is_view(link):
        return is_pure(link)
    reshapes = any(torch.Tag.inplace_view in op.tags for op in ops_in_place(name))
    return not reshapes and name != "requires_grad_"


def _has_history_of_its_own(link: Node) -> bool:
    """As a detached tensor has, once a value that requires a gradient is written to it."""
    x = example(link)
    return (
        is_view(link) and is_tensor(link) and base_of(x) is x and bool(x.grad_fn and version_of(x))
    )


def _loses_users_code(outputs: list[Any]) -> bool:
    """AOTAutograd makes a view again without the autograd.Function or the hidden call that gave it,
    if it shares memory with another output or an input. It spares a Function's view of an input."""
    chains = [list(filter(is_tensor, chain_of(y))) for y in filter(is_tensor, outputs)]
    sharers = Counter(storage_of(example(chain[-1])) for chain in chains)
    for chain in chains:
        is_shared = sharers[storage_of(example(chain[-1]))] > 1
        suspects = chain[1:-1] if chain[-1].op == "placeholder" else chain * is_shared
        if any(comes_from_function(x) and base_of(x) is not x for x in map(example, suspects)):
            return True
        if is_shared and any(calls_unread_function(x) and is_view(x) for x in chain):
            return True
    return False


class _Epilogue:
    """A graph that takes the inputs and the results of the main graph, and gives the outputs."""

    def __init__(self, main: torch.fx.Graph) -> None:
        self.graph = torch.fx.Graph()
        self.inputs, self.results = map(self.graph.placeholder, ("inputs", "results"))
        self.positions = {node: i for i, node in enumerate(main.find_nodes(op="placeholder"))}
        self.wanted: list[Node] = []
        self.twins: dict[Node, Node] = {}

    def twin(self, node: Node) -> Node:
        if node not in self.twins:
            self.twins[node] = self.obtain(node)
        return self.twins[node]

    def obtain(self, node: Node) -> Node:
        if node in self.positions:
            return self.graph.call_method("__getitem__", (self.inputs, self.positions[node]))
        if isinstance(example(node), tuple):  # of sizes, which can be no output
            return self.graph.node_copy(node, self.twin)
        self.wanted.append(node)
        return self.graph.call_method("__getitem__", (self.results, len(self.wanted) - 1))

    def repeat(self, node: Node) -> None:
        if node.target is SET_GRAD_ENABLED or is_view(node):
            self.twins[node] = self.graph.node_copy(node, self.twin)
        elif source := source_of(node):
            self.twins[node] = self.twin(source)


def compile_apart(
    module: torch.fx.GraphModule, compile_rest: Callable[[], Callable[..., Any]]
) -> Callable[..., Any]:
    """`compile_rest` is called while the module has no outputs that share memory."""
    end = module.graph.output_node()
    outputs: Any = end.args[0]
    links = {node for y in _shared_outputs(outputs) for node in list(chain_of(y))[:-1]}
    if any(map(_has_history_of_its_own, links)) or _loses_users_code(outputs):
        raise GcdError("an output shares memory with another tensor, and not its gradient")
    if not links or not all(map(_can_be_repeated, links)):
        return compile_rest()
    epilogue = _Epilogue(module.graph)
    epilogue.graph.call_function(SET_GRAD_ENABLED, (torch.is_grad_enabled(),))
    for node in module.graph.nodes:
        if node in links or node.target is SET_GRAD_ENABLED:
            epilogue.repeat(node)
    epilogue.graph.output(torch.fx.node.map_arg(outputs, epilogue.twin))
    finish = torch.fx.GraphModule(torch.nn.Module(), epilogue.graph).forward
    try:
        end.args = (tuple(epilogue.wanted),)
        module.recompile()
        compiled = compile_rest()
    finally:
        end.args = (outputs,)
        module.recompile()
    return lambda *args: finish(args, compiled(*args))
