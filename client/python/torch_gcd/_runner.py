"""Calls a compiled graph: passes its inputs, joins it to autograd and builds its outputs."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_gcd import _compilation, _cudagraphs, _daemon, _native, _private, _sizes, _stats, _text
from torch_gcd._errors import GcdError, NotDirect
from torch_gcd._graph import Graph, leaves, map_leaves
from torch_gcd._link import Frame, Linker, fill, remember

_FRESH, _INPUT, _VIEW_OF_INPUT, _VIEW_OF_OUTPUT = range(4)  # Output.Kind in artifact.proto
_SEEDS = -(2**63), 2**63 - 1


class NotRun(GcdError):
    """These arguments do not suit the compiled graph. Nothing has been run or changed."""


class Tracking(enum.Enum):
    """What autograd knows of one of eager's outputs."""

    NOTHING = enum.auto()
    FLAG = enum.auto()  # it requires a gradient and passes none on, as a view made under no_grad
    HISTORY = enum.auto()

    @staticmethod
    def of(example: Any) -> "Tracking":
        if not getattr(example, "requires_grad", False):
            return Tracking.NOTHING
        return Tracking.HISTORY if example.grad_fn else Tracking.FLAG


def refuse_double_backward() -> None:
    """A compiled backward records nothing, so a gradient of its results would silently be 0."""
    if torch.is_grad_enabled():
        raise GcdError(
            "a compiled graph cannot be differentiated twice: create_graph=True needs eager"
        )


def _current_function() -> _cudagraphs.Function:
    function = _compilation.current().function
    assert function
    return function


def _unpack(made: list[Any]) -> list[Any]:
    """Turns the capsules among a plan's outputs into tensors."""
    fresh = [i for i, item in enumerate(made) if not isinstance(item, int | tuple | None)]
    for position, tensor in zip(
        fresh, _private.from_capsules([made[i] for i in fresh]), strict=True
    ):
        made[position] = tensor
    return made


def _view(base: torch.Tensor, alias: tuple[Any, ...]) -> torch.Tensor:
    *_, sizes, strides, offset = alias
    offset += base.storage_offset()
    if 0 in strides and base.requires_grad:
        # The gradient of as_strided() would round after each dimension that it sums.
        distinct = [n if stride else min(n, 1) for n, stride in zip(sizes, strides, strict=True)]
        return base.as_strided(distinct, strides, offset).expand(sizes)
    return base.as_strided(sizes, strides, offset)


class GcdFunction(torch.autograd.Function):
    """One node for the whole graph. Its results are the plan's differentiable outputs."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *parameters: torch.Tensor) -> Any:
        runner, frame, tensors, made = call
        made += runner.run_forward(frame, tensors)
        saved = made[len(runner.outputs) :]
        for position, item in enumerate(saved):
            # Either way autograd will notice if the caller writes to it.
            if isinstance(item, tuple):
                kind, origin = item[:2]
                saved[position] = (
                    tensors[origin] if kind == _INPUT else _view(made[origin].detach(), item)
                )
        ctx.runner, ctx.sizes = runner, [item for item in saved if isinstance(item, int)]
        ctx.save_for_backward(*saved[len(ctx.sizes) :])
        ctx.set_materialize_grads(False)
        return tuple(made[position] for position in runner.differentiable)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> Any:
        refuse_double_backward()
        given = [g.to_dense().resolve_neg() for g in incoming if g is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        runner, saved, first = ctx.runner, ctx.saved_tensors, len(ctx.sizes)
        statics = runner.statics_of(True, ctx.sizes, saved, [None] * len(incoming))
        caller = _Caller(runner, None, statics, {i: saved[i - first] for i in statics.positions})
        saved, capsules = _private.to_capsules(saved), iter(_private.to_capsules(given))
        # Unless the graph is retained, the plan now has the only references, and frees as it goes.
        ctx.maybe_clear_saved_tensors()
        inputs = [*ctx.sizes, *saved, *(0 if g is None else next(capsules) for g in incoming)]
        return None, *runner.run_plan(inputs, caller)


class _Caller(NamedTuple):
    """What one run of a plan may call back for. Backward has no frame, and no opaque step."""

    runner: "Runner"
    frame: Frame | None
    statics: _cudagraphs.Statics
    inputs: Any  # by position; the static ones at least

    def step(self, position: int, capsules: list[Any], sizes: list[int]) -> Any:
        assert self.frame
        return self.runner.steps[position].run(self.frame, capsules, sizes)

    def reserve(self, size: int) -> _cudagraphs.Workspace:
        return _cudagraphs.Workspace(self.runner.device, size)

    def weights(self) -> tuple[int, int]:
        return self.statics.check(self.inputs)


class Runner:
    """It can be pickled, and must then be loaded."""

    def __init__(
        self, graph: Graph, tracking: Sequence[Tracking] | None = None, is_backward: bool = False
    ) -> None:
        """`tracking` is for each leaf of the outputs, and by default as the plan has it.
        AOTAutograd's backward is a graph too."""
        self.function, self.is_backward = _current_function(), is_backward
        self._statics: dict[bool, _cudagraphs.Statics] = {}
        with _stats.timed("record"):
            text = _text.write(graph)
        self.source, self.device, self._seeded = text.source, graph.device, text.seeded
        self._program, summary = _daemon.compile_graph(self.source, graph.device, graph)
        self._constants = [tensor for _, tensor in graph.constants]
        given = graph.inputs + [value for value, _ in graph.constants]
        self._tensors = [position for position, value in enumerate(given) if value.native]
        parameters = set(graph.parameters)
        self._parameters = [i for i, at in enumerate(self._tensors) if given[at] in parameters]
        self._mutated = summary["mutated"]
        self._has_library = bool(summary["library"]) and graph.device.type == "cuda"
        self.calls_pytorch = bool(summary["library"] or summary["opaque"])
        self.outputs = summary["outputs"]
        self.differentiable = [
            i for i, (kind, grad, _) in enumerate(self.outputs) if grad and kind == _FRESH
        ]
        self._copies = [(i, to) for i, (_, _, to) in enumerate(self.outputs) if to >= 0]

        linker = Linker(graph.numbers)
        keeps = linker.keeps(given)
        self._scalars = [linker.scalar(*scalar) for scalar in text.scalars]
        self.steps = {
            at: linker.step(graph.calls[at], text.taken[at]) for at, _ in summary["opaque"]
        }
        self._tree = map_leaves(linker.leaf, graph.outputs)
        self._numbers = linker.used_numbers
        foreign = {linker.slots[v] for v in given if v.used and not v.native}
        self._keeps = [keep for keep in keeps if keep.symbols or keep.slot in foreign]

        outputs = list(leaves(graph.outputs))
        supplied = [i for i, leaf in enumerate(outputs) if _text.is_operand(leaf)]
        planned = [Tracking.HISTORY if grad else Tracking.NOTHING for _, grad, _ in self.outputs]
        self._tracking = [tracking[i] for i in supplied] if tracking else planned
        self._twins = _first_occurrences([outputs[i] for i in supplied])
        self._is_plain = all(map(_text.is_operand, graph.outputs))
        for (kind, grad, _), eager in zip(self.outputs, self._tracking, strict=False):
            if kind != _INPUT and (
                grad != (eager is Tracking.HISTORY) or (kind == _FRESH and eager is Tracking.FLAG)
            ):
                raise NotDirect("mismatch", "eager differs on which outputs require a gradient")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_program": None, "function": None, "_statics": {}}

    def load(self) -> None:
        self.function = _current_function()
        self._program, summary = _daemon.compile_graph(self.source, self.device)
        if {position for position, _ in summary["opaque"]} != set(self.steps):
            raise GcdError("the daemon leaves other calls to PyTorch than the one that was cached")

    def statics_of(self, backward: bool, *inputs: Sequence[Any]) -> _cudagraphs.Statics:
        if backward not in self._statics:
            self._statics[backward] = _cudagraphs.Statics([x for part in inputs for x in part])
        return self._statics[backward]

    def _name(self, position: int, caller: _Caller) -> str:
        if not caller.frame or self.is_backward:
            return "one of backward's"
        at = self._tensors[position] if position < len(self._tensors) else len(self.function.names)
        return self.function.names[at] if at < len(self.function.names) else f"input {position}"

    def run_plan(self, inputs: list[Any], caller: _Caller) -> list[Any]:
        backward = caller.frame is None
        settings = _cudagraphs.library_settings() if self._has_library else 0
        static = caller.statics.flags
        call = (self._program, backward, inputs, caller, self.function.replayer, static, settings)
        try:
            # The graph has autocast's casts already.
            if self.calls_pytorch and _private.is_any_autocast_enabled():
                with _private.without_autocast():
                    made, reason, position = _native.run(*call)
            else:
                made, reason, position = _native.run(*call)
        except _native.Error as error:
            message, code, _, began = error.args
            if code == _native.ERROR_MEMORY:
                raise torch.OutOfMemoryError(f"gcd: {message}") from None
            raise (GcdError if backward or began else NotRun)(message) from error
        made = _unpack(made)
        if reason:
            self.function.warn(reason, self._name(position, caller) if position >= 0 else None)
        return made

    def run_forward(self, frame: Frame, tensors: list[torch.Tensor]) -> list[Any]:
        scalars = [scalar.read(frame) for scalar in self._scalars]
        caller = _Caller(self, frame, self.statics_of(False, tensors, scalars), tensors)
        made = self.run_plan(_private.to_capsules(tensors) + scalars, caller)
        if self._mutated:
            torch.autograd.graph.increment_version([tensors[i] for i in self._mutated])
        return made

    def _run_recorded(self, frame: Frame, tensors: list[torch.Tensor]) -> list[Any]:
        made: list[Any] = []
        with torch.enable_grad():
            results = GcdFunction.apply(
                (self, frame, tensors, made), *(tensors[i] for i in self._parameters)
            )
            for position, result in zip(self.differentiable, results, strict=True):
                made[position] = result
            for position, target in self._copies:
                tensors[target].copy_(made[position])
        return made

    def _alias(self, position: int, made: list[Any], tensors: list[torch.Tensor]) -> torch.Tensor:
        """Views are made here, so that autograd knows of them."""
        kind, origin = made[position][:2]
        base: torch.Tensor = made[origin] if kind == _VIEW_OF_OUTPUT else tensors[origin]
        tracking = self._tracking[position]
        if kind == _INPUT:
            return base
        with torch.set_grad_enabled(tracking is Tracking.HISTORY):
            untie = base.requires_grad and tracking is Tracking.NOTHING
            return _view(base.detach() if untie else base, made[position])

    def _prepare(self, args: Sequence[Any]) -> tuple[Frame, list[torch.Tensor]]:
        given = [*args, *self._constants] if self._constants else args
        tensors = [given[position] for position in self._tensors]
        if self._seeded:
            tensors.append(torch.randint(*_SEEDS, (), device=self.device))
        frame = Frame()
        remember(self._keeps, given, frame)
        for name, position in self._numbers.items():
            frame.symbols[name] = _sizes.number_in(given[position])
        return frame, tensors

    def plan_inputs(self, args: Sequence[Any]) -> list[torch.Tensor | int]:
        frame, tensors = self._prepare(args)
        return [*tensors, *(scalar.read(frame) for scalar in self._scalars)]

    def __call__(self, args: Sequence[Any]) -> Any:
        frame, tensors = self._prepare(args)
        made = (self._run_recorded if self.differentiable else self.run_forward)(frame, tensors)

        results: list[Any] = []
        for position, twin in enumerate(self._twins):
            if twin < position:
                results.append(results[twin])
            else:
                is_alias = isinstance(made[position], tuple)
                results.append(self._alias(position, made, tensors) if is_alias else made[position])
        if self._is_plain:
            return results
        frame.tensors = frame.sizes = iter(results)
        return fill(self._tree, frame)


def _first_occurrences(items: list[Any]) -> list[int]:
    first: dict[int, int] = {}
    return [first.setdefault(id(item), position) for position, item in enumerate(items)]
