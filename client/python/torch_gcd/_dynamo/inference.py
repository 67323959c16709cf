"""torch.inference_mode() inside a graph. Its regions become regions of a grad mode, which both
routes know, and the outputs that it made become inference tensors afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_gcd._dynamo.aliases import chain_of
from torch_gcd._dynamo.nodes import example, is_tensor, outputs_of
from torch_gcd._private.dynamo import ENTER_INFERENCE, EXIT_INFERENCE, SET_GRAD_ENABLED


class _Modes(NamedTuple):
    inference: bool | None  # None for the caller's, which Dynamo hides while it compiles
    grad: bool

    @property
    def records(self) -> bool:
        return self.grad and not self.inference


def _as_inference_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_inference():
        return tensor
    with torch.inference_mode():
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            return tensor.clone()
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(tensor.untyped_storage(), *place)


@dataclass
class Regions:
    made_in: dict[int, bool | None]  # the inference mode of each output that the graph makes
    first: _Modes
    last: _Modes

    @contextmanager
    def begun(self) -> Iterator[None]:
        """The edited graph is traced and run in this."""
        with torch.inference_mode(False), torch.set_grad_enabled(self.first.records):
            yield


@dataclass
class WithRegions:
    regions: Regions
    function: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        with self.regions.begun():
            outputs = list(self.function(*args))
        torch.set_grad_enabled(self.regions.last.grad)
        inferring = (True, None) if torch.is_inference_mode_enabled() else (True,)
        inside = (outputs[i] for i, mode in self.regions.made_in.items() if mode in inferring)
        twins = {id(output): _as_inference_tensor(output) for output in inside}
        return [twins.get(id(output), output) for output in outputs]


def _maker(node: torch.fx.Node) -> torch.fx.Node:
    """The node whose mode decides a tensor's kind. Of the views, only one as another dtype does."""
    *views, owner = filter(is_tensor, chain_of(node))
    pairs = zip(views, [*views[1:], owner], strict=False)
    return next((view for view, base in pairs if example(view).dtype != example(base).dtype), owner)


def restate_regions(module: torch.fx.GraphModule) -> Regions | None:
    """None if the graph has no region, and is as it was."""
    graph = module.graph
    switches = graph.find_nodes(op="call_function", target=SET_GRAD_ENABLED)
    # The caller's inference mode outranks an enable_grad() inside.
    enables_grad = not torch.is_grad_enabled() and any(node.args[0] for node in switches)
    if not (enables_grad or graph.find_nodes(op="call_function", target=ENTER_INFERENCE)):
        return None
    stack = [first := _Modes(None, torch.is_grad_enabled())]
    modes = {}
    for node in list(graph.nodes):
        if node.target is ENTER_INFERENCE:
            stack.append(_Modes(bool(node.args[0]), not node.args[0]))
        elif node.target is EXIT_INFERENCE:
            stack.pop()
        elif node.target is SET_GRAD_ENABLED:
            stack[-1] = stack[-1]._replace(grad=bool(node.args[0]))
        else:
            if node.op.startswith("call_"):
                modes[node] = stack[-1].inference
            continue
        with graph.inserting_before(node):
            switch = graph.call_function(SET_GRAD_ENABLED, (stack[-1].records,))
        node.replace_all_uses_with(switch)
        graph.erase_node(node)
    module.recompile()
    outputs = enumerate(outputs_of(graph))
    owners = {i: _maker(y) for i, y in outputs if is_tensor(y)}
    return Regions({i: modes[y] for i, y in owners.items() if y in modes}, first, stack[-1])
