"""PyTorch's global settings that change how a graph computes, as lines of its text."""

import functools
from collections.abc import Container

import torch

from torch_gcd._graph.graph import DTYPES, FLOAT8
from torch_gcd._graph.trees import leaves
from torch_gcd._private.dynamo import guard_fp16_accumulation, memory_budget
from torch_gcd._private.modes import outside_tracing

_ATTENTION_KERNELS = (
    torch.backends.cuda.cudnn_sdp_enabled,
    torch.backends.cuda.flash_sdp_enabled,
    torch.backends.cuda.mem_efficient_sdp_enabled,
)


def _of_products() -> list[str]:
    matmul = torch.backends.cuda.matmul
    f16 = matmul.allow_fp16_reduced_precision_reduction
    bf16 = matmul.allow_bf16_reduced_precision_reduction
    holds = {
        "allow tf32": matmul.fp32_precision == "tf32",
        "allow reduced_precision_sums": f16 and bf16,
        "allow reduced_precision_f16_sums": f16 and not bf16,
        "allow reduced_precision_bf16_sums": bf16 and not f16,
        "allow f16_accumulation": matmul.allow_fp16_accumulation,
        "require no_f16_split_k": not matmul.allow_fp16_reduced_precision_reduction_split_k,
        "require no_bf16_split_k": not matmul.allow_bf16_reduced_precision_reduction_split_k,
    }
    return [line for line in holds if holds[line]]


def allows_any_attention() -> bool:
    return all(is_allowed() for is_allowed in _ATTENTION_KERNELS)


def math_flags(device: torch.device) -> list[str]:
    lines = _of_products() if device.type == "cuda" else []
    if not allows_any_attention():
        lines.append("require library_attention")
    if torch.are_deterministic_algorithms_enabled():
        lines.append("require determinism")
    return [*lines, f"default {DTYPES[torch.get_default_dtype()]}"]


@functools.cache
def _saturates_e4m3() -> bool:
    """PyTorch does from release 2.12."""
    with outside_tracing():
        return torch.tensor(1e3, dtype=torch.float32, device="cpu").to(FLOAT8[0]).item() == 448


def float8_lines(dtypes: Container[torch.dtype]) -> list[str]:
    return ["require saturating_e4m3"] if FLOAT8[0] in dtypes and _saturates_e4m3() else []


def budget_lines() -> list[str]:
    budget = memory_budget()
    return [f"save {min(round(budget * 100), 99)} percent"] if budget < 1 else []


def guard_math_flags(graph: torch.fx.Graph) -> None:
    """Dynamo compiles again when any of these settings changes, but for one."""
    examples = leaves([node.meta.get("example_value") for node in graph.nodes])
    if any(isinstance(x, torch.Tensor) and x.dtype == torch.float16 for x in examples):
        guard_fp16_accumulation()
