"""Joins a plan to autograd."""

from itertools import compress, count, repeat
from typing import Any

import torch

from torch_gcd._dynamo.limits import refuse_differentiating_backward
from torch_gcd._private.dynamo import hidden_from_dynamo
from torch_gcd._private.modes import is_graph_retained
from torch_gcd._private.tensors import storage_of
from torch_gcd._run.outputs import view_of
from torch_gcd._run.scope import Scope


def _apart_from(written: list[Any], saved: list[Any]) -> list[Any]:
    storages = {storage_of(x) for x in written if torch.is_tensor(x)}
    return [x.clone() if torch.is_tensor(x) and storage_of(x) in storages else x for x in saved]


class GcdFunction(torch.autograd.Function):
    """One node for the whole graph. Its results are the plan's differentiable outputs."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *parameters: torch.Tensor) -> Any:
        compiled, scope, tensors, scalars, made = call
        runner, outputs, ctx.slots = compiled.runner, compiled.outputs, compiled.late_slots
        made += runner.forward(scope, tensors, scalars)
        ctx.runner, ctx.tape = runner, made.pop()
        # Saved inputs and outputs go to autograd, which will notice if the caller writes to one.
        saved = made[outputs.count :]
        for position in compress(count(), map(isinstance, saved, repeat(tuple))):
            saved[position] = view_of(made[saved[position][1]].detach(), saved[position])
        if ctx.slots is not None:
            ctx.symbols = scope.symbols
            saved += (scope.foreign[slot] for slot in ctx.slots)
        if compiled.overwritten is not None:
            pairs = zip(compiled.inputs.tensors, tensors, strict=False)
            written = [x for position, x in pairs if position in compiled.overwritten]
            saved = _apart_from(written + made[: outputs.count], saved)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(made[position] for position in outputs.differentiable)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> Any:
        refuse_differentiating_backward(incoming)
        is_last = not is_graph_retained()
        if all(gradient is None for gradient in incoming):
            ctx.tape = None if is_last else ctx.tape
            return (None,) * len(ctx.needs_input_grad)
        dense = [g if g is None else g.to_dense().resolve_neg() for g in incoming]
        inputs, scope = list(ctx.saved_tensors), Scope()
        if ctx.slots is not None:
            scope.symbols.update(ctx.symbols)
            scope.foreign.update((slot, inputs.pop()) for slot in reversed(ctx.slots))
        inputs += dense
        ctx.maybe_clear_saved_tensors()
        return None, *ctx.runner.backward(scope, inputs, ctx.tape, is_last)
