"""Times gcd beside Inductor's fastest mode on a GPU. docs/performance.md explains the method."""

# ruff: noqa: E402

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

# Measurements are forked from this process, so it must never start CUDA. Importing these
# packages does, and transformers imports whichever it finds, so they are hidden until the fork.
sys.modules.update(dict.fromkeys(["diffusers", "peft", "torchao"]))
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", GCD_STRICT="1", GCD_DEFAULT="0")
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import classic
import current
import host_bound
import report
import torch
import torch._inductor.compile_fx
import torch_gcd._backend
from attention import measure_attention
from children import FORK, Child, call_together, in_child
from exports import measure_exports
from measure import SIDES, Measurement, seconds_for
from patterns import measure_patterns
from service import graph_of, measure_daemon
from support import programs, suite

SUITES = {
    "classic": classic.WORKLOADS,
    "current": current.WORKLOADS,
    "decoders": current.DECODERS,
    "host-bound": host_bound.WORKLOADS,
}
WORKLOADS = {name: build for members in SUITES.values() for name, build in members.items()}
OTHER_PARTS = ["kernels", "attention", "export", "daemon"]
BUILDING, IN_EAGER = FORK.Lock(), FORK.Semaphore(3)
CORES = len(os.sched_getaffinity(0))


@contextmanager
def empty_caches(kept_for_peer=None):
    with tempfile.TemporaryDirectory() as directory:
        site = programs.Site(directory, programs.installed_dir() / "bin")
        try:
            yield site.settings | {
                "TORCHINDUCTOR_CACHE_DIR": f"{kept_for_peer or directory}/inductor",
                "TRITON_CACHE_DIR": f"{kept_for_peer or directory}/triton",
            }
        finally:
            site.close()


def prepare(name, side, options, company=1):
    for hidden in [name for name, module in sys.modules.items() if module is None]:
        del sys.modules[hidden]
    if company > 1:
        least = 4 if side == "max-autotune" else 1  # it compiles many times as many kernels
        torch._inductor.config.compile_threads = max(CORES // company, least)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.zeros(1, device=device)
    with BUILDING:  # a model takes several times its size until it is built
        workload = WORKLOADS[name](device, options.small)
        torch.cuda.empty_cache()
    with IN_EAGER:
        seconds_for(workload.stepper(workload.model))
        workload.model.zero_grad()
        if device == "cuda":  # or eager's would count towards a side that needs none
            torch._C._cuda_clearCublasWorkspaces()
        if company > 1:
            torch.cuda.empty_cache()
    gc.collect()  # or what the imports have left may fall due in any side's first step
    return Measurement(workload, side, options.dynamic)


def time_steps(jobs, options, settings):
    """Yields each job with its result. Those that compile together may not fit in the GPU's memory
    together, so one that runs out is tried again alone."""
    children = [Child(settings, partial(prepare, *job, options, len(jobs))) for job in jobs]
    crowded_out = []
    try:
        call_together(children, "start", options.limit)
        for job, child in zip(jobs, children, strict=True):
            child.call("steps", options.limit)
            if job[1].startswith("gcd") and not options.no_check:
                child.call("check", options.limit)
            child.close()
            if len(jobs) > 1 and "out of memory" in child.result.get("failure", ""):
                crowded_out.append(job)
            yield job, child.result
    finally:
        for child in children:
            child.close()
    for job in crowded_out:
        yield from time_steps([job], options, settings)


def time_restarts(jobs, options, settings):
    """Yields each job with the result of a later process, which finds the caches warm. They build
    their models together, and then each starts alone."""
    children = [Child(settings, partial(prepare, *job, options, len(jobs))) for job in jobs]
    call_together(children, "build", options.limit)
    for job, child in zip(jobs, children, strict=True):
        child.call("start", options.limit)
        if job[1] == "gcd":
            child.call("steps", options.limit)
        child.close()
        yield job, child.result


def time_starts(name, sides, options):
    """Each start has the machine to itself."""

    def start(settings, side):
        child = Child(settings, partial(prepare, name, side, options))
        child.call("start", options.limit)
        child.close()
        print(name, side, report.progress(child.result), file=sys.stderr)
        return child.result

    runs, colds = (
        {side: [] for side in ("eager", "gcd", "default") if side in ["eager", *sides]},
        [],
    )
    with empty_caches() as settings:
        for turn in range(1 + options.starts):
            for side, results in runs.items():
                if not any("failure" in result for result in results):
                    results.append(start(settings, side))
            if turn and "gcd" in runs:
                with empty_caches() as fresh:
                    colds.append(start(fresh, "gcd"))
    floor = statistics.median(run["first_step"] for run in runs.pop("eager"))
    return {"floor": floor} | {
        side: report.summarise(results, colds if side == "gcd" else [], floor)
        for side, results in runs.items()
        if not any("failure" in result for result in results)
    }


def run_daemon():
    with empty_caches() as settings, tempfile.TemporaryDirectory() as directory:
        os.environ.update(settings)
        with FORK.Pool(min(CORES, 8), maxtasksperchild=1) as pool:
            graphs = dict(zip(suite.WORKLOADS, pool.map(graph_of, suite.WORKLOADS, 1), strict=True))
        return in_child({}, measure_daemon, graphs, directory)


def measure_all(options, results):
    """Fills in `results`, and yields whenever they have grown."""
    jobs = [(name, side) for name, sides in options.workloads.items() for side in sides]
    again = [job for job in jobs if options.restarts and job[1] in ("gcd", "default")]
    with empty_caches(options.peer_cache) as settings:
        settings["GCD_RESTORE"] = str(int(options.restarts))
        for part, measure, its in (("steps", time_steps, jobs), ("restarts", time_restarts, again)):
            for first in range(0, len(its), options.jobs):
                for (name, side), result in measure(its[first:][: options.jobs], options, settings):
                    print(name, side, report.progress(result), file=sys.stderr)
                    results[part].setdefault(name, {})[side] = result
                    yield
    for name, sides in options.workloads.items() if options.starts else ():
        results["starts"][name] = time_starts(name, sides, options)
        yield
    if "kernels" in options.parts:
        backends = ["eager", "gcd"] + (["inductor"] if "default" in options.sides else [])
        with empty_caches() as settings:
            results["kernels"] = in_child(settings, measure_patterns, backends)
        yield
    if "attention" in options.parts:
        with empty_caches(options.peer_cache) as settings:
            yield from measure_attention(results.setdefault("attention", {}), settings, options)
    if "export" in options.parts:
        with empty_caches() as settings:
            yield from measure_exports(results.setdefault("export", {}), settings, options)
    if "daemon" in options.parts:
        results["daemon"] = run_daemon()
        yield


def parse_options():
    parser = argparse.ArgumentParser(prog="python tests/bench", description=__doc__)
    add, known = parser.add_argument, [*SUITES, *WORKLOADS, *OTHER_PARTS]
    add("parts", nargs="*", metavar="PART[:SIDES]", help=f"any of {', '.join(known)}")
    add("--sides", default=",".join(["gcd", *report.PEERS]), help=f"some of {','.join(SIDES)}")
    add("--jobs", type=int, default=1, metavar="N", help="sides that compile at once")
    add("--starts", type=int, default=0, metavar="N", help="also time a cold and N warm starts")
    add("--restarts", action="store_true", help="also time a later process, which restores frames")
    add("--limit", type=float, default=300, metavar="SECONDS", help="for a compile or a check")
    add("--no-check", action="store_true", help="do not compare gcd's results with eager's")
    add("--dynamic", action="store_true", help="compile for symbolic sizes")
    add("--small", action="store_true", help="shrink the models; this needs no GPU")
    add("--peer-cache", type=Path, metavar="DIR", help="keep Inductor's cache, but not for starts")
    add("--json", type=Path, metavar="FILE", help="also write all results here")
    add("--chart", type=Path, metavar="FILE", help="draw the speed-ups as SVG")
    options = parser.parse_args()
    options.parts = options.parts or [*SUITES, *OTHER_PARTS]
    options.workloads = {}
    for part in options.parts:
        name, _, sides = part.partition(":")
        sides = (sides or options.sides).split(",")
        if name not in known:
            parser.error(f"unknown part {name}; known: {', '.join(known)}")
        if unknown := set(sides) - set(SIDES):
            parser.error(f"unknown side {unknown.pop()}; known: {', '.join(SIDES)}")
        if name not in OTHER_PARTS:
            options.workloads |= dict.fromkeys(SUITES.get(name, [name]), sides)
    options.sides = options.sides.split(",")
    if options.jobs < 1 or options.starts < 0:
        parser.error("--jobs must be at least 1, and --starts at least 0")
    if not torch.cuda.is_available():
        has_models = options.workloads or "export" in options.parts
        if {"kernels", "attention"} & {*options.parts} or (has_models and not options.small):
            sys.exit("the benchmark needs a GPU, but for the part 'daemon' and --small models")
        os.environ["GCD_TARGET"] = "emu"
    return options


def main():
    options = parse_options()
    setup = {
        "torch": torch.__version__,
        "gcd": torch_gcd._native.version,
        "cores": CORES,
        "card": in_child({}, torch.cuda.get_device_name) if torch.cuda.is_available() else None,
    }
    results = setup | {"steps": {}, "starts": {}, "restarts": {}}
    for _ in measure_all(options, results):
        if options.json:  # a run that is cut short keeps what it has
            options.json.write_text(json.dumps(results, indent=1))
    print(", ".join(f"{key} {value}" for key, value in setup.items()), end="\n\n")
    print(report.tables(results))
    if options.chart:
        import chart

        chart.draw(results, options.chart)
    sys.exit(not report.all_agree(results))


main()
