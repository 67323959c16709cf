"""The call that is to be exported: its tensors are the inputs, and all else is fixed."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd._errors import GcdError
from torch_gcd._export.names import new_name
from torch_gcd._graph.graph import DTYPES
from torch_gcd._private.export import flatten, unflatten


@dataclass
class ModelCall:
    model: torch.nn.Module
    inputs: dict[str, torch.Tensor]  # contiguous copies, which share no memory
    fixed: dict[str, Any]  # the other arguments
    order: list[str]  # of both
    structure: Any

    @staticmethod
    def of(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "ModelCall":
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"gcd: the model must be a torch.nn.Module, not {type(model).__name__}")
        if not isinstance(args, tuple | list):
            raise TypeError(f"gcd: args must be a tuple, not {type(args).__name__}")
        positional = _names_of_arguments(model, args)
        found, structure = flatten((tuple(args), dict(kwargs)))
        call = ModelCall(model, {}, {}, [], structure)
        for (is_named, key, *path), leaf in found:
            name = new_name([key if is_named else positional[key], *path], call.order)
            call.order.append(name)
            if not isinstance(leaf, torch.Tensor):
                call.fixed[name] = leaf
            elif leaf.dtype in DTYPES and leaf.layout == torch.strided and not leaf.is_meta:
                call.inputs[name] = leaf.detach().clone(memory_format=torch.contiguous_format)
            else:
                raise GcdError(f"the input '{name}' is a {leaf.type()}, which gcd cannot hold")
        return call

    def run(self, inputs: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Gives the outputs by name."""
        given = self.fixed | dict(zip(self.inputs, inputs, strict=True))
        args, kwargs = unflatten([given[name] for name in self.order], self.structure)
        result = self.model(*args, **kwargs)
        outputs: dict[str, torch.Tensor] = {}
        handed_back = [
            id(x) for x in self.fixed.values() if hasattr(x, "__dict__")
        ]  # as a cache is
        for path, leaf in flatten(result)[0]:
            is_named = path and isinstance(path[0], str)
            name = new_name(path if is_named else ["output", *path], outputs)
            if isinstance(leaf, torch.Tensor):
                outputs[name] = leaf
            elif leaf is not None and id(leaf) not in handed_back:
                raise GcdError(f"the output '{name}' is a {type(leaf).__name__}, not a tensor")
        return outputs


def _names_of_arguments(model: torch.nn.Module, args: Sequence[Any]) -> list[str]:
    bound = inspect.signature(model.forward).bind_partial(*args)
    names = []
    for name, value in bound.arguments.items():
        is_rest = bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}.{i}" for i in range(len(value))] if is_rest else [name]
    return names
