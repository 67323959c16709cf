"""Times gcd beside eager and Inductor on a GPU. docs/performance.md explains the method."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

# Measurements are forked from this process, so it must never start CUDA.
os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", GCD_STRICT="1")
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import report
import torch
import torch._inductor.compile_fx
import torch_gcd._backend
from measure import measure
from support import programs, suite


def in_child(settings, *args):
    os.environ.update(settings)
    return measure(*args)


def run_workload(name, backends, repeats, directory):
    site = programs.Site(directory, programs.installed_dir() / "bin")
    caches = {
        "TORCHINDUCTOR_CACHE_DIR": f"{directory}/inductor",
        "TRITON_CACHE_DIR": f"{directory}/triton",
    }
    runs = {backend: [] for backend in backends}
    try:
        for turn in range(1 + repeats):
            for backend in backends:
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                    run = child.submit(in_child, site.settings | caches, name, backend, turn == 0)
                    runs[backend].append(run.result())
                print(name, backend, report.progress(runs[backend][-1]), file=sys.stderr)
    finally:
        site.close()
    floor = statistics.median(run["first_step"] for run in runs["eager"])
    return {"floor": floor} | {backend: report.summarise(runs[backend], floor) for backend in runs}


def main():
    parser = argparse.ArgumentParser(prog="python tests/bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(suite.WORKLOADS)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all results here")
    parser.add_argument("--no-inductor", action="store_true", help="measure only eager and gcd")
    parser.add_argument("--repeats", type=int, default=2, metavar="N", help="warm starts of each")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(suite.WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}; known: {', '.join(suite.WORKLOADS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a GPU")

    backends = ["eager", "gcd"] + ([] if options.no_inductor else ["inductor"])
    setup = {
        "torch": torch.__version__,
        "gcd": torch_gcd._native.version,
        "cores": len(os.sched_getaffinity(0)),
    }
    results = {}
    for name in options.workloads or suite.WORKLOADS:
        with tempfile.TemporaryDirectory() as directory:
            results[name] = run_workload(name, backends, options.repeats, directory)
        setup["card"] = results[name]["gcd"]["card"]
        if options.json:  # a run that is cut short keeps what it has
            options.json.write_text(json.dumps(setup | {"workloads": results}, indent=1))
    print(", ".join(f"{key} {value}" for key, value in setup.items()), end="\n\n")
    print(report.tables(results))
    sys.exit(not all(result["gcd"]["agrees"] for result in results.values()))


main()
