"""What gcd adds to the key of AOTAutograd's cache."""

import functools
import hashlib
from pathlib import Path

import torch

from torch_gcd import _native
from torch_gcd._graph.flags import math_flags
from torch_gcd._private.ops import OpOverload, OpOverloadPacket
from torch_gcd._private.triton import launches_in

_PYTORCHS_NAMESPACES = ("aten", "prim", "prims", "_c10d_functional")


@functools.cache
def own_identity() -> str:
    """Of the daemon, and of the classes here, whose objects the cache holds."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _native.build + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def cache_tag(module: torch.fx.GraphModule, device: torch.device) -> str | None:
    """What AOTAutograd's key lacks. None if there is a custom op, whose definition it cannot
    cover, or a Triton kernel, which a graph names by a number of this process's."""
    if launches_in(module):
        return None
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    for target in (node.target for graph in graphs for node in graph.nodes):
        is_op = isinstance(target, OpOverload | OpOverloadPacket)
        if is_op and str(target).partition(".")[0] not in _PYTORCHS_NAMESPACES:
            return None
    autocast = [
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
    ]
    cuda = torch.backends.cuda
    kernels = [
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        torch.backends.cudnn.enabled,
    ]
    return f"gcd {own_identity()} {math_flags(device)} {autocast} {kernels}"
