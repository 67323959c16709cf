"""All that a run of a graph gives, on copies of its inputs, and whether two runs differ."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd._graph.graph import FLOAT8
from torch_gcd._graph.trees import leaves
from torch_gcd._private.tensors import PLAIN_TENSOR_TYPES, storage_of

# By the narrowest dtype in a graph: a relative error below this is rounding. One run pools nothing
# over seeds, and a ReLU within rounding of zero passes another gradient, so this is more than the
# numeric contract allows.
_NOISE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-9}
_TIMES_EAGERS_ERROR = 4


def noise_of(dtypes: set[torch.dtype]) -> float:
    return max(_NOISE.get(dtype, 0) for dtype in {torch.float64, *dtypes})


@dataclass
class Outcome:
    outputs: list[Any]
    incoming: list[torch.Tensor | None]  # for each output
    gradients: list[torch.Tensor | None]  # for each parameter
    tensors: dict[str, Any]  # those of all these that can be compared, by a name for people


@dataclass
class Experiment:
    """How to run one graph. Positions are among its arguments, or the leaves of its outputs."""

    device: torch.device
    parameters: list[int]
    written: list[int]
    undefined: list[int]  # outputs that may hold anything
    prefers_losses: bool  # if there are outputs of no dimensions, only they get a gradient

    def _copy(self, args: Sequence[Any], widen: bool) -> list[Any]:
        storages: dict[Any, torch.Tensor] = {}

        def duplicate(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            dtype = torch.float64 if widen and x.dtype in _NOISE else x.dtype
            if type(x) not in PLAIN_TENSOR_TYPES or x.layout != torch.strided:
                return x.detach().clone()
            if (key := (storage_of(x), x.dtype)) not in storages:
                size = x.untyped_storage().nbytes() // x.element_size()
                storages[key] = x.detach().as_strided([size], [1], 0).to(dtype, copy=True)
            return storages[key].as_strided(x.shape, x.stride(), x.storage_offset()).detach()

        return list(map(duplicate, args))

    def _incoming(self, outputs: list[Any]) -> list[torch.Tensor | None]:
        """Numbers that every float dtype holds exactly."""
        ends = [i for i, y in enumerate(outputs) if getattr(y, "grad_fn", None)]
        losses = [i for i in ends if self.prefers_losses and not outputs[i].dim()]
        incoming: list[torch.Tensor | None] = [None] * len(outputs)
        for i in losses or ends:
            generator = torch.Generator(outputs[i].device).manual_seed(i)
            draws = torch.randint(
                1, 128, outputs[i].shape, generator=generator, device=generator.device
            )
            incoming[i] = torch.empty_like(outputs[i]).copy_((draws - 63.5) / 64)
        return incoming

    def run(
        self, function: Callable[[list[Any]], Any], args: Sequence[Any], widen: bool = False
    ) -> Outcome:
        given = self._copy(args, widen)
        wanted = [given[position].requires_grad_() for position in self.parameters]
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.set_grad_enabled(bool(wanted)):
            for position in set(self.parameters) & set(self.written):
                given[position] = given[position].clone()
            outputs = list(leaves(function(given)))
        incoming = self._incoming(outputs)
        ends = [(y, g) for y, g in zip(outputs, incoming, strict=True) if g is not None]
        gradients: list[Any] = [None] * len(wanted)
        if ends:
            roots, seeds = zip(*ends, strict=True)
            gradients = list(torch.autograd.grad(roots, wanted, seeds, allow_unused=True))
        tensors = {f"output {i}": y for i, y in enumerate(outputs) if i not in self.undefined}
        tensors |= {f"input {i}, afterwards": given[i] for i in self.written}
        tensors |= {
            f"the gradient of input {i}": g for i, g in zip(self.parameters, gradients, strict=True)
        }
        return Outcome(outputs, incoming, gradients, tensors)


def _computable(x: torch.Tensor) -> torch.Tensor:
    return x.detach().to_dense().to(torch.float32 if x.dtype in FLOAT8 else x.dtype)


def _rms(x: torch.Tensor) -> float:
    return float(x.abs().square().mean().sqrt()) if x.numel() else 0.0


def _fault(got: Any, eager: Any, exact: Any, noise: float, floor: float) -> str | None:
    if not (isinstance(got, torch.Tensor) and isinstance(eager, torch.Tensor)):
        is_same = type(got) is type(eager) and (got == eager or repr(got) == repr(eager))
        return None if is_same else f"is {got!r:.40}, and in eager {eager!r:.40}"
    if (got.dtype, got.shape) != (eager.dtype, eager.shape):
        return f"is {got.dtype}{list(got.shape)}, and in eager {eager.dtype}{list(eager.shape)}"
    got, eager, exact = map(_computable, (got, eager, exact))
    finite = got.isfinite() & eager.isfinite() & exact.isfinite()
    rounded = finite & (got.is_floating_point() or got.is_complex())
    special = ~rounded & (got != eager) & ~(got.isnan() & eager.isnan())
    if wrong := int((special & ((eager == exact) | (eager.isnan() & exact.isnan()))).sum()):
        return f"differs from eager's in {wrong} of {got.numel()} elements"
    wide = torch.complex128 if got.is_complex() else torch.float64
    got, eager, exact = (x[rounded].to(wide) for x in (got, eager, exact))
    error, scale = _rms(got - exact), _rms(exact)
    if error <= _TIMES_EAGERS_ERROR * _rms(eager - exact) + noise * scale + floor:
        return None
    return f"has a relative error of {error / scale if scale else math.inf:.3g}"


def difference(got: Outcome, eager: Outcome, exact: Outcome, noise: float) -> str | None:
    """The first tensor that is further from `exact` than rounding explains, in words."""
    # A gradient that is zero but for rounding has no size of its own to be held against.
    gradients = (_computable(g) for g in exact.gradients if g is not None)
    sizes = [_rms(g.nan_to_num(0, 0, 0)) for g in gradients]
    least = min(noise, _NOISE[torch.float32]) / 100 * max(sizes, default=0)
    for name, tensor in got.tensors.items():
        floor = least if "gradient" in name else 0
        if fault := _fault(tensor, eager.tensors[name], exact.tensors[name], noise, floor):
            return f"{name} {fault}"
    return None
