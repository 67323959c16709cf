"""What the CUDA driver does and the emulator cannot show."""

import threading

import pytest
import torch
from support.checks import Counting, leaf, rand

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
