"""The launches of Triton kernels that AOTAutograd gets wrong."""

from itertools import permutations
from typing import Any

import torch

from torch_gcd._dynamo.nodes import example, is_tensor
from torch_gcd._errors import GcdError
from torch_gcd._private.tensors import storage_of
from torch_gcd._private.triton import kernel_at, launches_in
from torch_gcd._triton.writes import written_parameters


def refuse_shared_arguments(module: torch.fx.GraphModule) -> None:
    """It gives each written argument a copy of its own, so no other would see the writes. One
    tensor as both source and target is how kernels work in place, and comes out right."""
    for node in launches_in(module):
        given: Any = node.kwargs
        written = written_parameters(kernel_at(given["kernel_idx"]))
        tensors = {name: example(x) for name, x in given["kwargs"].items() if is_tensor(x)}
        for (target, x), (other, y) in permutations(tensors.items(), 2):
            is_in_place = x is y and other not in written
            if target in written and storage_of(x) == storage_of(y) and not is_in_place:
                raise GcdError(
                    f"a Triton kernel writes to {target}, which shares memory with {other}"
                )
