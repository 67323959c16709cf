"""Fake tensors, which have a type and no elements."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    PropagateUnbackedSymInts,
)

from torch_gcd._private.modes import outside_saved_tensor_hooks, outside_tracing
from torch_gcd._private.symbols import symbol_held_by
from torch_gcd._private.tensors import version_of

# What a fake tensor raises when it is asked for its values.
READS_DATA = (DataDependentOutputException, GuardOnDataDependentSymNode)


def is_only_a_type(fake: torch.Tensor) -> bool:
    """Whether it is fake, and nothing is known of its elements."""
    return type(fake) is FakeTensor and fake.constant is None and fake.item_memo is None


def _new_fake(
    mode: FakeTensorMode, like: torch.Tensor, storage: Any, offset: Any, sizes: Any, strides: Any
) -> FakeTensor:
    """Many times as quick as any way that goes through a dispatch mode."""
    device = like.fake_device if isinstance(like, FakeTensor) else like.device
    with torch._C._DisableTorchDispatch():
        meta = torch.empty(0, dtype=like.dtype, device="meta").set_(storage, offset, sizes, strides)
    return FakeTensor(mode, meta, device)


def _new_storage(size: int | torch.SymInt) -> torch.UntypedStorage:
    if isinstance(size, int):
        return torch.UntypedStorage(size, device="meta")
    with torch._C._DisableTorchDispatch():  # the constructor would guard on the size's value
        return torch.empty(size, dtype=torch.uint8, device="meta").untyped_storage()


def fake_like(fake: Any, sizes: Any, strides: Any, offset: Any, sharer: Any) -> torch.Tensor:
    """In the storage of `sharer`, or if that is None in one of its own."""
    shapes = fake.fake_mode.shape_env
    nbytes = (fake if sharer is None else sharer).untyped_storage().nbytes()
    is_symbolic = any(type(n) is not int for n in (*sizes, *strides, offset, nbytes))
    with shapes.suppress_guards() if is_symbolic else nullcontext():  # `fake` shows that it fits
        storage = _new_storage(nbytes) if sharer is None else sharer.untyped_storage()
        return _new_fake(fake.fake_mode, fake, storage, offset, sizes, strides)


def new_scalar(like: Any, device: torch.device) -> torch.Tensor:
    """A fake of that dtype, which no dispatch mode sees being made."""
    with torch._C._DisableTorchDispatch():
        return FakeTensor(like.fake_mode, torch.empty((), dtype=like.dtype, device="meta"), device)


def constant_of(fake: torch.Tensor, dtype: torch.dtype | None = None) -> Any:
    """Its one element, if the graph makes it from constants alone, and otherwise None."""
    constant = fake.constant if isinstance(fake, FakeTensor) else None
    with outside_tracing():
        return None if constant is None else constant.to(dtype or constant.dtype).item()


def _is_static_weight(value: torch.Tensor, symbols: Any) -> bool:
    is_plain = type(value) is torch.nn.Parameter and value.layout == torch.strided
    sizes = getattr(symbols, "dynamic_sizes", [None])
    is_plain = is_plain and value.is_floating_point() and not value.is_neg()
    return is_plain and all(s is DimDynamic.STATIC for s in sizes)


def fake_inputs(inputs: Sequence[Any]) -> tuple[FakeTensorMode, list[Any]]:
    """Dynamo's own example values will not do: they show each tensor as the graph leaves it."""
    context = TracingContext.try_get()
    mode = detect_fake_mode(inputs) or FakeTensorMode()

    def convert(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor):
            return value
        symbols = context.tensor_to_context.get(value) if context else None
        if symbols is None:
            return mode.from_tensor(value, static_shapes=True)
        if value.dim() and _is_static_weight(value, symbols):
            storage = torch.UntypedStorage(value.untyped_storage().nbytes(), device="meta")
            fake = _new_fake(
                mode, value, storage, value.storage_offset(), value.shape, value.stride()
            )
            return fake.requires_grad_(value.requires_grad)
        return mode.from_tensor(value, symbolic_context=symbols, source=symbols.tensor_source)

    with torch.inference_mode(False):
        return mode, [convert(value) for value in inputs]


class _Twin(torch.autograd.Function):
    forward = staticmethod(lambda ctx, fake: fake.new_empty_strided(fake.shape, fake.stride()))


def _stand_in(fake: Any) -> Any:
    """A graph may write to it, and the recorder must find the inputs as they were."""
    if type(fake) is not FakeTensor or fake.layout != torch.strided or symbol_held_by(fake):
        return fake
    twin = _Twin.apply(fake)
    return twin.detach().requires_grad_(fake.requires_grad) if fake.is_leaf else twin


def renew_examples(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
    """After an edit, gives each node the example value that Dynamo would have."""

    class Examples(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            result = super().run_node(node)
            is_renewed = node.op.startswith("call_") or node.op == "placeholder"
            if is_renewed and (result is not None or "example_value" in node.meta):
                node.meta["example_value"] = result
            return result

    mode, fakes = fake_inputs(inputs)
    fresh = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
    with mode, fresh, enable_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
        with torch.enable_grad():
            given = list(map(_stand_in, fakes))
        try:
            with outside_saved_tensor_hooks():
                Examples(module).run(*given)
        finally:
            torch.clear_autocast_cache()


class Rehearsal:
    """Runs Dynamo's nodes on fakes, under autograd. A number that depends on data gets the symbol
    that Dynamo gave it, and with that all that Dynamo has learnt about it."""

    def __init__(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._mode, fakes = fake_inputs(inputs)
        self.shapes = self._mode.shape_env
        self._mode.epoch += 1  # or a fake would remember its item() and its nonzero()
        self._interpreter = PropagateUnbackedSymInts(module, garbage_collect_values=False)
        self.values = self._interpreter.env
        with torch.enable_grad():
            given = map(_stand_in, fakes)
            self.values.update(zip(module.graph.find_nodes(op="placeholder"), given, strict=True))

    def run(self, node: torch.fx.Node) -> None:
        assert self.shapes
        with (
            self._mode,
            self.shapes.ignore_fresh_unbacked_symbols(),
            enable_python_dispatcher(),
            outside_saved_tensor_hooks(),
        ):
            self.values[node] = self._interpreter.run_node(node)

    def snapshot(self, node: torch.fx.Node) -> Any:
        """Later nodes change neither its shape nor whether it requires a gradient, and a write to
        it leaves the rehearsal's views as fresh as they were."""
        value = self.values[node]
        if not isinstance(value, torch.Tensor) or symbol_held_by(value):
            return value
        with torch.enable_grad(), enable_python_dispatcher():
            twin = value.data.requires_grad_(value.requires_grad)
            return twin.view_as(twin) if value.grad_fn else twin


def first_version(node: torch.fx.Node) -> int:
    """Of its example value. Making that of an input can count as a write."""
    given = node.meta.get("grapharg")
    if given is None or given.fake_tensor is not node.meta["example_value"]:
        return 0
    with outside_tracing():
        return version_of(FakeTensorMode().from_tensor(given.example))
