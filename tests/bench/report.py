"""The benchmark's results as Markdown tables."""

import statistics

PHASES = ("connect", "record", "aot", "request", "load")
_AGREEMENT = {True: "yes", False: "NO", None: "random"}


def inside_gcd(run):
    return sum(run["stats"][f"{phase}_seconds"] for phase in PHASES)


def progress(run):
    """So that a run which is cut short has said what it knew."""
    fields = ("first_step", "step_ms", "kernel_ms", "peak_mib")
    return ", ".join(f"{field} {run[field]:.2f}" for field in fields if field in run)


def summarise(runs, more_colds, floor):
    """One backend's figures. The floor is noisy, so gcd never counts as less than it spent."""

    def added(run):
        return max(run["first_step"] - floor, inside_gcd(run) if "stats" in run else 0)

    cold, *warm = runs
    summary = cold | {
        "cold_added": statistics.median(map(added, [cold, *more_colds])),
        "warm_added": statistics.median(map(added, warm)),
        "first_steps": [run["first_step"] for run in (cold, *more_colds, *warm)],
    }
    return summary | ({"warm_stats": warm[-1]["stats"]} if "stats" in cold else {})


def _table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join([f"{title}\n", *(f"| {' | '.join(line)} |" for line in lines), ""])


def _cells(result, backends, field, form):
    return [format(result[name][field], form) if name in result else "-" for name in backends]


def _ratio(result, field, form):
    if "inductor" not in result or not result["gcd"][field]:
        return "-"
    return form.format(result["inductor"][field] / result["gcd"][field])


def _start_row(name, result):
    row = [name, f"{result['floor']:.2f}"]
    for field in ("cold_added", "warm_added"):
        row += [
            *_cells(result, ("gcd", "inductor"), field, ".2f"),
            _ratio(result, field, "{:.1f}x"),
        ]
    return row


def _step_row(name, result):
    everyone = ("eager", "gcd", "inductor")
    return [
        name,
        *_cells(result, everyone, "step_ms", ".2f"),
        _ratio(result, "step_ms", "{:.2f}x"),
        " / ".join(_cells(result, everyone, "launches", "d")),
        " / ".join(_cells(result, everyone, "peak_mib", ".0f")),
    ]


def _graph_row(name, result):
    everyone = ("gcd", "gcd-plain", "reduce-overhead", "inductor")
    return [
        name,
        "yes" if result["gcd"]["replays"] else "no",
        *_cells(result, everyone, "step_ms", ".3f"),
        " / ".join(_cells(result, everyone, "peak_mib", ".1f")),
    ]


def _phase_row(name, result):
    cold, warm = result["gcd"]["stats"], result["gcd"]["warm_stats"]
    return [name, *(f"{cold[f'{p}_seconds']:.3f} / {warm[f'{p}_seconds']:.3f}" for p in PHASES)]


def _check_row(name, result):
    gcd = result["gcd"]
    counts = [gcd["stats"][key] for key in ("direct", "via_aot", "opaque_steps")]
    return [
        name,
        _AGREEMENT[gcd["agrees"]],
        f"{gcd['error'] / gcd['eager_error']:.2f}",
        *map(str, counts),
        str(gcd["warm_stats"]["misses"]),
    ]


TABLES = [
    (
        "Start: seconds added to Dynamo's own time",
        "Dynamo,gcd cold,Inductor cold,Speed-up,gcd warm,Inductor warm,Speed-up",
        _start_row,
    ),
    ("Seconds inside gcd, cold / warm", ",".join(PHASES), _phase_row),
    (
        "Step: milliseconds; launches and memory are eager / gcd / Inductor",
        "Eager,gcd,Inductor,Speed-up,Launches,Peak MiB",
        _step_row,
    ),
    (
        "CUDA graphs: milliseconds a step",
        "Replayed,gcd,gcd without,Inductor with,Inductor,Peak MiB",
        _graph_row,
    ),
    (
        "Checks of gcd",
        "Agrees with eager,Error over eager's,Direct,Via AOT,Opaque steps,Warm misses",
        _check_row,
    ),
]


def _kernel_table(patterns):
    def row(name, result):
        times = [
            f"{result[key]:.0f}" if key in result else "-"
            for key in ("floor", "eager", "gcd", "inductor")
        ]
        return [
            name,
            *times,
            f"{result['gcd'] / result['floor']:.2f}",
            _AGREEMENT[result["agrees"]],
        ]

    mean = statistics.geometric_mean(r["gcd"] / r["floor"] for r in patterns.values())
    return _table(
        f"Kernels: microseconds. As a geometric mean, gcd takes {mean:.2f} times the floor",
        ["Pattern", "Floor", "Eager", "gcd", "Inductor", "gcd over the floor", "Agrees with eager"],
        [row(*item) for item in patterns.items()],
    )


def _means(workloads):
    """Geometric, over the workloads that ran."""
    means = []
    for field in ("cold_added", "warm_added", "step_ms"):
        ratios = [r["inductor"][field] / r["gcd"][field] for r in workloads.values()]
        means.append(statistics.geometric_mean(max(ratio, 1e-3) for ratio in ratios))
    return "Mean speed-ups: cold start {:.1f}x, warm start {:.1f}x, step {:.2f}x\n".format(*means)


def tables(results):
    parts, workloads = [], results["workloads"]
    for title, header, row in TABLES if workloads else ():
        rows = [row(*item) for item in workloads.items()]
        parts.append(_table(title, ["Workload", *header.split(",")], rows))
    if any("inductor" in result for result in workloads.values()):
        parts.append(_means(workloads))
    if "kernels" in results:
        parts.append(_kernel_table(results["kernels"]))
    if "daemon" in results:
        rows = [[name, f"{value:.6g}"] for name, value in results["daemon"].items()]
        parts.append(_table("The daemon", ["Figure", "Value"], rows))
    return "\n".join(parts)


def all_agree(results):
    checks = [
        *(r["gcd"] for r in results["workloads"].values()),
        *results.get("kernels", {}).values(),
    ]
    return all(check["agrees"] is not False for check in checks)
