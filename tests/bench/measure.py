"""One side of one workload. Each is measured in a fresh process."""

import math
import statistics
import time
from collections import Counter

import torch
import torch_gcd
from report import PEERS
from support import oracle

RUNS, STEPS, LEAST_SECONDS = 5, 10, 0.5
LEAST_WARM_UP_RUNS, MOST_WARM_UP_RUNS = 2, 10

SIDES = {
    "eager": {"backend": "eager"},
    "gcd": {"backend": "gcd"},
    "gcd-tuned": {"backend": "gcd", "mode": "max-autotune"},
    "gcd-plain": {"backend": "gcd", "options": {"cudagraphs": False}},
    "gcd-graphs": {"backend": "gcd", "options": {"cudagraphs": True}},
    **{mode: {"backend": "inductor", "mode": mode} for mode in PEERS},
}


def _synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds_for(step, times=1):
    _synchronize()
    started = time.perf_counter()
    for _ in range(times):
        step()
    _synchronize()
    return (time.perf_counter() - started) / times


def union_length(intervals):
    total, covered = 0, -math.inf
    for start, end in sorted(intervals):
        total += max(end - max(start, covered), 0)
        covered = max(covered, end)
    return total


def launches_of(step, times=1):
    """Every kernel, copy and fill that a step puts on the GPU. They may overlap, so the GPU is
    busy for the union of their intervals."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, acc_events=False) as profile:
        seconds_for(step, times)
    events = [
        event
        for event in profile.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]
    counts, microseconds = Counter(event.name() for event in events), Counter()
    for event in events:
        microseconds[event.name()] += event.duration_ns() / 1e3 / times
    return {
        "launches": round(len(events) / times),
        "kernel_ms": union_length((e.start_ns(), e.end_ns()) for e in events) / 1e6 / times,
        "kernels": [
            [name[:100], counts[name] / times, round(us, 1)]
            for name, us in microseconds.most_common()
        ],
    }


def bytes_kept_for_cuda_graphs():
    """What their private pools hold counts as free in PyTorch's figure for allocated memory."""
    segments = [s for s in torch.cuda.memory_snapshot() if any(s["segment_pool_id"])]
    return sum(s["total_size"] - s["allocated_size"] for s in segments)


class Measurement:
    def __init__(self, workload, side, dynamic):
        self.workload, self.side, self.dynamic = workload, side, dynamic

    def _compile(self, workload):
        dynamic = self.dynamic or workload.dynamic or None
        return torch.compile(workload.model, dynamic=dynamic, **SIDES[self.side])

    def _stats(self):
        return {"stats": torch_gcd.stats()} if SIDES[self.side]["backend"] == "gcd" else {}

    def start(self):
        """The first step. The model has already run once uncompiled."""
        started = time.perf_counter()
        self.compiled = self._compile(self.workload)
        self.step = self.workload.stepper(self.compiled)
        seconds_for(self.step)
        result = {"first_step": time.perf_counter() - started} | self._stats()
        self.workload.model.zero_grad()
        torch.cuda.empty_cache()  # others may be starting on this GPU
        return result

    def _run(self):
        self.workload.rewind()
        return seconds_for(self.step, STEPS)

    def _warm_up(self):
        """Until a run records no CUDA graph."""
        for run in range(1, MOST_WARM_UP_RUNS + 1):
            records = torch_gcd.stats()["cudagraph_records"]
            self._run()
            if run >= LEAST_WARM_UP_RUNS and torch_gcd.stats()["cudagraph_records"] == records:
                return

    def _host_seconds(self):
        """Until a step returns, on an idle GPU."""
        _synchronize()
        started = time.perf_counter()
        self.step()
        return time.perf_counter() - started

    def steps(self):
        has_gpu, runs = torch.cuda.is_available(), []
        self._warm_up()
        if has_gpu:
            torch.cuda.reset_peak_memory_stats()
        while len(runs) < RUNS or sum(runs) * STEPS < LEAST_SECONDS:
            runs.append(self._run())
        self.workload.rewind()
        result = self._stats() | {
            "step_ms": statistics.median(runs) * 1e3,
            "host_ms": statistics.median(self._host_seconds() for _ in range(RUNS)) * 1e3,
        }
        if not has_gpu:
            return result
        peak = torch.cuda.max_memory_allocated() + bytes_kept_for_cuda_graphs()
        self.workload.rewind()
        result |= launches_of(self.step, STEPS)
        return result | {"peak_mib": peak / 2**20, "busy": result["kernel_ms"] / result["step_ms"]}

    def check(self):
        """After the timed steps, so that it sees whatever they ran: a CUDA graph, for one. The
        errors are those of the tensor that comes nearest to its limit."""
        workload, compiled = self.workload, self.compiled
        if build := getattr(workload, "without_dropout", None):
            workload = build()
            compiled = self._compile(workload)
            seconds_for(workload.stepper(compiled), STEPS)
        got, eager = workload.results(compiled), workload.results(workload.model)
        oracle.assert_informative(torch.stack([x.double().norm() for x in eager.values()]))
        assert got.keys() == eager.keys(), f"only one side gives {got.keys() ^ eager.keys()}"
        exact, rows = workload.exact_results(), []
        for name, (a, b) in ((name, (got[name], eager[name])) for name in eager):
            same = (a.dtype, a.shape) == (b.dtype, b.shape)
            same = same and oracle.strides_of(a) == oracle.strides_of(b)
            same = same and bool(a.isfinite().all())
            share = (
                oracle.share_of_limit(a, b, exact[name], workload.narrowest) if same else math.inf
            )
            rows.append((share, name, *(oracle.errors(x, b, exact[name])[0] for x in (a, b))))
        share, name, error, eager_error = max(rows)
        return {
            "agrees": share <= workload.slack,
            "share_of_limit": share,
            "worst": name,
            "error": error,
            "eager_error": eager_error,
        }
