"""backend="gcd_pre_dispatch_eager": records a graph as the direct route does, and replays it in
PyTorch op by op. If this is right and gcd is wrong, the fault is the compiler's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_gcd import _eager
from torch_gcd._backend import choose_device
from torch_gcd._direct import record
from torch_gcd._rules import Rules


def gcd_pre_dispatch_eager(
    module: torch.fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    device = choose_device(module) or torch.device("cpu")
    return record(module, inputs, device, Rules(), _eager.replay)
