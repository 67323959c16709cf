"""Steps in where Dynamo has a frame to compile, before it traces anything.

This much is used with every release of PyTorch. The rest of restoring is not.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any

from torch._dynamo import convert_frame
from torch._dynamo.exc import BackendCompilerFailed

from torch_gcd import _stats


@dataclass
class Frame:
    """A call of a Python function for which Dynamo has no compiled code."""

    code: CodeType
    globals: dict[str, Any]
    locals: dict[str, Any]
    choices: dict[str, Any]  # the `mode` and `options` of torch.compile
    buckets: tuple[int, int] | None  # under DDP, the sizes by which Dynamo cuts the graph
    arguments: dict[str, Any]  # all that Dynamo passes, by name
    original: Callable[[], Any]

    def trace(self) -> Any:
        """Does what Dynamo would have done."""
        _stats.add("frames_traced")
        return self.original()


def backend_failure(name: str, error: Exception) -> Exception:
    """What Dynamo raises if the backend of that name does."""
    return BackendCompilerFailed(SimpleNamespace(__name__=name), error, None)


def _unwrap(compiler: Any) -> tuple[Any, dict[str, Any], tuple[int, int] | None]:
    buckets = None
    if hasattr(splitter := getattr(compiler, "__self__", None), "bucket_bytes_cap"):
        assert splitter
        buckets = splitter.bucket_bytes_cap, splitter.first_bucket_cap
        compiler = splitter.backend_compile_fn
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    return getattr(compiler, "compiler_fn", compiler), getattr(compiler, "kwargs", {}), buckets


def intercept_frames(backend: Callable[..., Any], compile_frame: Callable[[Frame], Any]) -> None:
    """Frames of other backends pass untouched."""
    original = getattr(convert_frame, "_compile", lambda: None)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def intercept(*args: Any, **kwargs: Any) -> Any:
        named = signature.bind(*args, **kwargs).arguments
        chosen, choices, buckets = _unwrap(named["compiler_fn"])
        if chosen is not backend:
            return original(*args, **kwargs)
        trace = functools.partial(original, *args, **kwargs)
        scopes = named["globals"], named["locals"]
        return compile_frame(Frame(named["code"], *scopes, choices, buckets, named, trace))

    if {"code", "globals", "locals", "compiler_fn"} <= signature.parameters.keys():
        convert_frame._compile = intercept
