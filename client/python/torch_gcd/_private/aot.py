"""AOTAutograd, and its cache. They are slow to import, and the direct route needs neither."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch.utils._python_dispatch import _disable_current_modes

from torch_gcd._graph.schemas import SCATTERS
from torch_gcd._graph.strides import is_expanded
from torch_gcd._private.ops import backward_definitions
from torch_gcd._private.partition import partition

# The cache passes nothing of gcd's to what it has unpickled.
_loader: ContextVar[Callable[[Any], None]] = ContextVar("loader")


class _Code(OutputCode):
    def __init__(self, part: Any) -> None:
        super().__init__()
        self.part = part
        self._boxed_call = True

    def __call__(self, inputs: Any) -> Any:
        return self.part(inputs)

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        _loader.get()(self.part)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


def _scatter_into_copy(op: Any, operand: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The gradient of a sum is expanded. Eager gives a scatter into it strides of its own."""
    return op(operand.clone(), *args, **kwargs) if is_expanded(operand) else NotImplemented


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    scatters = (getattr(torch.ops.aten, name).default for name in SCATTERS)
    return backward_definitions() | {
        op: functools.partial(_scatter_into_copy, op) for op in scatters
    }


def _saving_outside_tracing() -> AbstractContextManager[Any]:
    """AOTAutograd pickles an entry in its fake mode, where a GPU constant cannot be read."""
    save = _disable_current_modes()(AOTAutogradCache.save)
    return mock.patch.object(AOTAutogradCache, "save", staticmethod(save))


def _sizes_from_data() -> AbstractContextManager[Any]:
    """Backward can have them where forward has none, as that of `x[mask] = values` does."""
    context = TracingContext.try_get()
    shapes = context.fake_mode.shape_env if context and context.fake_mode else None
    if not shapes:
        return nullcontext()
    allowing = dataclasses.replace(shapes.settings, allow_dynamic_output_shape_ops=True)
    return mock.patch.object(shapes, "settings", allowing)


def compile_parts(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    compile_part: Callable[[torch.fx.GraphModule, bool], Any],
    load_part: Callable[[Any], None],
    cache_tag: str | None,
) -> Callable[..., Any]:
    """`compile_part` is told whether it has backward, and `load_part` is given each part that comes
    from the cache. Without a tag nothing is cached."""

    def compile_code(is_backward: bool, graph: torch.fx.GraphModule, _: Any) -> _Code:
        # gcd writes to no saved tensor. Unless that is said, the graph cannot be retained.
        if (context := TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []
        return _Code(compile_part(graph, is_backward))

    def compiler(is_backward: bool) -> SerializableAOTDispatchCompiler:
        return SerializableAOTDispatchCompiler(_Code, functools.partial(compile_code, is_backward))

    backend = aot_autograd(
        fw_compiler=compiler(False),
        bw_compiler=compiler(True),
        decompositions=_decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    settings = {
        "backward_pass_autocast": "off",
        "bundled_autograd_cache": True,
        "cse": False,  # it makes one tensor of two outputs, and the daemon has its own
        "force_non_lazy_backward_lowering": True,
        "enable_autograd_cache": bool(cache_tag and config.enable_autograd_cache),
        "enable_remote_autograd_cache": False,
    }
    tag = f"{torch.compiler.config.cache_key_tag} {cache_tag}"
    tagged = torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
    token = _loader.set(load_part)
    try:
        with config.patch(settings), tagged, _saving_outside_tracing(), _sizes_from_data():
            return backend(module, inputs)
    finally:
        _loader.reset(token)
