"""What gcd adds to the key of AOTAutograd's cache."""

import functools
import hashlib
from pathlib import Path

import torch

from torch_gcd import _native
from torch_gcd._dynamo.nodes import example
from torch_gcd._graph.flags import math_flags
from torch_gcd._private.ops import is_custom_op
from torch_gcd._private.triton import launches_in


@functools.cache
def own_identity() -> str:
    """Of the daemon, and of the classes here, whose objects the cache holds."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _native.build + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _reads_float(node: torch.fx.Node) -> bool:
    """As against one that is worked out from sizes, or from another float."""
    sources = map(example, node.all_input_nodes)
    is_derived = any(isinstance(x, torch.SymInt | torch.SymFloat) for x in sources)
    return isinstance(example(node), torch.SymFloat) and not is_derived


def cache_tag(module: torch.fx.GraphModule, device: torch.device) -> str | None:
    """What AOTAutograd's key lacks. None if there is a custom op, whose definition it cannot
    cover, or a Triton kernel, which a graph names by a number of this process's. Nor does an entry
    keep the guard on a Python float whose value the trace has fixed."""
    if launches_in(module):
        return None
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    if any(is_custom_op(n.target) or _reads_float(n) for graph in graphs for n in graph.nodes):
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
