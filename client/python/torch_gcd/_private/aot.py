"""AOTAutograd, and its cache."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol
from unittest import mock

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch.utils._python_dispatch import _disable_current_modes


class Part(Protocol):
    """A compiled forward or backward. It can be pickled, and must then be loaded."""

    def __call__(self, args: list[Any]) -> Any: ...
    def load(self) -> None: ...


class _Code(OutputCode):
    def __init__(self, part: Part) -> None:
        super().__init__()
        self.part = part
        self._boxed_call = True

    def __call__(self, inputs: Any) -> Any:
        return self.part(inputs)

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        self.part.load()

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        pass


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    """The ops of autograd's own formulas, which have no rules, in terms of ops that do."""
    table = core_aten_decompositions().items()
    return {op: definition for op, definition in table if "_backward" in op.name()}


def _saving_outside_tracing() -> AbstractContextManager[Any]:
    """AOTAutograd pickles an entry in its fake mode, where a GPU constant cannot be read."""
    save = _disable_current_modes()(AOTAutogradCache.save)
    return mock.patch.object(AOTAutogradCache, "save", staticmethod(save))


def compile_parts(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    compile_part: Callable[[torch.fx.GraphModule, bool], Part],
    cache_tag: str | None,
) -> Callable[..., Any]:
    """`compile_part` is told whether it has backward. Without a tag nothing is cached."""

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
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    settings = {
        "bundled_autograd_cache": True,
        "force_non_lazy_backward_lowering": True,
        "enable_autograd_cache": bool(cache_tag and config.enable_autograd_cache),
        "enable_remote_autograd_cache": False,
    }
    tag = f"{torch.compiler.config.cache_key_tag} {cache_tag}"
    tagged = torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
    with config.patch(settings), tagged, _saving_outside_tracing():
        return backend(module, inputs)


def mutated_inputs(count: int) -> list[int]:
    """Empty if AOTAutograd merged inputs that alias, for which it has guards of its own."""
    context = TracingContext.try_get()
    facts = context.fw_metadata.input_info if context and context.fw_metadata else []
    return [i for i, fact in enumerate(facts) if fact.mutates_data and len(facts) == count]
