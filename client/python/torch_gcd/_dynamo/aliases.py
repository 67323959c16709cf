"""Which tensors of Dynamo's graph share memory, as its example values tell."""

from collections.abc import Iterator
from typing import Any

import torch

from torch_gcd._dynamo.nodes import example, is_idle_dropout, is_tensor, itself
from torch_gcd._errors import GcdError
from torch_gcd._graph.strides import overlaps_itself
from torch_gcd._graph.trees import leaves
from torch_gcd._private.fakes import first_version
from torch_gcd._private.tensors import PLAIN_TENSOR_TYPES, storage_of, version_of


def _examples(node: torch.fx.Node) -> list[torch.Tensor]:
    plain = (x for x in leaves(example(node)) if type(x) in PLAIN_TENSOR_TYPES)
    return [x for x in plain if x.layout == torch.strided]


def source_of(node: torch.fx.Node) -> torch.fx.Node | None:
    """The operand that the node views, or gives back."""
    if node.target is itself or is_idle_dropout(node):
        return node.all_input_nodes[0]
    own = set(map(storage_of, _examples(node)))
    sharers = (x for x in node.all_input_nodes if own & set(map(storage_of, _examples(x))))
    return next(sharers, None)


def chain_of(node: Any) -> Iterator[torch.fx.Node]:
    """From the node back to the tensor that owns its memory."""
    while node:
        yield node
        source = source_of(node)
        # An op's several results are no one tensor, unless they are pieces of an operand.
        node = source if source and (is_tensor(source) or source_of(source)) else None


def is_view(node: torch.fx.Node) -> bool:
    """Any other link of a chain gives its operand back, as a write does."""
    source = source_of(node)
    return bool(source) and node.target is not itself and example(node) is not example(source)


def owner_of(node: torch.fx.Node) -> torch.fx.Node:
    return list(chain_of(node))[-1]


def written_owners(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    touched = [(x, node) for node in graph.nodes for x in _examples(node) if version_of(x)]
    owners = [(x, owner_of(node)) for x, node in touched]
    return {owner for x, owner in owners if version_of(x) > first_version(owner)}


def refuse_overlapping_owners(graph: torch.fx.Graph) -> None:
    """A write to such a tensor changes other elements too, which only eager knows."""
    for owner in written_owners(graph):
        if any(map(overlaps_itself, _examples(owner))):
            raise GcdError(f"the graph writes to {owner.name}, whose elements share memory")
