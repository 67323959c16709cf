"""options={"double_backward": True}: a backward that autograd can differentiate.

An ordinary backward is the plan's. One with create_graph=True calls a second compiled function,
which repeats forward and gives the gradients. That one has gradients like any other.
"""

import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd._dynamo.aliases import owner_of, written_owners
from torch_gcd._dynamo.nodes import example, is_tensor, name_of, outputs_of
from torch_gcd._errors import GcdError
from torch_gcd._graph.rules import Rules
from torch_gcd._private.dynamo import SET_GRAD_ENABLED, hidden_from_dynamo
from torch_gcd._private.modes import is_graph_retained, is_wanted
from torch_gcd._private.ops import HigherOrderOperator

Module = torch.fx.GraphModule


def can_be_repeated(module: Module) -> bool:
    """Dynamo traces the backward of an autograd.Function, say, for one differentiation only."""
    return not any(
        isinstance(node.target, HigherOrderOperator) or node.meta.get("unbacked_bindings")
        for node in module.graph.nodes
    )


def _requires_grad(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad


def _is_statistic(node: torch.fx.Node) -> bool:
    """A norm writes to its running statistics without a change of their versions."""
    is_of_norm = any(name_of(user).endswith(("batch_norm", "instance_norm")) for user in node.users)
    return (
        is_of_norm
        and is_tensor(node)
        and example(node).dim() == 1
        and not example(node).requires_grad
    )


def _pull_back(
    ends: Sequence[Any], incoming: Sequence[Any], sources: list[Any], **how: bool
) -> Sequence[Any]:
    pairs = [(y, g) for y, g in zip(ends, incoming, strict=True) if g is not None]
    if not (sources and (pairs := [(y, g) for y, g in pairs if y.requires_grad])):
        return [None] * len(sources)
    roots, given = zip(*pairs, strict=True)
    return torch.autograd.grad(roots, sources, given, allow_unused=True, **how)


def _compile_gradients(
    module: Module, written: list[int], device: torch.device, rules: Rules
) -> Callable[..., Any]:
    """Dynamo guards which gradients are given and wanted, and the recorder runs the rest."""
    kinds = [kind for kind in {"cpu", device.type} if torch.is_autocast_enabled(kind)]
    casts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}

    def gradients(args: Sequence[Any], incoming: Sequence[Any], wanted: Sequence[int]) -> Any:
        given = [x.clone() if i in written else x for i, x in enumerate(args)]
        for i in wanted:  # one input may have been made from another
            given[i] = given[i].view_as(given[i])
        with torch.enable_grad(), ExitStack() as modes:
            for kind, dtype in casts.items():
                modes.enter_context(torch.autocast(kind, dtype))
            outputs = module.forward(*given)
        found = _pull_back(outputs, incoming, [given[i] for i in wanted], create_graph=True)
        return tuple(g if g is None else g.clone() for g in found)

    def backward(*args: Any) -> Any:
        return gradients(*args)

    torch.compiler.allow_in_graph(gradients)
    # Dynamo counts the recompiles of each code object.
    own = types.FunctionType(backward.__code__.replace(), globals(), closure=backward.__closure__)
    options = {"route": "direct", "double_backward": True, "op_rules": rules.overrides}
    return torch.compile(own, backend="gcd", fullgraph=True, options=options)  # type: ignore[arg-type]


def _generators(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


@dataclass
class _Functions:
    forward: Callable[..., Any]
    gradients: Callable[..., Any]
    written: list[int]  # among the inputs
    device: torch.device


class _Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, functions: _Functions, *args: Any) -> Any:
        ctx.functions, ctx.args = functions, [None if torch.is_tensor(x) else x for x in args]
        ctx.states = {source: source.get_state() for source in _generators(functions.device)}
        kept = (x.clone() if i in functions.written else x for i, x in enumerate(args))
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in kept))
        ctx.set_materialize_grads(False)
        ctx.leaves = [x.detach().requires_grad_() if _requires_grad(x) else x for x in args]
        with torch.enable_grad():
            ctx.ends = functions.forward(*ctx.leaves)
        outputs = tuple(y.detach() if _requires_grad(y) else y for y in ctx.ends)
        ctx.mark_non_differentiable(
            *(y for y in ctx.ends if torch.is_tensor(y) and not y.requires_grad)
        )
        return outputs

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *incoming: Any) -> Any:
        saved, is_retained = ctx.saved_tensors, is_graph_retained()
        tensors = [i for i, x in enumerate(saved) if x is not None]
        wanted = [
            i for i, (node, _) in zip(tensors, ctx.next_functions, strict=True) if is_wanted(node)
        ]
        if torch.is_grad_enabled():
            args = [x if y is None else y for x, y in zip(ctx.args, saved, strict=True)]
            with ExitStack() as exits:
                for source, state in ctx.states.items():
                    exits.callback(source.set_state, source.get_state())
                    source.set_state(state)
                found = ctx.functions.gradients(args, incoming, wanted)
        else:
            sources = [ctx.leaves[i] for i in wanted]
            found = _pull_back(ctx.ends, incoming, sources, retain_graph=is_retained)
        if not is_retained:
            ctx.leaves = ctx.ends = None
        return None, *map(dict(zip(wanted, found, strict=True)).get, range(len(saved)))


def differentiable_twice(
    module: Module, compiled: Callable[..., Any], device: torch.device, rules: Rules
) -> Callable[..., Any]:
    """The `rules` must leave random numbers to PyTorch, whose generator can repeat them."""
    tracked = [y for y in outputs_of(module.graph) if _requires_grad(example(y))]
    if not (tracked and torch.is_grad_enabled()):
        return compiled
    switches = module.graph.find_nodes(op="call_function", target=SET_GRAD_ENABLED)
    if switches and not switches[-1].args[0]:
        raise GcdError("double_backward needs a graph to end with gradients enabled")
    inputs, changed = module.graph.find_nodes(op="placeholder"), written_owners(module.graph)
    owners = {owner_of(y) for y in tracked}
    if len(owners) < len(tracked) or not owners.isdisjoint(inputs):
        raise GcdError("double_backward needs each output to have memory of its own")
    written = [i for i, node in enumerate(inputs) if node in changed or _is_statistic(node)]
    if any(_requires_grad(example(inputs[i])) for i in written):
        raise GcdError("double_backward cannot write to an input that requires a gradient")
    functions = _Functions(
        compiled, _compile_gradients(module, written, device, rules), written, device
    )
    return lambda *args: _Twice.apply(functions, *args)
