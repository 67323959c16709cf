"""Tensors that share memory in eager, and are apart in a plan.

No view leads from a native tensor to a foreign one, or to a result that has a backward of its own.
Each is a copy, which is right for as long as nothing can tell.
"""

from torch_gcd._errors import NotDirect
from torch_gcd._graph.graph import Call, Graph, Value, values_in


class Copies:
    def __init__(self) -> None:
        self._storages: set[int | None] = set()

    def note(self, value: Value) -> None:
        """From now on its storage has a copy."""
        self._storages |= {value.root().storage} - {None}

    def check_writes(self, call: Call) -> None:
        if any(target.root().storage in self._storages for target in call.writes):
            raise NotDirect("aliasing", f"{call.node.name} writes to memory that a plan has twice")

    def check_outputs(self, graph: Graph) -> None:
        roots = {value.root() for value in values_in(graph.outputs)}
        for root in (root for root in roots if root.storage in self._storages):
            if any(x is not root and x.storage == root.storage for x in (*roots, *graph.inputs)):
                raise NotDirect("aliasing", "an output lies in memory that a plan has twice")
