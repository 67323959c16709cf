"""The state of PyTorch that a trace or a recording depends on, and that no source reaches."""

import abc
from typing import Any

import torch
import torch._functorch.config
import torch.fx.experimental._config
from torch._dynamo import config, convert_frame, utils
from torch._dynamo.cache_size import exceeds_recompile_limit, is_recompilation
from torch._dynamo.guards import normalize_range_iter, tuple_iterator_len
from torch.utils._device import DeviceContext

from torch_gcd._private.frames import Frame
from torch_gcd._private.modes import is_in_dual_level

_CONFIGS = (config, torch.compiler.config, torch._functorch.config, torch.fx.experimental._config)
_ONLY_FOR_LOGS = {"base_dir", "debug_dir_root", "job_id", "log_file_name", "repro_after"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STATIC = "_dynamo_static_input_type"

PYTREE_TYPES = torch.utils._pytree.SUPPORTED_NODES
# Where the recorder finds the functions that a graph's own call in turn.
NAMESPACES = (
    torch,
    torch.nn.functional,
    torch.functional,
    torch._tensor,
    torch._C._nn,
    torch._VF,
    torch.linalg,
    torch.special,
    torch.fft,
    torch.nn._reduction,
    torch.nn.modules.utils,
)


def _redefined_ops() -> list[str]:
    """A kernel for a device would not matter: the recorder runs none."""
    keys = ("Composite", "Autograd", "Autocast")
    names = (name.split("/") for name in torch.library._impls)
    return [op for space, op, key in names if space == "aten" and (not key or key.startswith(keys))]


def _is_at_limit(frame: Frame) -> bool:
    size, number = frame.arguments["cache_size"], frame.arguments["compile_id"]
    is_forbidden = config.error_on_recompile and is_recompilation(size)
    return is_forbidden or exceeds_recompile_limit(size, number)[0]


def _is_in_mode() -> bool:
    """But for the one of set_default_device()."""
    kinds = set(map(type, torch.overrides._get_current_function_mode_stack()))
    return bool(kinds - {DeviceContext} or torch._C._len_torch_dispatch_stack())


def _is_in_transform() -> bool:
    return bool(torch._C._functorch.peek_interpreter_stack()) or is_in_dual_level()


def obstacle(frame: Frame) -> str | None:
    """Why the frame can be neither restored nor saved."""
    given, hooks = frame.arguments, frame.arguments["hooks"]
    is_observed = hooks.guard_filter_fn or hooks.guard_export_fn or convert_frame._bytecode_hooks
    obstacles = {
        "it is being exported": given["export"] or given.get("package"),
        "compiled autograd made it": given["compile_id"].compiled_autograd_id is not None,
        "Dynamo has a hook on guards or bytecode": is_observed,
        "the ranks trace together": config.enable_compiler_collectives,
        "it has reached Dynamo's limit on recompiles": _is_at_limit(frame),
        "a mode of PyTorch is active": _is_in_mode(),
        "a function transform is active": _is_in_transform(),
        "an annotation of FX is active": torch.fx.traceback.current_meta.get("custom"),
        "torch.library has redefined an op of ATen": _redefined_ops(),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def settings(frame: Frame) -> dict[str, Any]:
    """Each under a name that a user would know."""
    hooks = vars(torch.nn.modules.module)
    found = {
        "fullgraph": (frame.arguments["one_graph"], utils._get_error_on_graph_break()),
        "PyTorch's global state": torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        "the default device": torch.utils._device.CURRENT_DEVICE,
        "the order of attention kernels": torch._C._get_sdp_priority_order(),
        "Inductor's freezing": utils.is_parameter_freezing(),
        "a global hook on modules": [len(hooks[f"_global{name}"]) for name in _HOOKS],
    }
    for module in _CONFIGS:
        current = (n for n, entry in module._config.items() if not getattr(entry, "deprecated", 0))
        names = (name for name in current if name not in _ONLY_FOR_LOGS)
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in names}
    return found


def hook_counts(module: torch.nn.Module) -> list[int]:
    return [len(vars(module).get(name, ())) for name in _HOOKS]


def virtual_subclasses(kind: abc.ABCMeta) -> list[Any]:
    return [reference() for reference in abc._get_dump(kind)[0]]  # type: ignore[attr-defined]


def position_of(iterator: Any) -> Any:
    is_tuples = isinstance(iterator, type(iter(())))
    return tuple_iterator_len(iterator) if is_tuples else normalize_range_iter(iterator)


def hidden_traits(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Its dispatch keys, whether Dynamo holds it by address, and marks such as mark_dynamic's."""
    attributes = vars(tensor)
    marks = {name: x for name, x in attributes.items() if "dynamo" in name and name != _STATIC}
    names = sorted(attributes.keys() - {_STATIC})
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    return keys, attributes.get(_STATIC) == "guarded", names, marks


def mark_static(tensor: torch.Tensor) -> None:
    """As a trace does to parameters and buffers. CUDA graphs read it."""
    vars(tensor).setdefault(_STATIC, "unguarded")


def qualified_name(function: Any) -> str:
    return torch.fx.node._get_qualified_name(function)
