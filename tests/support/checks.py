"""Compiles a function and holds everything about its results against eager's."""

import copy
import zlib

import pytest
import torch
import torch_gcd
from torch.utils._pytree import tree_leaves, tree_map

from support import oracle

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def rand(*shape, dtype=torch.float32):
    if dtype == torch.bool:
        return torch.rand(shape, device=DEVICE) < 0.5
    if not dtype.is_floating_point:
        return torch.randint(
            0 if dtype == torch.uint8 else -9, 10, shape, dtype=dtype, device=DEVICE
        )
    return torch.randn(shape, device=DEVICE).to(dtype)


def leaf(*shape, dtype=torch.float64):
    return rand(*shape, dtype=dtype).requires_grad_()


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def sweep(cases, one_in, kind_of=lambda *case: None):
    """Parameters of which a fixed slice runs by default, and the rest under --full. The slice has
    at least one case of each kind that `kind_of` names."""
    named = {"-".join(str(part).removeprefix("torch.") for part in case): case for case in cases}
    draws = {name: zlib.crc32(name.encode()) % one_in for name in named}
    luckiest = {kind_of(*named[name]): name for name in sorted(named, key=draws.get, reverse=True)}
    luckiest.pop(None, None)
    for name, case in named.items():
        chosen = draws[name] == 0 or name in luckiest.values()
        yield pytest.param(*case, id=name, marks=() if chosen else pytest.mark.full)


def copies(args, widen=False):
    """New tensors with the same strides, offsets and sharing of memory."""
    storages = {}

    def duplicate(x):
        if not isinstance(x, torch.Tensor):
            return x
        key = x.untyped_storage()._cdata
        if key not in storages:
            whole = x.detach().as_strided(
                [x.untyped_storage().nbytes() // x.element_size()], [1], 0
            )
            storages[key] = whole.to(
                torch.float64 if widen and x.is_floating_point() else x.dtype, copy=True
            )
        twin = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
        return twin.detach().requires_grad_(x.requires_grad)

    return tree_map(duplicate, args)


def sharing(values):
    keys = [x.untyped_storage()._cdata for x in values if isinstance(x, torch.Tensor)]
    return [keys.index(key) for key in keys]


def compare(compiled, function, *args, narrowest=None, strides=True):
    """Outputs, their strides and aliasing, and what becomes of the inputs."""
    widened = (
        copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    )
    runs = []
    for callee, widen in ((compiled, False), (function, False), (widened, True)):
        given = copies(args, widen)
        runs.append(tree_leaves((callee(*given), given)))
    assert sharing(runs[0]) == sharing(runs[1]), "memory is shared otherwise"
    for got, eager, exact in zip(*runs, strict=True):
        if not isinstance(eager, torch.Tensor):
            assert type(got) is type(eager) and got == eager
            continue
        oracle.assert_values_agree(got, eager, exact, narrowest)
        assert not strides or oracle.strides_of(got) == oracle.strides_of(eager), (
            "the strides differ"
        )
        assert got.is_inference() == eager.is_inference()
    return runs[1]


class Counting:
    """How torch_gcd.stats() has changed since this was made."""

    def __init__(self):
        self.before = torch_gcd.stats()

    def __getitem__(self, name):
        return torch_gcd.stats()[name] - self.before[name]


def check(function, *args, route="direct", opaque=0, dynamic=False, **comparison):
    """`opaque` is the number of opaque steps expected, or None for any."""
    counts = Counting()
    options = {"route": route}
    compiled = torch.compile(
        function, backend="gcd", fullgraph=True, dynamic=dynamic, options=options
    )
    with torch.no_grad():
        results = compare(compiled, function, *args, **comparison)
    assert counts["direct"] + counts["via_aot"] >= 1
    assert opaque is None or counts["opaque_steps"] == opaque
    return results
