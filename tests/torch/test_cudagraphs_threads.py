"""CUDA graphs beside other threads, and inside the user's own capture."""

import sys
import threading
import time
from contextlib import nullcontext

import pytest
import torch
from support.checks import DEVICE, Counting
from support.cudagraphs import WARNINGS_FAIL, assign_data, batch, graphed, mlp

pytestmark = WARNINGS_FAIL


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
    assert counts["cudagraph_skips"] == 0
    assert counts["cudagraph_records"] == 100 or chore is torch.cuda.synchronize


@torch.no_grad()
def test_nothing_is_captured_while_another_thread_synchronizes():
    def synchronize():
        gate.acquire()

    gate, x = threading.Lock(), batch()
    counts, compiled = Counting(), graphed(mlp())
    with gate:
        (thread := threading.Thread(target=synchronize)).start()
        while sys._current_frames()[thread.ident].f_code is not synchronize.__code__:
            time.sleep(0.01)
        results = [compiled(x) for _ in range(5)]
        assert counts["cudagraph_records"] == 0
    thread.join()
    assert torch.equal(compiled(x), results[0])
    assert (counts["cudagraph_records"], counts["cudagraph_skips"]) == (1, 0)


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
