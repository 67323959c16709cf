"""Holds a compiled function's gradients against eager's autograd."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support import oracle
from support.checks import Counting, copies


def _incoming(output, seed):
    """Numbers that every float dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(output.shape, generator=generator).bfloat16().to(output)


def differentiate(callee, args, parameters=(), used=None):
    """The outputs, the arguments as they are left, and the gradients of all that requires one.

    `used` lists the outputs that get a gradient, if not all do.
    """
    wanted = [x for x in (*tree_leaves(args), *parameters) if getattr(x, "requires_grad", False)]
    outputs = tree_leaves(callee(*args))
    ends = [
        (y, _incoming(y, i))
        for i, y in enumerate(outputs)
        if getattr(y, "requires_grad", False) and (used is None or i in used)
    ]
    assert ends and wanted
    roots, incoming = zip(*ends, strict=True)
    return [
        *outputs,
        *tree_leaves(args),
        *torch.autograd.grad(roots, wanted, incoming, allow_unused=True),
    ]


def assert_all_agree(got, eager, exact, narrowest=None):
    for position, (a, b, c) in enumerate(zip(got, eager, exact, strict=True)):
        try:
            if not isinstance(b, torch.Tensor):
                assert a is None if b is None else a == b
            elif a is None:
                raise AssertionError("None, where eager gives a tensor")
            elif b.dtype == torch.float64 and not narrowest:
                torch.testing.assert_close(a, b, rtol=1e-9, atol=1e-11, equal_nan=True)
            else:
                oracle.assert_values_agree(a, b, c, narrowest)
            assert not isinstance(b, torch.Tensor) or a.requires_grad == b.requires_grad
        except AssertionError as error:
            error.add_note(f"in result {position} of {len(got)}")
            raise


def three_runs(compiled, function, args, used=None):
    """gcd's, eager's and float64's. A module's parameters and buffers count too."""
    is_module = isinstance(function, torch.nn.Module)
    twins = [copy.deepcopy(function) for _ in range(2)] if is_module else [function] * 2
    if is_module:
        twins[1].double()
    runs = []
    for callee, owner, widen in (
        (compiled, function, False),
        (twins[0], twins[0], False),
        (twins[1], twins[1], True),
    ):
        parameters, buffers = (owner.parameters(), owner.buffers()) if is_module else ((), ())
        runs.append(
            [
                *differentiate(callee, copies(args, widen), parameters, used),
                *(b.clone() for b in buffers),
            ]
        )
    return runs


def compare_gradients(compiled, function, *args, used=None, narrowest=None):
    """Returns eager's results."""
    runs = three_runs(compiled, function, args, used)
    assert_all_agree(*runs, narrowest)
    return runs[1]


def whole(function, route="direct", dynamic=False):
    """Compiled as one graph."""
    return torch.compile(
        function, backend="gcd", fullgraph=True, dynamic=dynamic, options={"route": route}
    )


each_way = pytest.mark.parametrize(
    "how",
    [
        pytest.param({}, id="static"),
        pytest.param({"dynamic": True}, id="dynamic"),
        pytest.param({"route": "aot"}, id="aot", marks=pytest.mark.full),
    ],
)


def check_gradients(function, *args, route="direct", dynamic=False, **comparison):
    counts = Counting()
    results = compare_gradients(whole(function, route, dynamic), function, *args, **comparison)
    assert counts["direct"] + counts["via_aot"] >= 1
    assert route != "direct" or counts["opaque_steps"] == 0
    return results


def direct(function):
    return torch.compile(function, backend="gcd", options={"route": "direct"})


def same_as_eager(script, function, route="direct"):
    """`script` is given the function, and returns whatever is to be compared."""
    results = []
    for callee in (torch.compile(function, backend="gcd", options={"route": route}), function):
        torch.manual_seed(0)
        results.append(script(callee))
    torch.testing.assert_close(*results)
    return results[0]


def saved_by(callee, *args):
    """What a call saves, leaving out its arguments."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        callee(*args)
    return [x for x in saved if not any(x is arg for arg in args)]
