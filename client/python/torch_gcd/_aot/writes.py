"""The writes that AOTAutograd gets wrong.

It takes a write to a view back to the view's owner, one view at a time. Through `unfold` that
zeroes what lies outside the windows, and through `expand` it adds the copies up. Ops such as
`index_add_` also leave their target row-major. Here such writes are made straight to the owner, by
index. That happens below autograd, so their gradients stay eager's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from torch_gcd._dynamo.aliases import chain_of, is_view, written_owners
from torch_gcd._dynamo.nodes import argument, example, is_tensor, name_of
from torch_gcd._errors import GcdError
from torch_gcd._graph.schemas import by_name, refuse_overlapping_write, written_arguments
from torch_gcd._graph.strides import dims_from_outermost, is_expanded, is_row_major, lies_within
from torch_gcd._graph.trees import map_leaves
from torch_gcd._private.ops import HigherOrderOperator, OpOverload, TorchDispatchMode, ops_in_place
from torch_gcd._private.tensors import base_of, storage_of

aten = torch.ops.aten
_UNINVERTIBLE = ("unfold", "as_strided")
_KEEP_STRIDES = ("copy_", "index_put_")


def _indices_in(owner: torch.Tensor, view: torch.Tensor) -> list[torch.Tensor]:
    """For each of the owner's dimensions, where the view's elements lie along it."""
    # After a write, only a new view shows the strides and offset that tracing now gives a tensor.
    owner, view = aten.alias(owner), aten.alias(view)
    start = view.storage_offset() - owner.storage_offset()
    places = torch.full((), start, dtype=torch.int64, device=view.device)
    for size, stride in zip(view.shape, view.stride(), strict=True):
        places = places[..., None] + torch.arange(size, device=view.device) * stride
    indices = [torch.zeros_like(places)] * owner.dim()
    for dim in dims_from_outermost(owner):
        indices[dim], places = places // owner.stride(dim), places % owner.stride(dim)
    return indices


class _ByIndex(TorchDispatchMode):
    def __init__(self, owners: list[torch.Tensor]) -> None:
        super().__init__()
        self.owners = {storage_of(owner): owner for owner in owners}
        self.written: list[torch.Tensor] = []

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        written = written_arguments(func, by_name(func, args, kwargs or {}))
        targets = {id(x): x for x in written if storage_of(x) in self.owners}
        if not targets or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs or {})
        self.written += targets.values()
        copies = {key: target.clone() for key, target in targets.items()}
        operands, named = map_leaves(lambda x: copies.get(id(x), x), (args, kwargs or {}))
        result = func(*operands, **named)
        for key, target in targets.items():
            refuse_overlapping_write(func, target)
            owner = self.owners[storage_of(target)]
            if owner.is_complex() and not target.is_complex():
                owner = torch.view_as_real(owner)
            whole = owner if owner.dim() else owner[None]
            torch.index_put_(whole, _indices_in(whole, target), copies[key])
        originals = {id(copies[key]): target for key, target in targets.items()}
        return map_leaves(lambda x: originals.get(id(x), x), result)


class _InBackward(_ByIndex):
    """The gradient of a write to a view is written to the same view of a new tensor."""

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is aten.new_empty_strided.default:
            self.owners[storage_of(result)] = result
        return result


def _differentiate_by_index(view: torch.Tensor) -> None:
    node, modes = base_of(view).grad_fn, ExitStack()

    def begin(_: Any) -> None:
        modes.enter_context(_InBackward([]))

    if node and node.name().endswith("CopySlices"):
        node.register_prehook(begin)
        node.register_hook(lambda *_: modes.close())


def _by_index(target: str | Callable[..., Any]) -> Callable[..., Any]:
    def write_by_index(owners: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        with _ByIndex(owners) as mode:
            function = getattr(type(args[0]), target) if isinstance(target, str) else target
            result = function(*args, **kwargs)
        for view in mode.written:
            _differentiate_by_index(view)
        return result

    return write_by_index


def _is_uninvertible(link: torch.fx.Node) -> bool:
    return name_of(link) in _UNINVERTIBLE or (is_tensor(link) and is_expanded(example(link)))


def _loses_strides(node: torch.fx.Node, chain: list[torch.fx.Node]) -> bool:
    name = name_of(node)
    ops = ops_in_place(name) if name not in _KEEP_STRIDES else []
    is_pointwise = any(torch.Tag.pointwise in op.tags for op in ops) and name != "masked_fill_"
    ends = map(example, filter(is_tensor, (chain[0], chain[-1])))
    return bool(ops) and not is_pointwise and not all(map(is_row_major, ends))


def _refuse_reach_into_storage(node: torch.fx.Node, owner: torch.fx.Node) -> None:
    """A written input is traced as a copy, with nothing around it."""
    if name_of(node) == "as_strided" and owner.op == "placeholder":
        offset = argument(node, 3, "storage_offset")
        if offset is not None or not lies_within(example(node), example(owner)):
            raise GcdError(f"{node.name} reaches into the storage of an input that is written")


def _suspects(graph: torch.fx.Graph) -> dict[torch.fx.Node, list[torch.fx.Node]]:
    """The calls that may be such a write, each with the owners of what it may write."""
    written, found = written_owners(graph), defaultdict(list)
    for node in graph.nodes if written else ():
        if node.op == "output" or isinstance(node.target, HigherOrderOperator):
            continue
        for *views, owner in map(chain_of, node.all_input_nodes):
            if owner not in written:
                continue
            _refuse_reach_into_storage(node, owner)
            is_suspect = any(map(_is_uninvertible, views)) or _loses_strides(node, [*views, owner])
            if is_suspect and not is_view(node):
                found[node].append(owner)
    return found


@contextmanager
def writing_by_index(module: torch.fx.GraphModule) -> Iterator[None]:
    suspects = _suspects(module.graph)
    originals = {node: (node.op, node.target, node.args) for node in suspects}
    try:
        for node, owners in suspects.items():
            node.op, node.target = "call_function", _by_index(node.target)
            node.args = (owners, *node.args)
        module.recompile()
        yield
    finally:
        for node, original in originals.items():
            node.op, node.target, node.args = original
        module.recompile()
