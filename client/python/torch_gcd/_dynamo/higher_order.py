"""The higher-order ops that the direct route takes: those that are given graphs, their *bodies*."""

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from torch_gcd._dynamo.flex import attend_flexibly
from torch_gcd._errors import NotDirect
from torch_gcd._graph.flex import ATTEND
from torch_gcd._graph.rules import has_rule
from torch_gcd._graph.trees import leaves
from torch_gcd._private.dynamo import (
    APPLY_FUNCTION,
    CHECKPOINT,
    FLEX_ATTENTION,
    NESTED_REGION,
    contexts_of,
)
from torch_gcd._private.ops import HigherOrderOperator


class Recorder(Protocol):
    """What a handler may ask of the recorder."""

    def run(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any: ...
    def recomputing(self, contexts: Callable[[], Any] | None) -> AbstractContextManager[None]: ...
    def apply_function(
        self, bodies: list[torch.fx.GraphModule], args: Sequence[Any], constant: Container[int]
    ) -> Any: ...


Bodies = list[torch.fx.GraphModule]


class Handler(NamedTuple):
    accepts: Callable[[torch.fx.Node], bool]
    # It is given the bodies and the call's other arguments, and gives the call's result.
    record: Callable[[Recorder, Bodies, Sequence[Any], dict[str, Any]], Any]


def _record_checkpoint(recorder: Recorder, bodies: Bodies, args: Any, kwargs: Any) -> Any:
    with recorder.recomputing(contexts_of(bodies[0])):
        return recorder.run(bodies[0], args)


def _record_region(recorder: Recorder, bodies: Bodies, args: Any, kwargs: Any) -> Any:
    """Its layers' kernels are compiled once in any case."""
    return recorder.run(bodies[0], args[1:])


def _is_plain_function(node: torch.fx.Node) -> bool:
    """Later releases of PyTorch may say more, as of inputs that forward has marked as dirty."""
    known = ("non_differentiable_idx", "saved_for_backward_idx")
    return all(name in known or not given for name, given in node.kwargs.items())


def _record_function(recorder: Recorder, bodies: Bodies, args: Any, kwargs: Any) -> Any:
    return recorder.apply_function(bodies, args, kwargs["non_differentiable_idx"])


def _has_flat_bodies(node: torch.fx.Node) -> bool:
    return not any(bodies_of(inner) for body in bodies_of(node) for inner in body.graph.nodes)


def _record_flex(recorder: Recorder, bodies: Bodies, args: Any, kwargs: Any) -> Any:
    query, key, value, block_mask, *rest = args
    if not has_rule(ATTEND):
        raise NotDirect("higher_order_op", "flex_attention")
    return attend_flexibly(query, key, value, bodies[0], (*block_mask[:-1], bodies[1]), *rest)


HANDLERS: dict[Any, Handler] = {
    APPLY_FUNCTION: Handler(_is_plain_function, _record_function),
    CHECKPOINT: Handler(lambda node: True, _record_checkpoint),
    FLEX_ATTENTION: Handler(_has_flat_bodies, _record_flex),
    NESTED_REGION: Handler(lambda node: True, _record_region),
}


def body_named_by(argument: Any) -> torch.fx.GraphModule | None:
    if not isinstance(argument, torch.fx.Node) or argument.op != "get_attr":
        return None
    found = getattr(argument.graph.owning_module, str(argument.target), None)
    return found if isinstance(found, torch.fx.GraphModule) else None


def bodies_of(node: torch.fx.Node) -> list[torch.fx.GraphModule]:
    arguments = leaves(node.args) if isinstance(node.target, HigherOrderOperator) else ()
    return [body for body in map(body_named_by, arguments) if body is not None]


def handler_of(node: Any) -> Handler | None:
    """None if the node is no such call, or one that the direct route cannot take."""
    is_call = isinstance(getattr(node, "target", None), HigherOrderOperator)
    handler = HANDLERS.get(node.target) if is_call else None
    return handler if handler and handler.accepts(node) else None
