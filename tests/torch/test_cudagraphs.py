"""CUDA graphs keep eager's semantics. The emulator bakes addresses in, as a GPU does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import oracle, suite
from support.checks import DEVICE, Counting, rand, sweep
from support.cudagraphs import (
    LARGE,
    ROUTES,
    WARNINGS_FAIL,
    assert_same_gradients,
    batch,
    graphed,
    mlp,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

pytestmark = WARNINGS_FAIL


# The choice


@pytest.mark.parametrize(
    ("arguments", "replays"),
    [
        ({}, True),
        ({"options": {"cudagraphs": False}}, False),
        ({"mode": "reduce-overhead"}, True),
        ({"mode": "max-autotune-no-cudagraphs"}, False),
    ],
)
@torch.no_grad()
def test_the_choice_causes_no_recompile(arguments, replays):
    model, x = mlp(), batch()
    graphed(model, max_autotune="autotune" in arguments.get("mode", ""))(x)
    torch.compiler.reset()
    counts, compiled = Counting(), torch.compile(model, backend="gcd", **arguments)
    for _ in range(20):  # on a busy GPU the default takes that long to decide
        torch.testing.assert_close(compiled(x), model(x))
    assert (counts["cudagraph_replays"] > 0) == replays
    assert (counts["hits"], counts["misses"]) == (1, 0)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_one_launch_is_replayed_only_if_that_is_forced(mode):
    counts, compiled, x = Counting(), torch.compile(torch.sin, backend="gcd", mode=mode), rand(8)
    for _ in range(5):
        torch.testing.assert_close(compiled(x), x.sin())
    assert (counts["cudagraph_replays"] > 0) == bool(mode)


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_environment_sets_the_default(setting, monkeypatch):
    monkeypatch.setenv("GCD_CUDAGRAPHS", setting)
    counts, compiled, x = Counting(), torch.compile(torch.sin, backend="gcd"), rand(8)
    for _ in range(5):
        torch.testing.assert_close(compiled(x), x.sin())
    assert (counts["cudagraph_replays"] > 0) == (setting == "1")


@pytest.mark.gpu
@torch.no_grad()
def test_by_default_a_step_that_keeps_the_gpu_busy_is_not_recorded():
    counts, x = Counting(), rand(4096, 4096) / 64
    compiled = torch.compile(lambda x: ((x @ x).tanh() @ x).tanh() @ x, backend="gcd")
    for turn in range(40):
        compiled(x)
        if turn % 8 < 4:
            torch.cuda.synchronize()
    assert counts["cudagraph_records"] == 0


@pytest.mark.parametrize("keeps_logits", [False, True])
@torch.no_grad()
def test_by_default_a_decoding_step_is_one_graph(keeps_logits):
    """Its caches stay, its token moves, and its 4 MiB of logits are the caller's."""

    def decode(token, caches, position):
        x = table[token]
        for cache in caches:
            cache.index_copy_(1, position, x[:, None])
            x = cache.sum(1).tanh()
        position += 1
        return x @ table.T

    def state():
        return [rand(16, 24, 2) * 0 for _ in range(3)], torch.zeros(1, device=DEVICE).long()

    table, ours, theirs, kept = rand(1 << 16, 2), state(), state(), []
    compiled = torch.compile(decode, backend="gcd", options={"cudagraph_rerecord_limit": 0})
    calls = []
    for turn in range(24):
        token, counts = torch.full((16,), turn, device=DEVICE), Counting()
        logits = compiled(token, *ours)
        torch.testing.assert_close(logits, decode(token, *theirs))
        kept.append((token, logits if keeps_logits else None))
        calls.append((counts["cudagraph_records"], counts["cudagraph_replays"]))
    # The allocator decides when the logits get a new address. The fifth recording copies them.
    assert set(calls[11:]) <= {(1, 0), (0, 1)} and 1 <= calls.count((1, 0)) <= 5


@pytest.mark.parametrize(
    "options", [{"cudagraphs": "yes"}, {"cudagraph_rerecord_limit": -1}], ids=str
)
def test_a_bad_option_is_named(options):
    with pytest.raises(Exception, match=next(iter(options))):
        graphed(torch.sin, **options)(rand(4))


# Ownership


@pytest.mark.parametrize("shape", [(4, 8), LARGE], ids=["small", "large"])
def test_ten_calls_keep_their_outputs(shape):
    def function(x):
        y = x.softmax(0)
        return y, y[1:], y.sum(1)

    counts, compiled = Counting(), graphed(function, cudagraph_rerecord_limit=0)
    x, kept = rand(*shape), []
    for _ in range(10):
        kept.append((compiled(x.normal_()), function(x)))
    for got, wanted in kept:
        torch.testing.assert_close(got, wanted)
    assert len({got[0].data_ptr() for got, _ in kept}) == 10
    assert counts["cudagraph_replays"] >= 3


def accumulate(callee, x):
    callee(x).sum().backward()
    callee(x * 2).square().sum().backward()


def two_forwards_then_two_backwards(callee, x):
    first, second = callee(x).square().sum(), callee(x + 1).square().sum()
    first.backward()
    second.backward()


def retain(callee, x):
    loss = callee(x).square().sum()
    loss.backward(retain_graph=True)
    callee(x - 1)
    loss.backward()


def recompute(callee, x):
    checkpoint(callee, x, use_reentrant=False).square().sum().backward()


def offload(callee, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone(), lambda t: t.clone()):
        callee(x).square().sum().backward()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "step", [accumulate, two_forwards_then_two_backwards, retain, recompute, offload]
)
def test_training_is_as_in_eager(step, route):
    model = mlp()
    twin, counts, compiled = copy.deepcopy(model), Counting(), graphed(model, route=route)
    for _ in range(24):
        x = batch()
        step(compiled, x)
        step(twin, x)
        assert_same_gradients(model, twin)
    assert counts["cudagraph_replays"] > 0


@pytest.mark.parametrize("route", ROUTES)
def test_backward_is_replayed_too(route):
    model, replays = mlp(), 0
    compiled = graphed(model, route=route)
    for _ in range(12):
        model.zero_grad()
        loss, counts = compiled(batch()).square().sum(), Counting()
        loss.backward()
        replays += counts["cudagraph_replays"]
    assert replays > 0


@pytest.mark.parametrize("name", list(sweep([(name,) for name in suite.WORKLOADS], 8)))
def test_calls_one_to_five_give_the_same_bits(name):
    counts, runs = Counting(), []
    with suite.miniature(name, DEVICE) as (model, inputs):
        compiled = graphed(oracle.perturb(model))
        for _ in range(5):
            torch.manual_seed(1)
            model.zero_grad()
            result = compiled(*inputs)[0]
            if result.requires_grad:
                result.backward()
            runs.append((result, [p.grad for p in model.parameters()]))
    for result, gradients in runs[1:]:
        assert torch.equal(result, runs[0][0])
        torch.testing.assert_close(gradients, runs[0][1])  # some are added atomically
    assert counts["cudagraph_records"] > 0


def test_a_replay_draws_new_numbers():
    counts, compiled, x = Counting(), graphed(lambda x: F.dropout(x, 0.5)), rand(256)
    masks = {tuple((compiled(x) == 0).tolist()) for _ in range(8)}
    assert len(masks) == 8
    assert counts["cudagraph_replays"] > 0


def test_a_float_that_changes_is_not_baked_in():
    compiled, x = graphed(lambda x, scale: x * scale, dynamic=True), rand(8)
    for scale in (0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.5):
        torch.testing.assert_close(compiled(x, scale), x * scale)


# Steps that cannot be captured


def test_an_opaque_step_runs_between_two_graphs():
    def function(x):
        y = x.softmax(1)
        return y.cummin(1).values.softmax(0) + y

    counts, compiled, kept = Counting(), graphed(function), []
    for _ in range(20):
        x, before = rand(6, 8), Counting()
        kept.append((compiled(x), function(x)))
    torch.testing.assert_close(*zip(*kept, strict=True))
    assert before["cudagraph_records"] + before["cudagraph_replays"] == 2
    assert counts["opaque_steps"] == 1


@pytest.mark.gpu
@torch.no_grad()
def test_library_steps_are_captured_and_outlive_an_emptied_cache():
    def function(x, w):
        y = F.conv2d(x, w, padding=1)
        return y, F.scaled_dot_product_attention(y.tanh(), y.sin(), y.cos())

    compiled, w, kept = graphed(function), rand(4, 4, 3, 3, dtype=torch.float16) / 6, []
    plain = torch.compile(lambda *a: function(*a), backend="gcd", options={"cudagraphs": False})
    for _ in range(8):
        x, before = rand(2, 4, 16, 64, dtype=torch.float16), Counting()
        kept.append((compiled(x, w), plain(x, w)))
        torch.cuda.empty_cache()
        kept[-1] += (torch.full((1 << 18,), 7.0, device=DEVICE),)
    for got, wanted, bystander in kept:
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
        assert bool((bystander == 7).all())
    assert (before["cudagraph_records"], before["cudagraph_replays"]) == (0, 1)


@pytest.mark.gpu
@torch.no_grad()
def test_a_recording_does_not_freeze_cudnns_settings():
    compiled, x, w = graphed(lambda x, w: F.conv2d(x, w)), rand(8, 64, 16, 16), rand(64, 64, 3, 3)
    for allow_tf32 in (True, False, True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow_tf32):
            for _ in range(4):
                assert torch.equal(compiled(x, w), F.conv2d(x, w))


@pytest.mark.gpu
@torch.no_grad()
def test_attention_with_dropout_draws_new_numbers():
    x = rand(1, 2, 16, 64, dtype=torch.float16)
    compiled = graphed(lambda x: F.scaled_dot_product_attention(x, x.sin(), x, dropout_p=0.5) + 1)
    assert len({compiled(x).float().sum().item() for _ in range(6)}) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("step", [accumulate, two_forwards_then_two_backwards, recompute, offload])
@pytest.mark.parametrize("dropout", [0, 0.25])
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_attention_is_captured_in_training(kernel, dropout, step):
    def function(x):
        for _ in range(2):
            x = F.scaled_dot_product_attention(x.sin(), x.cos(), x.tanh(), dropout_p=dropout)
        return x.float() * 2

    compiled = graphed(function)
    plain = torch.compile(lambda x: function(x), backend="gcd", options={"cudagraphs": False})
    counts = Counting()
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        for turn in range(12):
            x, gradients = rand(2, 4, 64, 64, dtype=torch.float16), []
            for callee in (compiled, plain):
                torch.manual_seed(turn)
                step(callee, given := x.clone().requires_grad_())
                gradients.append(given.grad)
            torch.testing.assert_close(*gradients, rtol=2e-3, atol=2e-3)
        before = Counting()
        loss = compiled(given).sum()
        forward = before["cudagraph_records"] + before["cudagraph_replays"]
        loss.backward()
        backward = before["cudagraph_records"] + before["cudagraph_replays"] - forward
    assert counts["cudagraph_replays"] > 0 and counts["cudagraph_skips"] == 0
    assert (forward == 1) == (not dropout)
    assert backward == 1 or (dropout and kernel == "EFFICIENT_ATTENTION")
