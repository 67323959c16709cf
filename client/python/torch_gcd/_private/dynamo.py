"""What Dynamo puts in its graphs, and what it knows of the frame that is being compiled."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource
from torch._dynamo.symbolic_convert import tls
from torch._functorch import predispatch
from torch._functorch.autograd_function import autograd_function_apply
from torch._guards import CompileContext, TracingContext
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.flex_attention import flex_attention
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._higher_order_ops.wrap import tag_activation_checkpoint

__all__ = ["RestartAnalysis"]

PYTORCHS_FILES = f"{Path(torch.__file__).parent}/"

# Calls in Dynamo's graphs that give no tensor, and whose whole effect the recorder sees.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
ENTER_INFERENCE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE = torch.autograd.grad_mode._exit_inference_mode
HARMLESS_CALLS = (torch._C._log_api_usage_once, torch._check, torch._assert)

# Dynamo leaves these in the graph, though it has taken their answers for constants.
QUERIES = (
    torch.cuda.get_device_capability,
    torch.backends.cuda.is_flash_attention_available,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_math_sdp_enabled,
)

# What a call of vmap becomes, with the change that each makes to the depth.
VMAP_CALLS = {
    predispatch.lazy_load_decompositions: 0,
    predispatch._vmap_increment_nesting: 1,
    predispatch._add_batch_dim: 0,
    predispatch._remove_batch_dim: 0,
    predispatch._vmap_decrement_nesting: -1,
}

# Dynamo's own functions around an autograd.Function that it does not look into.
HIDING_FUNCTIONS = (
    "trampoline_autograd_apply",
    "fn_with_prim_types",
    "redistribute_fn_with_prim_types",
    "to_local_fn_with_prim_types",
)

FLEX_ATTENTION = flex_attention
CHECKPOINT = tag_activation_checkpoint
APPLY_FUNCTION = autograd_function_apply
NESTED_REGION = invoke_subgraph
COND = cond_op


def contexts_of(checkpointed: torch.fx.GraphModule) -> Callable[[], Any] | None:
    """The `context_fn` of a selective checkpoint."""
    contexts: Callable[[], Any] | None = checkpointed.meta.get("_checkpoint_context_fn")
    return contexts


def memory_budget() -> float:
    budget = float(torch._functorch.config.activation_memory_budget)
    if not 0 <= budget <= 1:
        raise ValueError(f"gcd: activation_memory_budget must be from 0 to 1, not {budget}")
    return budget


def name_of_input(placeholder: torch.fx.Node) -> str:
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", placeholder.name)
    return re.sub(r"^L\['(\w+)'\]", r"\1", re.sub(r"\._\w+\['(\w+)'\]", r".\1", str(name)))


def traced_from(node: torch.fx.Node) -> str:
    """The name of the node in Dynamo's graph that one of AOTAutograd's comes from."""
    stack = node.meta.get("source_fn_stack")
    return str(stack[-1][0]) if stack else ""


def name_of_frame() -> str:
    """Such as "forward (model.py:12), graph 0/1"."""
    context = TracingContext.try_get()
    if not (context and context.traced_code):
        return "a graph"
    own = (code for code in context.traced_code if not code.co_filename.startswith(PYTORCHS_FILES))
    code = next(own, context.traced_code[0])
    place = f"{Path(code.co_filename).name}:{code.co_firstlineno}"
    return f"{code.co_name} ({place}), graph {CompileContext.current_compile_id()}"


def modules_of_frame() -> list[torch.nn.Module]:
    """Those among the locals of the frame that is being compiled."""
    translator = getattr(tls, "current_tx", None)
    given = translator.f_locals.values() if translator else ()
    return [getattr(x, "_orig_mod", x) for x in given if isinstance(x, torch.nn.Module)]


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_orig_mod") or hasattr(function, "_torchdynamo_orig_callable")


def aot_eager(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    return torch._dynamo.lookup_backend("aot_eager")(module, list(inputs))


def guard_fp16_accumulation() -> None:
    """Makes the frame that is being compiled depend on the flag's present value."""
    if translator := getattr(tls, "current_tx", None):
        bindings = AttrSource(translator.import_source("torch"), "_C")
        flag = CallFunctionNoArgsSource(AttrSource(bindings, "_get_cublas_allow_fp16_accumulation"))
        install_guard(flag.make_guard(GuardBuilder.EQUALS_MATCH))


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo watches every call that a compiled function makes after a graph break. On the CPU
    that includes the calls of a backward."""
    return cast("Callable[..., Any]", torch._dynamo.disable(function))
