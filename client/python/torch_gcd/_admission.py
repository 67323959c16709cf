"""Which of Dynamo's graphs may take the direct route.

The recorder sees only the ATen ops that a graph dispatches. Anything else that a node does would be
lost without an error, so a node must be of a kind that is known to do nothing else.
"""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch

from torch_gcd import _private
from torch_gcd._errors import NotDirect
from torch_gcd._graph import leaves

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


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_pure(node: torch.fx.Node) -> bool:
    target = node.target
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if isinstance(target, _private.OpOverload | _private.OpOverloadPacket):
        return True
    if name in _IMPURE_NAMES or node.op not in ("call_function", "call_method"):
        return False
    if node.op == "call_method":
        return isinstance(example(node.args[0]), torch.Tensor)
    if target is operator.getitem and getattr(node.args[0], "target", None) is _private.CHECKPOINT:
        return True
    if target is operator.setitem or target in _private.HARMLESS_CALLS:
        return True
    gives = any(isinstance(v, torch.Tensor | _private.Symbolic) for v in leaves(example(node)))
    takes = _tensors([example(other) for other in node.all_input_nodes])
    return getattr(target, "__module__", None) in _PURE_MODULES and (
        gives or (bool(takes) and name.startswith("_foreach_"))
    )


def checkpointed(module: torch.fx.GraphModule, node: Any) -> torch.fx.GraphModule | None:
    """The node's body, if it is a call of torch.utils.checkpoint that recomputes all of it."""
    if node.target is not _private.CHECKPOINT:
        return None
    body = getattr(module, node.args[0].target)
    return None if _private.is_selective(body) else body


def attributes(module: torch.fx.GraphModule) -> dict[torch.fx.Node, torch.Tensor]:
    """The tensors that the graph holds and does not take, such as an optimizer's."""
    found = {
        n: operator.attrgetter(n.target)(module) for n in module.graph.find_nodes(op="get_attr")
    }
    return {node: value for node, value in found.items() if isinstance(value, torch.Tensor)}


def _check_nodes(module: torch.fx.GraphModule, grad: bool, held: Container[Any] = ()) -> bool:
    autocast_depth = 0
    for node in module.graph.nodes:
        if node.op in ("placeholder", "output") or node in held:
            continue
        if node.target is _private.SET_GRAD_ENABLED:
            grad = bool(node.args[0])
        elif node.target in (_private.ENTER_AUTOCAST, _private.EXIT_AUTOCAST):
            autocast_depth += 1 if node.target is _private.ENTER_AUTOCAST else -1
        elif body := checkpointed(module, node):
            grad = _check_nodes(body, grad)
        elif node.op == "get_attr" and all(checkpointed(module, user) for user in node.users):
            continue
        elif node.op == "get_attr" or isinstance(node.target, _private.HigherOrderOperator):
            raise NotDirect("higher_order_op", node.name)
        elif not _is_pure(node):
            raise NotDirect("python_call", node.name)
        elif node.meta.get("unbacked_bindings"):
            raise NotDirect("data_dependent", node.name)
    if autocast_depth:
        raise NotDirect("python_call", "an autocast region stays open")
    return grad


def check(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Raises NotDirect, or returns the grad mode in which the graph ends."""
    held = attributes(module)
    for tensor in _tensors([inputs, held]):
        if type(tensor) not in _private.PLAIN_TENSOR_TYPES or _private.is_wrapped(tensor):
            raise NotDirect("tensor_subclass", f"an input is a {type(tensor).__name__}")
    return _check_nodes(module, torch.is_grad_enabled(), held)
