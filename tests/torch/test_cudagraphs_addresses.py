"""CUDA graphs whose inputs move in memory."""

import copy
from contextlib import nullcontext

import pytest
import torch
from support.checks import DEVICE, Counting, rand
from support.cudagraphs import (
    LARGE,
    ROUTES,
    WARNINGS_FAIL,
    assert_same_gradients,
    assign_data,
    batch,
    graphed,
    mlp,
)
from torch import nn
from torch_gcd import GcdWarning

pytestmark = WARNINGS_FAIL


def replace(model, kept):
    kept.append(model[2].weight)
    model[2].weight = nn.Parameter(torch.randn_like(model[2].weight))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("move", [replace, assign_data])
@pytest.mark.parametrize("limit", [0, 2])
@torch.no_grad()
def test_a_parameter_that_keeps_moving_ends_the_graphs(move, limit, route):
    model, x, kept = mlp(), batch(), []
    counts, compiled = Counting(), graphed(model, cudagraph_rerecord_limit=limit, route=route)
    for turn in range(limit + 4):
        ends = turn == limit + 1
        warning = pytest.warns(GcdWarning, match=r"static input keeps moving \(.*2\.weight\)")
        before = Counting()
        with warning if ends else nullcontext():
            for _ in range(4):
                torch.testing.assert_close(compiled(x), model(x))
        assert (before["cudagraph_records"] > 0) == (turn <= limit)
        assert (before["cudagraph_replays"] > 0) == (turn <= limit)
        move(model, kept)
    assert counts["cudagraph_skips"] == 1


@pytest.mark.parametrize("is_marked", [False, True], ids=["buffer", "marked"])
def test_other_static_inputs_are_never_copied(is_marked):
    holder, x, kept = nn.Module(), rand(8), []
    compiled = graphed(lambda x: x * holder.scale, cudagraph_rerecord_limit=0)
    with pytest.warns(GcdWarning, match=r"static input keeps moving \(.*scale"):
        for _ in range(2):
            kept.append(rand(8))
            if is_marked:
                holder.scale = kept[-1]
                torch._dynamo.mark_static_address(holder.scale, guard=False)
            else:
                holder.register_buffer("scale", kept[-1])
            for _ in range(4):
                torch.testing.assert_close(compiled(x), x * holder.scale)
            kept[-1] = kept[-1].data  # a tensor that stayed alive would count as another module's


@torch.no_grad()
def test_the_limit_is_each_functions_own():
    model, x, kept = mlp(), batch(), []
    counts, steady = Counting(), graphed(lambda x: x.sin(), cudagraph_rerecord_limit=0)
    restless = graphed(model, cudagraph_rerecord_limit=0)
    with pytest.warns(GcdWarning):
        for _ in range(3):
            restless(x)
            assign_data(model, kept)
    before = Counting()
    for _ in range(5):
        steady(x)
    assert before["cudagraph_replays"] > 0
    assert counts["cudagraph_skips"] == 1


@torch.no_grad()
def test_a_long_quiet_run_forgives_a_move():
    model, x, kept = mlp(), batch(), []
    counts, compiled = Counting(), graphed(model, cudagraph_rerecord_limit=1)
    for _ in range(3):
        for _ in range(110):
            compiled(x)
        assign_data(model, kept)
    assert counts["cudagraph_skips"] == 0


def test_another_graphs_output_that_keeps_moving_ends_the_graphs():
    producer = graphed(lambda x: x + 1)
    consumer = graphed(lambda hidden: hidden.sum(0), cudagraph_rerecord_limit=1)
    counts, x, kept = Counting(), rand(*LARGE, dtype=torch.int32), []
    with pytest.warns(GcdWarning, match=r"an input keeps moving \(hidden\)") as caught:
        for _ in range(12):
            kept.append(producer(x.add_(1)))
            assert torch.equal(consumer(kept[-1]), (x + 1).sum(0))
    assert len(caught) == counts["cudagraph_skips"] == 1


@pytest.mark.parametrize("part", [lambda w, n: w.t(), lambda w, n: w[n % 8]], ids=["all", "row"])
@torch.no_grad()
def test_a_view_of_a_parameter_is_no_moving_weight(part):
    weight, inputs = nn.Parameter(rand(8, 8)), [rand(8) for _ in range(16)]
    counts, compiled = Counting(), graphed(lambda x, w: x * w, cudagraph_rerecord_limit=0)
    for n, x in enumerate(inputs):
        assert torch.equal(compiled(x, part(weight, n)), x * part(weight, n))
    assert counts["cudagraph_replays"] > 8


@torch.no_grad()
def test_modules_that_share_a_parameter_settle():
    shared, *own = (nn.Parameter(rand(8)) for _ in range(5))
    counts, compiled = Counting(), graphed(lambda x, a, b: x * a + b, cudagraph_rerecord_limit=4)
    for x, weight in zip([rand(8) for _ in range(40)], own * 10, strict=True):
        torch.testing.assert_close(compiled(x, weight, shared), x * weight + shared)
    assert counts["cudagraph_replays"] > 24


def test_the_limit_holds_where_only_backward_is_recorded():
    model, kept = nn.Sequential(nn.Identity(), nn.Identity(), nn.Linear(8, 8)).to(DEVICE), []
    compiled = graphed(lambda x: model(x).tanh(), cudagraphs="auto", cudagraph_rerecord_limit=0)
    with pytest.warns(GcdWarning, match="static input keeps moving"):
        for _ in range(8):
            compiled(rand(4, 8).requires_grad_()).square().sum().backward()
            assert model[2].bias.grad.isfinite().all()  # it waits, so that the call can be timed
            assign_data(model, kept)


def test_a_small_input_that_keeps_moving_is_copied():
    counts, compiled = Counting(), graphed(lambda x: x.sin(), cudagraph_rerecord_limit=0)
    for x in [rand(9)[n % 2 * 4 :][:5] for n in range(12)]:
        torch.testing.assert_close(compiled(x), x.sin())
    assert counts["cudagraph_records"] <= 3


@pytest.mark.parametrize("route", ROUTES)
def test_one_block_serves_many_modules(route):
    blocks = nn.ModuleList(mlp() for _ in range(10))
    twins, counts = copy.deepcopy(blocks), Counting()
    compiled = graphed(lambda block, x: block(x) + x, cudagraph_rerecord_limit=0, route=route)
    for _ in range(4):
        ours = theirs = batch().requires_grad_()
        for block, twin in zip(blocks, twins, strict=True):
            ours, theirs = compiled(block, ours), twin(theirs) + theirs
        (ours.square().sum() + theirs.square().sum()).backward()
        assert_same_gradients(blocks, twins)
    assert counts["direct"] + counts["via_aot"] == 1
    assert counts["cudagraph_records"] >= 20


@torch.no_grad()
def test_many_modules_are_replayed_in_turn():
    blocks, x = [mlp() for _ in range(10)], batch()
    compiled = graphed(lambda block, x: block(x), cudagraph_rerecord_limit=0)
    for _ in range(4):
        counts = Counting()
        for block in blocks:
            torch.testing.assert_close(compiled(block, x), block(x))
    assert counts["cudagraph_replays"] >= 8


@pytest.mark.parametrize("route", ROUTES)
def test_a_cache_is_updated_once_for_each_call(route):
    def decode(cache, position, x):
        cache.index_add_(0, position, x)
        position += 1
        return cache.sum(0)

    counts, compiled = Counting(), graphed(decode, route=route)
    states = [(rand(12, 8) * 0, torch.zeros(1, dtype=torch.int64, device=DEVICE)) for _ in range(2)]
    for _ in range(10):
        x = rand(1, 8)
        torch.testing.assert_close(compiled(*states[0], x), decode(*states[1], x))
        torch.testing.assert_close(*states)
    assert counts["cudagraph_replays"] > 0
