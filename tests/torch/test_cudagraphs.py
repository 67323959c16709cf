"""CUDA graphs keep eager's semantics. The emulator bakes addresses in, as a GPU does."""

import copy
import gc
import threading
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import oracle, suite
from support.checks import DEVICE, Counting, rand, sweep
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_gcd import GcdWarning, _cudagraphs

ROUTES = ["direct", "aot"]
LARGE = (260, 256)  # float32 tensors of this shape are past the size that is copied


def graphed(function, dynamic=False, **options):
    options = {"cudagraphs": True} | options
    return torch.compile(function, backend="gcd", dynamic=dynamic, options=options)


def mlp():
    layers = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 8)
    return oracle.perturb(nn.Sequential(*layers).to(DEVICE, torch.float64))


def batch(rows=4):
    return rand(rows, 8, dtype=torch.float64)


def assert_same_gradients(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.fixture(autouse=True)
def unexpected_warnings_fail():
    with warnings.catch_warnings():
        warnings.simplefilter("error", GcdWarning)
        yield


@pytest.fixture
def workspaces(monkeypatch):
    """The bytes of each workspace that is alive."""
    alive = {}

    class Counted(_cudagraphs.Workspace):
        def __init__(self, device, size):
            super().__init__(device, size)
            alive[id(self)] = size

        def __del__(self):
            alive.pop(id(self))

    monkeypatch.setattr(_cudagraphs, "Workspace", Counted)
    return alive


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
    graphed(model)(x)
    torch.compiler.reset()
    counts, compiled = Counting(), torch.compile(model, backend="gcd", **arguments)
    for _ in range(5):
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
    for _ in range(4):
        compiled(x)
    assert counts["cudagraph_records"] == 0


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


# Moving addresses


def replace(model, kept):
    kept.append(model[2].weight)
    model[2].weight = nn.Parameter(torch.randn_like(model[2].weight))


def assign_data(model, kept):
    kept.append(model[2].weight.data)
    model[2].weight.data = torch.randn_like(model[2].weight)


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
        for _ in range(4):
            compiled(rand(4, 8).requires_grad_()).square().sum().backward()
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


# Steps that cannot be captured


def test_an_opaque_step_runs_between_two_graphs():
    def function(x):
        y = x.softmax(1)
        return y.sort(1).values.softmax(0) + y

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


# Growth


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


@pytest.mark.gpu
@torch.no_grad()
def test_recordings_are_capped_in_bytes(workspaces):
    compiled = graphed(lambda x: (x @ x.T).sum(0), dynamic=True)
    for rows in range(4096, 4104):  # each has a temporary of 64 MiB
        x = rand(rows, 8)
        for _ in range(3):
            torch.testing.assert_close(compiled(x), x.sum(0) @ x.T, rtol=1e-3, atol=1e-2)
    first, *later = (size for size in workspaces.values() if size > 2**25)
    assert 2**26 <= first <= sum(later) <= 2**28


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


# Company


def in_threads(count, work):
    errors = []

    def guarded(number):
        try:
            work(number)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded, args=(n,)) for n in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


@pytest.mark.parametrize("own_streams", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_thirty_two_threads(own_streams):
    model = mlp().requires_grad_(False)
    # With dynamic=False each call patches Dynamo's settings, and threads would leave them patched.
    counts, compiled = Counting(), graphed(model, dynamic=None)
    inputs = [[batch() for _ in range(12)] for _ in range(32)]
    wanted = [[model(x) for x in row] for row in inputs]
    compiled(inputs[0][0]).cpu()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()) if own_streams else nullcontext():
            torch.testing.assert_close([compiled(x) for x in inputs[number]], wanted[number])

    in_threads(32, work)
    assert counts["cudagraph_replays"] > 0
    assert counts["cudagraph_skips"] == 0


def pin():
    torch.randn(int(torch.randint(1, 1 << 20, ()))).pin_memory().to(DEVICE, non_blocking=True)


def watch():
    """As NCCL's watchdog does."""
    event = torch.cuda.Event()
    event.record()
    event.query()


def empty_cache():
    torch.empty(1 << 24, device=DEVICE)
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("chore", [pin, watch, empty_cache, torch.cuda.synchronize])
def test_another_thread_works_during_captures(chore):
    model, x, kept = mlp().requires_grad_(False), batch(), []
    counts, compiled = Counting(), graphed(model, cudagraph_rerecord_limit=1000)
    compiled(x)
    finished = threading.Event()

    def work(number):
        while number and not finished.is_set():
            chore()
        try:
            for _ in range(0 if number else 100):
                assign_data(model, kept)
                torch.testing.assert_close(compiled(x), model(x))
        finally:
            finished.set()

    in_threads(2, work)
    assert (counts["cudagraph_records"], counts["cudagraph_skips"]) == (100, 0)


@pytest.mark.gpu
@torch.no_grad()
def test_a_call_inside_the_users_own_capture():
    model, x, stream = mlp(), batch(), torch.cuda.Stream()
    compiled, graph = graphed(model), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(4):
            compiled(x)
    counts = Counting()
    with torch.cuda.graph(graph, stream=stream):
        result = compiled(x)
    assert counts["cudagraph_records"] == counts["cudagraph_replays"] == 0
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(result, model(x))
