"""The *cuts* of Dynamo's graph: the nodes that no plan can hold. A plan knows all its sizes
before its first step, and has no branch. Python runs each cut, and the *pieces* in between are
compiled apart."""

import torch

from torch_gcd._dynamo.hidden import is_hidden
from torch_gcd._dynamo.nodes import example, name_of
from torch_gcd._errors import NotDirect
from torch_gcd._graph.trees import leaves
from torch_gcd._private.dynamo import COND, ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD_ENABLED
from torch_gcd._private.ops import HigherOrderOperator, is_custom_op

Node = torch.fx.Node


class NeedsCut(NotDirect):
    """The node would not do in a plan what it does in eager."""

    def __init__(self, node: Node, why: str) -> None:
        super().__init__("gradients", f"{node.name} {why}")
        self.identity = node.name, node.target

    def cut(self, graph: torch.fx.Graph) -> bool:
        """Whether the graph has such a node, and it was no cut before."""
        found = [
            node
            for node in graph.nodes
            if (node.name, node.target) == self.identity and not is_cut(node)
        ]
        for node in found:
            node.meta["gcd_cut"] = True
        return bool(found)


def is_cut(node: Node) -> bool:
    if node.target is COND or "gcd_cut" in node.meta:
        return True
    if not node.meta.get("unbacked_bindings"):
        return False
    return not (isinstance(node.target, HigherOrderOperator) or is_hidden(node))


def _needs_no_kernel(node: Node) -> bool:
    gives_tensor = any(map(torch.is_tensor, leaves(example(node))))
    is_element = name_of(node) == "getitem" and isinstance(example(node.args[0]), tuple | list)
    is_number = example(node) is not None and not gives_tensor
    return is_element or is_number or node.target is SET_GRAD_ENABLED


def split_at_cuts(graph: torch.fx.Graph) -> list[Node | list[Node]]:
    """The graph's calls, in order. Each list is a piece. A check of a number is left to Python too,
    since what follows may rely on it."""
    parts: list[Node | list[Node]] = []
    for node in (node for node in graph.nodes if node.op.startswith("call_")):
        if is_cut(node) or name_of(node) in ("_assert_scalar", "_check"):
            parts.append(node)
        elif parts and isinstance(parts[-1], list):
            parts[-1].append(node)
        else:
            parts.append(node if _needs_no_kernel(node) else [node])
    return parts


def _may_heed_autocast(cut: Node) -> bool:
    """ATen's ops whose sizes depend on data do not."""
    return cut.target is COND or "gcd_cut" in cut.meta or is_custom_op(cut.target)


def close_autocast_at_cuts(module: torch.fx.GraphModule) -> None:
    """Each piece enters and leaves the regions that it lies in."""
    graph, depth = module.graph, 0
    for node in graph.nodes:
        depth += (node.target is ENTER_AUTOCAST) - (node.target is EXIT_AUTOCAST)
        if depth and is_cut(node) and _may_heed_autocast(node):
            raise NotDirect("data_dependent", f"the graph is cut at {node.name}, under autocast")
    regions: list[Node] = []
    for piece in (part for part in split_at_cuts(graph) if isinstance(part, list)):
        with graph.inserting_before(piece[0]):
            regions = [graph.node_copy(region) for region in regions]
        for node in piece:
            if node.target is ENTER_AUTOCAST:
                regions.append(node)
            elif node.target is EXIT_AUTOCAST:
                node.args = (regions.pop(),)
        with graph.inserting_before(piece[-1].next):
            for region in reversed(regions):
                graph.call_function(EXIT_AUTOCAST, (region,))
    module.recompile()
