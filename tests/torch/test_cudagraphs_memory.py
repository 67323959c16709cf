"""The memory that CUDA graphs hold stays bounded, and goes with their function."""

import gc
import itertools

import pytest
import torch
from support.checks import DEVICE, Counting, rand
from support.cudagraphs import ROUTES, WARNINGS_FAIL, batch, graphed, mlp
from torch import nn
from torch_gcd import GcdWarning
from torch_gcd._backend import gcd
from torch_gcd._run import runner as runners

pytestmark = WARNINGS_FAIL


@pytest.fixture
def workspaces(monkeypatch):
    """The bytes of each workspace that is alive."""
    alive = {}
    gc.collect()  # earlier tests' functions would share theirs

    class Counted(runners.Workspace):
        def __init__(self, device, size):
            super().__init__(device, size)
            alive[id(self)] = size

        def __del__(self):
            alive.pop(id(self))

    monkeypatch.setattr(runners, "Workspace", Counted)
    return alive


@torch.no_grad()
def test_a_thousand_shapes_leave_memory_flat(workspaces):
    compiled, x = graphed(lambda x: x.sin(), dynamic=True), rand(1002, 2)
    for rows in range(2, 1002):
        for _ in range(2):
            torch.testing.assert_close(compiled(x[:rows]), x[:rows].sin())
        if rows == 100:
            early, later = dict(workspaces), Counting()
    assert early and workspaces == early
    assert later["cudagraph_records"] == 0


@torch.no_grad()
def test_recordings_are_capped_in_number():
    weights, x = [nn.Parameter(rand(8)) for _ in range(1100)], rand(8)
    counts, compiled = Counting(), graphed(lambda x, w: x * w, cudagraph_rerecord_limit=0)
    with pytest.warns(GcdWarning, match="too many sets of addresses"):
        for weight in weights:
            assert torch.equal(compiled(x, weight), x * weight)
    assert counts["cudagraph_records"] == 1024


@torch.no_grad()
def test_all_sizes_and_functions_share_the_largest_workspace(workspaces):
    functions = [lambda x: (x @ x.T).sum(0), lambda x: (x @ x.T).amax(0)]
    compiled = [graphed(f, dynamic=True, cudagraph_rerecord_limit=0) for f in functions]
    inputs = [rand(rows, 8) for rows in range(512, 520)]  # each has a temporary of 1 MiB
    for _ in range(4):
        counts = Counting()
        for x, (ours, eager) in itertools.product(inputs, zip(compiled, functions, strict=True)):
            for _ in range(2):
                torch.testing.assert_close(ours(x), eager(x), rtol=1e-3, atol=1e-2)
    assert len([size for size in workspaces.values() if size >= 2**20]) == 1
    assert counts["cudagraph_replays"] >= 24


@torch.no_grad()
def test_a_large_workspace_goes_with_the_function_that_needed_it(workspaces):
    def replay(function, x):
        for _ in range(4):
            torch.testing.assert_close(function(x), (x @ x.T).amax(0))

    def backend(graph, inputs):
        return made.append(gcd(graph, inputs, mode="reduce-overhead")) or made[-1]

    made, small, large = [], rand(8, 2), rand(2200, 2)
    for x in (small, large):
        replay(torch.compile(lambda x: (x @ x.T).amax(0), backend=backend, dynamic=False), x)
    assert max(workspaces.values()) > 2**24
    torch.compiler.reset()
    made.pop()
    gc.collect()
    assert max(workspaces.values(), default=0) < 2**24
    counts = Counting()
    replay(lambda x: made[0](x)[0], small)
    assert counts["cudagraph_records"] > 0


@pytest.mark.sanitized(False)
def test_backward_is_divided_so_that_gradients_take_the_memory_of_saved_tensors():
    def function(weights):
        return sum((w[:, :1] @ w[:1]).mul(w).sin().sum() for w in weights)

    weights = [rand(1024, 1024).requires_grad_() for _ in range(8)]
    compiled, wanted = graphed(function), torch.autograd.grad(function(weights), weights)
    for _ in range(2):
        loss, counts = compiled(weights), Counting()
        torch.testing.assert_close(torch.autograd.grad(loss, weights), wanted, rtol=1e-3, atol=1e-2)
    assert counts["cudagraph_records"] > 1


@pytest.mark.parametrize("count", [3, pytest.param(100, marks=pytest.mark.full)])
def test_recordings_are_freed_with_their_function(count, workspaces):
    def use_one():
        compiled = graphed(mlp())
        for _ in range(4):
            compiled(batch()).sum().backward()
        assert workspaces

    allocated = []
    for _ in range(count):
        use_one()
        torch.compiler.reset()
        gc.collect()
        assert not workspaces
        torch.cuda.empty_cache()
        allocated.append(torch.cuda.memory_reserved() if DEVICE.type == "cuda" else 0)
    assert allocated[-1] == allocated[1]


def deep(x, weights):
    """It saves float64 and bool tensors, and returns one that it saves too."""
    for weight in weights:
        last = (x @ weight).tanh()
        x = last * (last.sum(0) > 0) + last
    return x.sum(), last


@pytest.mark.parametrize("route", ROUTES)
def test_saved_tensors_that_share_an_allocation_stay_apart(route):
    x, weights = batch(5), [batch(8).requires_grad_() for _ in range(12)]
    compiled, counts = graphed(deep, route=route), Counting()
    for turn in range(6):
        calls = [(compiled(x * scale, weights), deep(x * scale, weights)) for scale in (1, turn)]
        for (loss, last), (wanted, _) in calls:
            assert last.untyped_storage().nbytes() == last.nbytes
            theirs = torch.autograd.grad(wanted, weights)
            for retain in (True, False):
                ours = torch.autograd.grad(loss, weights, retain_graph=retain or route == "aot")
                torch.testing.assert_close(ours, theirs)
    assert counts["cudagraph_replays"]


def test_a_hook_gets_saved_tensors_that_own_their_memory():
    x, weights, spare = batch(5), [batch(8).requires_grad_() for _ in range(12)], []

    def pack(saved):
        spare.append(saved.untyped_storage().nbytes() - saved.nbytes)
        return saved

    compiled, counts = graphed(deep), Counting()
    for _ in range(4):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            compiled(x, weights)
    assert counts["cudagraph_records"] and len(spare) > 4 * 24 and not any(spare)
