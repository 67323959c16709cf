"""Inductor's place in torch.compile. `import torch` may import this, so it must not import Dynamo.

The torch.compiler.set_default_backend of later releases does import Dynamo, which takes seconds. It
also misses a call that names Inductor, as most libraries' calls do.
"""

import functools
import sys
from typing import Any

import torch

_replacement: str | None = None


def _new_backend(cls: type, *args: Any, **kwargs: Any) -> object:
    """AOTInductor's subclass stays, and so do the objects that PyTorch's other tools make."""
    is_for_compile = sys._getframe(1).f_globals is vars(torch)
    if _replacement and is_for_compile and cls is torch._TorchCompileInductorWrapper:
        return torch._TorchCompileWrapper(_replacement, *args, **kwargs)
    return object.__new__(cls)


def replace_inductor(backend: str) -> None:
    global _replacement
    _replacement = backend
    torch._TorchCompileInductorWrapper.__new__ = _new_backend  # type: ignore[assignment]


@functools.cache
def inductors_options() -> list[str]:
    from torch._inductor import list_options

    return list_options()
