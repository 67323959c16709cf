"""Which of Dynamo's graphs may take the direct route.

The recorder sees only the ATen ops that a graph dispatches. Anything else that a node does would be
lost without an error, so a node must be of a kind that is known to do nothing else.
"""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch

from torch_gcd._dynamo.cuts import is_cut
from torch_gcd._dynamo.hidden import calls_unread_function, makes_settings
from torch_gcd._dynamo.higher_order import bodies_of, handler_of
from torch_gcd._dynamo.nodes import attributes, example, itself
from torch_gcd._errors import NotDirect
from torch_gcd._graph.trees import leaves
from torch_gcd._private.dynamo import (
    APPLY_FUNCTION,
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    FLEX_ATTENTION,
    HARMLESS_CALLS,
    QUERIES,
    SET_GRAD_ENABLED,
    VMAP_CALLS,
)
from torch_gcd._private.ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch_gcd._private.subclasses import is_wrapper, paths_in
from torch_gcd._private.symbols import Symbolic
from torch_gcd._private.tensors import PLAIN_TENSOR_TYPES, is_wrapped
from torch_gcd._private.triton import LAUNCH_KERNEL

_PURE_MODULES = frozenset(
    [
        "_operator",
        "builtins",
        "math",
        "torch",
        "torch._C._fft",
        "torch._C._linalg",
        "torch._C._nn",
        "torch._C._special",
        "torch._tensor",
        "torch.functional",
        "torch.nn.functional",
    ]
)
# These change or read what autograd or the storage knows of a tensor, and not its values.
_IMPURE_NAMES = frozenset(
    [
        "_make_dual",
        "_unpack_dual",
        "backward",
        "pin_memory",
        "record_stream",
        "register_hook",
        "requires_grad_",
        "retain_grad",
        "set_",
        "share_memory_",
        "untyped_storage",
    ]
)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def _gives_numbers(node: Any) -> bool:
    """Such as a tensor's sizes or strides, some of which may be plain integers."""
    return getattr(node, "target", None) in ("size", "stride", *QUERIES)


def is_pure(node: torch.fx.Node) -> bool:
    target = node.target
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if isinstance(target, OpOverload | OpOverloadPacket):
        return True
    if name in _IMPURE_NAMES or node.op not in ("call_function", "call_method"):
        return False
    if node.op == "call_method":
        return isinstance(example(node.args[0]), torch.Tensor | Symbolic)
    if target is operator.getitem and (handler_of(node.args[0]) or _gives_numbers(node.args[0])):
        return True
    if target in (operator.setitem, itself, *HARMLESS_CALLS, *QUERIES):
        return True
    gives = any(isinstance(v, torch.Tensor | Symbolic) for v in leaves(example(node)))
    takes = _tensors([example(other) for other in node.all_input_nodes])
    return getattr(target, "__module__", None) in _PURE_MODULES and (
        gives or (bool(takes) and name.startswith("_foreach_"))
    )


def _find_vmaps(module: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """Their own calls. flex_attention's block masks are made under vmap, of pure calls alone."""
    nodes, depth = module.graph.nodes, 0
    for node in nodes:
        depth += VMAP_CALLS.get(node.target, 0)
        if depth and not (node.target in VMAP_CALLS or (is_pure(node) and not is_cut(node))):
            return set()
    return {node for node in nodes if node.target in VMAP_CALLS} if not depth else set()


def _attends(module: torch.fx.GraphModule) -> bool:
    nodes = module.graph.nodes
    return any(n.target is FLEX_ATTENTION or any(map(_attends, bodies_of(n))) for n in nodes)


def _check_nodes(module: torch.fx.GraphModule, grad: bool, exempt: Container[Any] = ()) -> bool:
    autocast_depth, vmaps = 0, _find_vmaps(module) if _attends(module) else ()
    for node in module.graph.nodes:
        if node in vmaps:
            continue
        if node.op in ("placeholder", "output") or node in exempt or node.target is LAUNCH_KERNEL:
            continue
        if node.target is SET_GRAD_ENABLED:
            grad = bool(node.args[0])
        elif node.target in (ENTER_AUTOCAST, EXIT_AUTOCAST):
            autocast_depth += 1 if node.target is ENTER_AUTOCAST else -1
        elif handler_of(node):
            ends = [_check_nodes(body, grad) for body in bodies_of(node)]
            grad = grad if node.target is APPLY_FUNCTION else ends[0]
        elif node.op == "get_attr" and all(map(handler_of, node.users)):
            continue
        elif node.op == "get_attr" or isinstance(node.target, HigherOrderOperator):
            raise NotDirect("higher_order_op", node.name)
        elif not (is_pure(node) or calls_unread_function(node) or makes_settings(node)):
            raise NotDirect("python_call", node.name)
        elif node.meta.get("unbacked_bindings"):
            raise NotDirect("data_dependent", node.name)
    if autocast_depth:
        raise NotDirect("python_call", "an autocast region stays open")
    return grad


def _is_plain_inside(tensor: torch.Tensor) -> bool:
    inside = (
        [operator.attrgetter(path)(tensor) for path in paths_in(tensor)]
        if is_wrapper(tensor)
        else [tensor]
    )
    return all(type(x) in PLAIN_TENSOR_TYPES and not is_wrapped(x) for x in inside)


def admit(module: torch.fx.GraphModule, inputs: Sequence[Any], with_cuts: bool = False) -> bool:
    """Raises NotDirect, or returns the grad mode in which the graph ends."""
    held = attributes(module)
    for tensor in _tensors([inputs, held]):
        if not _is_plain_inside(tensor):
            raise NotDirect("tensor_subclass", f"an input is a {type(tensor).__name__}")
    cuts = [node for node in module.graph.nodes if is_cut(node)] if with_cuts else []
    branches = [x for node in cuts for x in node.all_input_nodes if x.op == "get_attr"]
    return _check_nodes(module, torch.is_grad_enabled(), {*held, *cuts, *branches})
