"""What the CUDA driver does and the emulator cannot show."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.checks import Counting, leaf, rand
from support.flags import matmul_flag
from torch_gcd._run.runner import Runner

pytestmark = pytest.mark.gpu


def test_a_cached_backward_starts_on_a_thread_without_a_context():
    def run():
        torch.compiler.reset()
        x.grad = None
        loss = torch.compile(lambda x: x.sin().sum(), backend="gcd")(x)
        incoming = torch.ones_like(loss)

        def backward():
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward(incoming)

        thread = threading.Thread(target=backward)
        thread.start()
        thread.join()
        torch.testing.assert_close(x.grad, x.cos())

    x = leaf(100)
    run()
    counts = Counting()
    run()
    assert (counts["hits"], counts["misses"]) == (1, 0)


def test_backward_is_loaded_with_forward_and_nothing_synchronises():
    """A later load, or a wait for the device, could deadlock with a collective."""
    x, incoming = leaf(64, 33), rand(64, 33, dtype=torch.float64)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        y = torch.compile(lambda x: (x * 1.25).softmax(1), backend="gcd")(x)
        counts = Counting()
        torch.autograd.grad(y, x, incoming)
    assert counts["load_seconds"] == counts["hits"] == counts["misses"] == 0
    calls = " ".join(e.name for e in sorted(profile.events(), key=lambda e: e.time_range.start))
    before, launch, _ = calls.rpartition("cuLaunchKernel")  # the profiler synchronises at its end
    assert launch and "Synchronize" not in before


def compiled_and_warm(function, *args):
    """With recordings of its own, and ready to be captured."""
    compiled = torch.compile(function, backend="gcd", mode="reduce-overhead")
    for _ in range(4):
        compiled(*args)
    torch.cuda.synchronize()
    return compiled


def drop_compiled_code():
    torch.compiler.reset()
    gc.collect()


@pytest.mark.parametrize("on_another_thread", [False, True])
@torch.no_grad()
def test_a_function_is_freed_during_the_users_capture(on_another_thread):
    x, graph = rand(4, 8, 8, 8), torch.cuda.CUDAGraph()
    compiled_and_warm(lambda x: torch.conv2d(x.sin(), x).cos(), x)
    held = [item for item in gc.get_objects() if type(item) is Runner]
    runners = list(map(weakref.ref, held))
    drop_compiled_code()

    def free():
        held.clear()
        gc.collect()

    with torch.cuda.graph(graph):
        y = x + 1
        if on_another_thread:
            thread = threading.Thread(target=free)
            thread.start()
            thread.join()
        free()
    graph.replay()
    assert torch.equal(y, x + 1) and any(runner() is None for runner in runners)


@torch.no_grad()
def test_the_users_graph_outlives_the_function():
    def function(x):
        return ((x * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)).sin() @ x).softmax(1)

    x, graph = rand(4, 4), torch.cuda.CUDAGraph()
    compiled = compiled_and_warm(function, x)
    with torch.cuda.graph(graph):
        y = compiled(x)
    del compiled
    drop_compiled_code()
    compiled_and_warm(lambda x: x.cos().cumsum(0), x)
    litter = [torch.full_like(x, torch.nan) for _ in range(100)]
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, function(x))
    assert all(tensor.isnan().all() for tensor in litter)


@pytest.mark.parametrize(
    ("name", "value", "dtype"),
    [
        ("allow_bf16_reduced_precision_reduction", (False, False), torch.bfloat16),
        ("allow_fp16_reduced_precision_reduction", (False, False), torch.float16),
    ],
)
def test_a_product_is_not_split_if_that_is_forbidden(name, value, dtype):
    def splits():
        compiled(a, b)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            product = compiled(a, b)
            torch.cuda.synchronize()
        torch.testing.assert_close(product, (a.double() @ b.double()).to(dtype), rtol=0.02, atol=2)
        return any("splitk" in event.name.lower() for event in profile.events())

    a, b = rand(16, 1 << 16, dtype=dtype), rand(1 << 16, 16, dtype=dtype)
    compiled = torch.compile(lambda a, b: a @ b, backend="gcd")
    assert splits()
    with matmul_flag(name, value):
        assert not splits()


@pytest.mark.parametrize("sizes", [(1024, 4096, 1024), (33, 4099, 65)])
def test_fp16_accumulation_is_used_only_while_it_is_allowed(sizes):
    def error(function):
        return (function(x, w, bias) - exact).square().mean().sqrt()

    m, k, n = sizes
    x, w, bias = (rand(*shape, dtype=torch.float16) for shape in ((m, k), (n, k), (n,)))
    exact = F.linear(x.double(), w.double(), bias.double())
    compiled = torch.compile(lambda *args: F.linear(*args), backend="gcd")
    before = error(compiled)
    with matmul_flag("allow_fp16_accumulation", True):
        assert 1.5 * before < error(compiled) < 0.01 * exact.std()
    assert error(compiled) == before
