"""AOTAutograd assumes that inputs keep lying in memory as they did when it traced them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_gcd._dynamo.aliases import written_owners
from torch_gcd._dynamo.nodes import name_of
from torch_gcd._errors import NotRun
from torch_gcd._graph.schemas import by_name
from torch_gcd._graph.strides import span_of
from torch_gcd._private.dynamo import traced_from
from torch_gcd._private.symbols import traced_value
from torch_gcd._private.tensors import PLAIN_TENSOR_TYPES, may_overlap, storage_of


def _sharers(args: Sequence[Any]) -> list[list[int]]:
    """The positions of the tensors in each storage that has several."""
    groups: dict[int | None, list[int]] = {}
    for position, arg in enumerate(args):
        if type(arg) in PLAIN_TENSOR_TYPES and arg.layout == torch.strided:
            groups.setdefault(storage_of(arg), []).append(position)
    return [group for group in groups.values() if len(group) > 1]


def _extent(tensor: torch.Tensor) -> range:
    start = tensor.data_ptr()
    return range(start, start + span_of(tensor.shape, tensor.stride()) * tensor.element_size())


def refuse_overlap(args: Sequence[Any], mutated: list[int]) -> None:
    """Of inputs that were apart."""
    for group in _sharers(args):
        for written in (position for position in group if position in mutated):
            a = _extent(args[written])
            for other in group:
                b = _extent(args[other])
                if other != written and max(a.start, b.start) < min(a.stop, b.stop):
                    raise NotRun(
                        f"inputs {written} and {other} overlap, and the graph writes to one"
                    )


def traced_offsets(graph: torch.fx.Graph) -> dict[int, int]:
    """By position, the storage offsets of inputs that an op's definition has read as constants."""
    inputs = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    reached = {
        storage_of(node.all_input_nodes[0].meta["val"])
        for node in graph.nodes
        if name_of(node).startswith("as_strided")
        and not traced_from(node).startswith("as_strided")
        and isinstance(by_name(node.target, node.args, node.kwargs).get("storage_offset"), int)
    }
    found = ((i, x) for i, x in tensors.items() if storage_of(x) in reached)
    return {i: traced_value(x.storage_offset()) for i, x in found}


def refuse_other_offsets(args: Sequence[Any], offsets: dict[int, int]) -> None:
    for position, offset in offsets.items():
        if args[position].storage_offset() != offset:
            raise NotRun(f"input {position} was traced at offset {offset}, and now lies elsewhere")


def _arrangement(args: Sequence[Any], group: list[int]) -> list[tuple[bool, Any]]:
    first = storage_of(args[group[0]])
    return [(storage_of(args[i]) == first, args[i].storage_offset()) for i in group]


def keeping_merged_in_place(
    graph: torch.fx.Graph, inputs: Sequence[Any], function: Callable[..., Any]
) -> Callable[..., Any]:
    """Inputs that overlapped, one of them written, are remade from a base at the traced offsets."""
    placeholders, groups = graph.find_nodes(op="placeholder"), _sharers(inputs)
    written = written_owners(graph) if groups else set()
    merged = [
        (group, _arrangement(inputs, group))
        for group in groups
        if any(placeholders[i] in written for i in group)
        and may_overlap([inputs[i] for i in group])
    ]

    def run(*args: Any) -> Any:
        for group, traced in merged:
            if _arrangement(args, group) != traced:
                raise NotRun(
                    f"inputs {group} were traced to overlap, and the graph writes to one, "
                    "but they now lie elsewhere"
                )
        return function(*args)

    return run if merged else function
