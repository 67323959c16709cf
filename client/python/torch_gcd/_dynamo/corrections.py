"""Edits Dynamo's graph where PyTorch would trace something other than what eager does.

Both routes take the edited graph. In eager it does just what the original does.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch

from torch_gcd._dynamo.higher_order import HANDLERS, bodies_of
from torch_gcd._dynamo.nodes import argument, example, is_idle_dropout, is_tensor, itself, name_of
from torch_gcd._graph.schemas import SCATTERS
from torch_gcd._graph.strides import is_expanded
from torch_gcd._graph.trees import leaves
from torch_gcd._private.fakes import renew_examples
from torch_gcd._private.tensors import memory_format_of, storage_of


def _keep_operand_of_idle_dropout(node: torch.fx.Node) -> None:
    """It is traced as a copy, so a later write would miss the operand."""
    if is_idle_dropout(node):
        node.target, node.args, node.kwargs = itself, (argument(node, 0, "input"),), {}


def _copy_expanded_operand(node: torch.fx.Node) -> bool:
    """A scatter's result is traced with its operand's strides. Eager drops them if one is 0."""
    operand = argument(node, 0, "input") if name_of(node) in SCATTERS else None
    if not (operand and is_expanded(example(operand))):
        return False
    with node.graph.inserting_before(node):
        copy = node.graph.call_method("clone", (operand,))
    copy.meta = dict(node.meta)
    node.update_arg(0, copy) if node.args else node.update_kwarg("input", copy)
    return True


def _keep_channels_last(node: torch.fx.Node) -> bool:
    """Upsampling is traced with a row-major result in three dimensions, and on a GPU if there are
    few channels."""
    if name_of(node) != "interpolate" and "upsample" not in name_of(node):
        return False
    layout = memory_format_of(example(argument(node, 0, "input")))
    if layout == torch.contiguous_format or example(node).is_contiguous(memory_format=layout):
        return False
    with node.graph.inserting_after(node):
        kept = node.graph.call_method("contiguous", (node,), {"memory_format": layout})
    kept.meta = dict(node.meta)
    node.replace_all_uses_with(kept, lambda user: user is not kept)
    return True


def _fill_diagonal_through_a_view(node: torch.fx.Node) -> bool:
    """It is traced at one offset in its operand's storage."""
    if name_of(node) != "fill_diagonal_" or argument(node, 2, "wrap") or example(node).dim() != 2:
        return False
    matrix = argument(node, 0, "self")
    with node.graph.inserting_before(node):
        diagonal = node.graph.call_method("diagonal", (matrix,))
        fill = node.graph.call_method("fill_", (diagonal, argument(node, 1, "fill_value")))
    diagonal.meta, fill.meta = dict(node.meta), dict(node.meta)
    node.op, node.target, node.args, node.kwargs = "call_function", itself, (matrix,), {}
    return True


def _reads_earlier_entries(targets: Sequence[torch.fx.Node], calls: Sequence[Any]) -> bool:
    written = set()
    for target, call in zip(targets, calls, strict=True):
        if any(storage_of(example(x)) in written for x in leaves(call) if is_tensor(x)):
            return True
        written.add(storage_of(example(target)))
    return False


def _write_lists_in_turn(node: torch.fx.Node) -> bool:
    """An in-place op on lists is traced as if it read every entry before it wrote any."""
    if not re.fullmatch(r"_foreach_\w+_", name_of(node)):
        return False

    def entry(i: int, given: Any) -> Any:
        return given[i : i + 1] if isinstance(given, list | tuple) else given

    targets, given = argument(node, 0, "self"), (*node.args, *node.kwargs.values())
    calls = [
        (tuple(entry(i, x) for x in node.args), {k: entry(i, x) for k, x in node.kwargs.items()})
        for i in range(len(targets))
    ]
    has_tensor_of_numbers = any(is_tensor(x) and example(x).dim() for x in given)
    if has_tensor_of_numbers or not _reads_earlier_entries(targets, calls):
        return False
    with node.graph.inserting_before(node):
        for args, kwargs in calls:
            node.graph.create_node(node.op, node.target, args, kwargs).meta = dict(node.meta)
    for item in list(node.users):
        item.replace_all_uses_with(targets[item.args[1]])
        node.graph.erase_node(item)
    node.graph.erase_node(node)
    return True


def _correct(module: torch.fx.GraphModule) -> bool:
    """Whether the example values are out of date."""
    changed = False
    for node in list(module.graph.nodes):
        if node.target in HANDLERS:
            changed |= any(list(map(_correct, bodies_of(node))))
        elif node.op in ("call_function", "call_method"):
            _keep_operand_of_idle_dropout(node)
            changed |= _copy_expanded_operand(node) or _keep_channels_last(node)
            changed |= _fill_diagonal_through_a_view(node) or _write_lists_in_turn(node)
    module.recompile()
    return changed


def correct(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
    if _correct(module):
        renew_examples(module, inputs)
