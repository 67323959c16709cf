"""One measurement of one workload under one backend. Each runs in a fresh process."""

import copy
import math
import statistics
import time
from collections import Counter
from typing import NamedTuple

import torch
import torch_gcd
from support import oracle, suite

RUNS, STEPS, LEAST_SECONDS = 5, 10, 1.0


class Setup(NamedTuple):
    backend: str
    dynamic: bool
    mode: str | None = None
    times_steps: bool = False
    checks: bool = False


def seconds_for(step, times=1):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(times):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / times


def launches_of(step):
    """Every kernel, copy and fill that one step puts on the GPU."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        seconds_for(step)
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    counts, microseconds = Counter(e.name for e in events), Counter()
    for event in events:
        microseconds[event.name] += event.device_time
    return {
        "launches": len(events),
        "kernel_ms": microseconds.total() / 1e3,
        "kernels": [
            [name[:100], counts[name], round(us, 1)] for name, us in microseconds.most_common()
        ],
    }


def bytes_kept_for_cuda_graphs():
    """What their private pools hold counts as free in PyTorch's figure for allocated memory."""
    segments = [s for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"])]
    return sum(s["total_size"] - s["allocated_size"] for s in segments)


def steady_state(step):
    seconds_for(step, STEPS)
    torch.cuda.reset_peak_memory_stats()
    runs = []
    while len(runs) < RUNS or sum(runs) * STEPS < LEAST_SECONDS:
        runs.append(seconds_for(step, STEPS))
    peak = torch.cuda.max_memory_allocated() + bytes_kept_for_cuda_graphs()
    return {
        "step_ms": statistics.median(runs) * 1e3,
        "peak_mib": peak / 2**20,
        "replays": torch_gcd.stats()["cudagraph_replays"],
    } | launches_of(step)


def agreement(compiled, model, x):
    got, eager = compiled(x), model(x)
    oracle.assert_informative(eager)
    exact = copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)
    error, allowed = oracle.errors(got, eager, exact)
    same = (got.dtype, got.shape, got.stride()) == (eager.dtype, eager.shape, eager.stride())
    return {
        "error": error,
        "eager_error": oracle.errors(eager, eager, exact)[0],
        "agrees": same and error <= allowed,
    }


def train_step(model, callee, inputs):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = callee(*inputs)[0]
    loss.backward()
    return loss.detach()


def loss_and_gradients(model, callee, inputs):
    return [train_step(model, callee, inputs), *(p.grad for p in model.parameters())]


def exact_gradients(model, inputs):
    """In float64. To fit in memory it goes in parts, unless batch norm ties them together."""
    model = copy.deepcopy(model).double()
    parts = 1 if any(isinstance(m, torch.nn.BatchNorm2d) for m in model.modules()) else 4
    pieces = ((x.double() if x.is_floating_point() else x).chunk(parts) for x in inputs)
    runs = [loss_and_gradients(model, model, part) for part in zip(*pieces, strict=True)]
    return [sum(terms) / parts for terms in zip(*runs, strict=True)]


def training_agreement(workload, dynamic):
    """Dropout is off here. The errors are those of the tensor that comes nearest to its limit."""
    model, inputs = suite.build_trainer(workload, "cuda", dropout=False)
    oracle.perturb(model)
    got = loss_and_gradients(
        model, torch.compile(model, backend="gcd", dynamic=dynamic or None), inputs
    )
    eager = loss_and_gradients(model, model, inputs)
    oracle.assert_informative(torch.stack([x.norm() for x in eager]))
    names, rows = ["loss", *dict(model.named_parameters())], []
    for name, a, b, exact in zip(names, got, eager, exact_gradients(model, inputs), strict=True):
        error, allowed = oracle.errors(a, b, exact, torch.bfloat16)
        same = (a.dtype, a.shape) == (b.dtype, b.shape) and bool(a.isfinite().all())
        rows.append(
            (error / allowed if same else math.inf, name, error, oracle.errors(b, b, exact)[0])
        )
    share, name, error, eager_error = max(rows)
    return {"error": error, "eager_error": eager_error, "agrees": share <= 1, "worst": name}


def time_workload(model, step, setup):
    seconds_for(lambda: step(model))
    started = time.perf_counter()
    compiled = torch.compile(
        model, backend=setup.backend, mode=setup.mode, dynamic=setup.dynamic or None
    )
    seconds_for(lambda: step(compiled))
    result = {"first_step": time.perf_counter() - started, "card": torch.cuda.get_device_name()}
    if setup.backend == "gcd":
        result["stats"] = torch_gcd.stats()
    return compiled, result | (steady_state(lambda: step(compiled)) if setup.times_steps else {})


@torch.no_grad()
def measure_inference(workload, setup):
    model, x = suite.build(workload, "cuda")
    compiled, result = time_workload(oracle.perturb(model), lambda callee: callee(x), setup)
    return result | (agreement(compiled, model, x) if setup.checks else {})


def measure_training(workload, setup):
    model, inputs = suite.build_trainer(workload, "cuda")
    oracle.perturb(model)
    _, result = time_workload(model, lambda callee: train_step(model, callee, inputs), setup)
    return result | (training_agreement(workload, setup.dynamic) if setup.checks else {})


def measure(workload, setup):
    return (measure_training if workload in suite.TRAINING else measure_inference)(workload, setup)
