"""Times gcd beside eager and Inductor on a GPU. docs/performance.md explains the method."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

# Measurements are forked from this process, so it must never start CUDA.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", GCD_STRICT="1")
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import report
import torch
import torch._inductor.compile_fx
import torch_gcd._backend
from measure import Setup, measure
from patterns import measure_patterns
from service import graph_of, measure_daemon
from support import programs, suite

PARTS = [*suite.WORKLOADS, "kernels", "daemon"]


def with_settings(settings, function, *args):
    os.environ.update(settings)
    return function(*args)


def in_child(settings, function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(with_settings, settings, function, *args).result()


@contextmanager
def empty_caches():
    with tempfile.TemporaryDirectory() as directory:
        site = programs.Site(directory, programs.installed_dir() / "bin")
        try:
            yield site.settings | {
                "TORCHINDUCTOR_CACHE_DIR": f"{directory}/inductor",
                "TRITON_CACHE_DIR": f"{directory}/triton",
            }
        finally:
            site.close()


def setup_of(backend, turn, dynamic):
    """A first step never uses CUDA graphs, so gcd's first warm start also times its plain steps."""
    is_plain = backend == "gcd" and turn == 1
    mode = "max-autotune-no-cudagraphs" if is_plain else None
    return Setup(backend, dynamic, mode, turn == 0 or is_plain, backend == "gcd" and turn == 0)


def run_workload(name, backends, options):
    def run(settings, setup):
        result = in_child(settings, measure, name, setup)
        print(name, setup.backend, setup.mode or "", report.progress(result), file=sys.stderr)
        return result

    runs, others, colds = {backend: [] for backend in backends}, {}, []
    with empty_caches() as settings:
        for turn in range(1 + options.repeats):
            for backend in backends:
                runs[backend].append(run(settings, setup_of(backend, turn, options.dynamic)))
            if turn:
                with empty_caches() as fresh:
                    colds.append(run(fresh, Setup("gcd", options.dynamic)))
        others["gcd-plain"] = runs["gcd"][1]
        if "inductor" in backends and name in suite.LAUNCH_BOUND:
            setup = Setup("inductor", options.dynamic, "reduce-overhead", times_steps=True)
            others["reduce-overhead"] = run(settings, setup)
    floor = statistics.median(run["first_step"] for run in runs["eager"])
    summaries = {b: report.summarise(runs[b], colds if b == "gcd" else [], floor) for b in runs}
    return {"floor": floor} | others | summaries


def run_daemon():
    with empty_caches() as settings, tempfile.TemporaryDirectory() as directory:
        os.environ.update(settings)
        cores = len(os.sched_getaffinity(0))
        with multiprocessing.get_context("fork").Pool(min(cores, 8), maxtasksperchild=1) as pool:
            graphs = dict(zip(suite.WORKLOADS, pool.map(graph_of, suite.WORKLOADS, 1), strict=True))
        return in_child({}, measure_daemon, graphs, directory)


def parse_options():
    parser = argparse.ArgumentParser(prog="python tests/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all results here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed-ups as SVG")
    parser.add_argument("--no-inductor", action="store_true", help="measure only eager and gcd")
    parser.add_argument("--dynamic", action="store_true", help="compile for symbolic sizes")
    parser.add_argument("--repeats", type=int, default=2, metavar="N", help="more starts of each")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown workload {unknown.pop()}; known: {', '.join(PARTS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.chart and (options.no_inductor or options.parts == ["daemon"]):
        parser.error("--chart needs Inductor's figures")
    if options.parts != ["daemon"] and not torch.cuda.is_available():
        sys.exit("the benchmark needs a GPU, for all but the part 'daemon'")
    return options


def main():
    options = parse_options()
    backends = ["eager", "gcd"] + ([] if options.no_inductor else ["inductor"])
    setup = {
        "torch": torch.__version__,
        "gcd": torch_gcd._native.version,
        "cores": len(os.sched_getaffinity(0)),
        "card": in_child({}, torch.cuda.get_device_name) if torch.cuda.is_available() else None,
    }
    results = setup | {"workloads": {}}
    for name in options.parts:
        if name == "daemon":
            results["daemon"] = run_daemon()
        elif name == "kernels":
            with empty_caches() as settings:
                results["kernels"] = in_child(settings, measure_patterns, backends)
        else:
            results["workloads"][name] = run_workload(name, backends, options)
        if options.json:  # a run that is cut short keeps what it has
            options.json.write_text(json.dumps(results, indent=1))
    print(", ".join(f"{key} {value}" for key, value in setup.items()), end="\n\n")
    print(report.tables(results))
    if options.chart:
        import chart

        chart.draw(results, options.chart)
    sys.exit(not report.all_agree(results))


main()
