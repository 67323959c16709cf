"""One measurement of one workload under one backend. Each runs in a fresh process."""

import copy
import statistics
import time
from collections import Counter

import torch
import torch_gcd
from support import oracle, suite

RUNS, STEPS = 5, 10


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


def steady_state(step):
    seconds_for(step, STEPS)
    torch.cuda.reset_peak_memory_stats()
    runs = [seconds_for(step, STEPS) for _ in range(RUNS)]
    peak = torch.cuda.max_memory_allocated()
    return {"step_ms": statistics.median(runs) * 1e3, "peak_mib": peak / 2**20} | launches_of(step)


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


@torch.no_grad()
def measure(workload, backend, thorough):
    model, x = suite.build(workload, "cuda")
    oracle.perturb(model)
    seconds_for(lambda: model(x))
    started = time.perf_counter()
    compiled = torch.compile(model, backend=backend)
    seconds_for(lambda: compiled(x))
    result = {"first_step": time.perf_counter() - started, "card": torch.cuda.get_device_name()}
    if backend == "gcd":
        result["stats"] = torch_gcd.stats()
    if thorough:
        result |= steady_state(lambda: compiled(x))
    if thorough and backend == "gcd":
        result |= agreement(compiled, model, x)
    return result
