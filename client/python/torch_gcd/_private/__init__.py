"""Every use of PyTorch's private API. A new release of PyTorch should need changes only here.

AOTAutograd's modules are slow to import and the direct route needs none, so they are in `aot`.
"""

import functools
import math
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._guards import CompileContext, TracingContext, detect_fake_mode
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "RestartAnalysis",
    "TorchDispatchMode",
]

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
PYTORCHS_FILES = f"{Path(torch.__file__).parent}/"

# Running

to_capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
# Its namesake for a single capsule never drops the handle, and so leaks the tensor.
from_capsules = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
without_autocast = torch._C._DisableAutocast


def shim_library(device: torch.device) -> str:
    return str(Path(torch.__file__).parent / "lib" / f"libtorch_{device.type}.so")


# CUDA graphs


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_static(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter, a buffer or marked as one that stays, or a view of all of one."""
    base = base_of(tensor)
    is_marked = isinstance(base, torch.nn.Parameter) or hasattr(base, "_dynamo_static_input_type")
    return is_marked and tensor.numel() >= base.numel()


def name_of_input(placeholder: torch.fx.Node) -> str:
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", placeholder.name)
    return re.sub(r"^L\['(\w+)'\]", r"\1", re.sub(r"\._\w+\['(\w+)'\]", r".\1", str(name)))


def convolutions_use_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


@contextmanager
def allocating_in_pool(device: torch.device, pool: Any, owner: object) -> Iterator[None]:
    """For the current stream. What is freed stays in the pool until its owner dies. The public
    MemPool will not do: its destructor waits for the GPU, and aborts during another's capture."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)
    weakref.finalize(owner, torch._C._cuda_releasePool, device.index, pool).atexit = False
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)


# Tensors and ops

outside_tracing = _disable_current_modes
with_symbolic_sizes = enable_python_dispatcher  # some ops' shape rules need it
PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether a function transform or forward-mode AD has a part in the tensor."""
    return (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch.autograd.forward_ad._current_level >= 0
    )


def storage_of(tensor: torch.Tensor) -> int | None:
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else None


def symbol_held_by(fake: Any) -> str | None:
    """Dynamo passes a Python float that may change in a tensor, whose item() is a symbol. So is
    that of some integer tensors."""
    number = fake if isinstance(fake, torch.SymFloat) else getattr(fake, "item_memo", None)
    symbol = number.node.expr if isinstance(number, Symbolic) else None
    is_known = (
        symbol is not None and symbol.is_Symbol and symbol_is_type(symbol, (SymT.FLOAT, SymT.SIZE))
    )
    return str(symbol) if is_known else None


def arguments_of(op: OpOverload) -> list[Any]:
    return list(op._schema.arguments)


def is_composite(op: OpOverload) -> bool:
    name, key = op.name(), DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def expand(mode: TorchDispatchMode, op: OpOverload, args: Any, kwargs: Any, on_gpu: bool) -> Any:
    """Runs a composite's definition under the mode, from inside the mode's own handler."""
    # A handler runs with autocast off, which would lose the casts of the ops inside. But an op that
    # autocast knows does run so. A view has no casts, and must not be made a view twice.
    keys = (
        DispatchKey.AutocastCUDA if on_gpu else DispatchKey.AutocastCPU,
        DispatchKey.ADInplaceOrView,
    )
    is_plain = any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    with torch.overrides.enable_reentrant_dispatch():
        if is_any_autocast_enabled() and not is_plain:
            with mode:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    with mode:
        return op.decompose(*args, **kwargs)


# Calls in Dynamo's graphs that give no tensor, and whose whole effect the recorder sees.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
HARMLESS_CALLS = (torch._C._log_api_usage_once, torch._check, torch._assert)

CHECKPOINT = tag_activation_checkpoint


# Recording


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


def fake_like(fake: Any, sizes: Any, strides: Any, offset: int, sharer: Any) -> torch.Tensor:
    """In the storage of `sharer`, or if that is None in one of its own."""
    if sharer is None:
        storage = torch.UntypedStorage(fake.untyped_storage().nbytes(), device="meta")
    else:
        storage = sharer.untyped_storage()
    return _new_fake(fake.fake_mode, fake, storage, offset, sizes, strides)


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


def renew_examples(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
    """After an edit, gives each node the example value that Dynamo would have."""

    class Examples(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            result = super().run_node(node)
            if node.op.startswith("call_") and (result is not None or "example_value" in node.meta):
                node.meta["example_value"] = result
            return result

    def stand_in(fake: Any) -> Any:
        """The graph may write to it, and the recorder must find the inputs as they were."""
        if type(fake) is not FakeTensor or fake.layout != torch.strided or symbol_held_by(fake):
            return fake
        twin = fake.new_empty_strided(fake.shape, fake.stride())
        return twin.requires_grad_(fake.requires_grad) if fake.is_leaf else fake.clone()

    mode, fakes = fake_inputs(inputs)
    fresh = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()
    with mode, fresh, enable_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
        with torch.enable_grad():
            given = list(map(stand_in, fakes))
        try:
            with outside_saved_tensor_hooks():
                Examples(module).run(*given)
        finally:
            torch.clear_autocast_cache()


def name_of_frame() -> str:
    """Such as "forward (model.py:12), graph 0/1"."""
    context = TracingContext.try_get()
    if not (context and context.traced_code):
        return "a graph"
    own = (code for code in context.traced_code if not code.co_filename.startswith(PYTORCHS_FILES))
    code = next(own, context.traced_code[0])
    place = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
    return f"{code.co_name} ({place}), graph {CompileContext.current_compile_id()}"


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_orig_mod") or hasattr(function, "_torchdynamo_orig_callable")


def aot_eager(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    return torch._dynamo.lookup_backend("aot_eager")(module, list(inputs))


@contextmanager
def recording(fake_mode: FakeTensorMode) -> Iterator[None]:
    """Composites reach a dispatch mode whole, with autocast's casts spelled out."""
    grad = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
        fake_mode,
        torch._C._AutoDispatchBelowAutograd(),
    ):
        # Autocast's cached casts of weights must neither come from outside nor be left behind.
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            torch.clear_autocast_cache()


@contextmanager
def requiring_grad(fakes: Sequence[torch.Tensor]) -> Iterator[None]:
    """Results do not require a gradient while recording, since autograd is passed over."""
    changed = [fake for fake in fakes if not fake.requires_grad]
    for fake in changed:
        fake.requires_grad = True
    try:
        yield
    finally:
        for fake in changed:
            fake.requires_grad = False


def outside_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """For gcd's own use of autograd, which the checkpoint around a call must not see."""
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def is_inside_function() -> bool:
    """Whether the forward of an autograd.Function is running. Unlike no_grad, it turns this off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_selective(checkpointed: torch.fx.GraphModule) -> bool:
    return "_checkpoint_context_fn" in checkpointed.meta


# Symbols

SIZE_OPERATORS = {FloorDiv: "//", Mod: "%", PythonMod: "%"}
SIZE_FUNCTIONS = {Max: "max", sympy.Max: "max", Min: "min", sympy.Min: "min"}


def expression_of(value: Any) -> sympy.Expr:
    return value.node.expr if isinstance(value, Symbolic) else sympy.Integer(value)


def is_data_dependent(expression: sympy.Expr) -> bool:
    kinds = (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT, SymT.FLOAT)
    return any(symbol_is_type(symbol, kinds) for symbol in expression.free_symbols)


def is_proven(condition: bool | torch.SymBool) -> bool:
    """It adds no guard."""
    return statically_known_true(condition)


def bounds_of(value: torch.SymInt, part: sympy.Expr) -> tuple[int | None, int | None]:
    """The range of a part of the value's expression. None is no bound."""
    known = value.node.shape_env.bound_sympy(part)
    lower, upper = (int(end) if end.is_Integer else None for end in (known.lower, known.upper))
    return lower, upper


def code_of(expression: sympy.Expr) -> str:
    return str(PythonPrinter().doprint(expression))


_compiled = functools.cache(functools.partial(compile, filename="<size>", mode="eval"))


def evaluate(code: str, symbols: dict[str, Any]) -> Any:
    return eval(_compiled(code), {"math": math, "torch": torch}, symbols)
