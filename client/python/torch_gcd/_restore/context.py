"""A frame's *context*: all that its trace depends on, and that is known before the trace."""

import functools
import os
import sys
from typing import Any

import torch

from torch_gcd import _daemon
from torch_gcd._aot.cache import own_identity
from torch_gcd._graph.flags import math_flags
from torch_gcd._private.frames import Frame
from torch_gcd._private.restore.state import settings
from torch_gcd._restore.code import digest, digest_code, title_of
from torch_gcd._restore.describe import Describer, name_of
from torch_gcd._settings import named_target

Context = dict[str, bytes]  # a digest for each thing, under a name that a user would know

_PACKAGE_RECORDS = (".dist-info", ".egg-info", ".egg-link")
_VARIABLES_OF_KERNELS = ("TORCH_ALLOW_", "TORCH_BLAS_", "TORCH_CUDNN_")


def subject_of(frame: Frame) -> bytes:
    """Tells frames apart, and outlasts an edit. Many models share the function that wraps them."""
    kinds = sorted((name, name_of(type(value))) for name, value in frame.locals.items())
    return digest((frame.globals.get("__name__"), title_of(frame.code), kinds))


@functools.lru_cache(maxsize=256)
def _records_in(folder: str, modified: int) -> list[str]:
    return sorted(name for name in os.listdir(folder) if name.endswith(_PACKAGE_RECORDS))


def _packages() -> list[str]:
    """The name of a package's record has its version."""
    found = []
    for folder in sys.path:
        try:
            found += _records_in(folder or ".", os.stat(folder or ".").st_mtime_ns)
        except (OSError, TypeError):
            continue
    return found


def _gpu() -> Any:
    if not torch.cuda.is_available():
        return None
    number = torch.cuda.current_device()
    return number, torch.cuda.get_device_name(number), torch.cuda.get_device_capability(number)


def _choice_of_kernels() -> Any:
    backends, cuda = torch.backends, torch.backends.cuda
    einsum = backends.opt_einsum
    return (
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        (backends.cudnn.enabled, backends.cudnn.deterministic, backends.mkldnn.enabled),
        (einsum.is_available(), einsum.enabled, einsum.strategy),
        sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES_OF_KERNELS)),
        math_flags(torch.device("cuda")),
    )


def context_of(frame: Frame) -> Context:
    autocast = [
        (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")
    ]
    whole = {
        "Python": (sys.version, sys.flags.optimize),
        "PyTorch": (torch.__version__, torch.version.git_version),
        "gcd": own_identity(),
        "the daemon's table of ops": _daemon.op_table(),
        "the set of installed packages": _packages(),
        "the target": (named_target(), _gpu()),
        title_of(frame.code): (digest_code(frame.code), getattr(frame.code, "co_linetable", None)),
        "the mode or the options": Describer().exactly(frame.choices),
        "the size of DDP's buckets": frame.buckets,
        "the grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": (autocast, torch.is_autocast_cache_enabled()),
        "a setting of torch.backends": _choice_of_kernels(),
    }
    describe = Describer().roughly
    whole |= {name: describe(value) for name, value in settings(frame).items()}
    return {name: digest(value) for name, value in whole.items()}


def difference(saved: Context, context: Context) -> str:
    name = next((name for name in context if saved.get(name) != context[name]), "gcd")
    return f"{name} has changed"
