"""The benchmark's results as Markdown tables."""

import statistics

PEERS = ("default", "reduce-overhead", "max-autotune")  # Inductor's modes
PHASES = ("connect", "record", "aot", "request", "load")
_AGREEMENT = {True: "yes", False: "NO", None: "random"}


def inside_gcd(run):
    return sum(run["stats"][f"{phase}_seconds"] for phase in PHASES)


def progress(run):
    """So that a run which is cut short has said what it knew."""
    fields = ("first_step", "step_ms", "host_ms", "kernel_ms", "peak_mib", "share_of_limit")
    figures = [f"{field} {run[field]:.3f}" for field in fields if field in run]
    return ", ".join(figures + ([run["failure"]] if "failure" in run else []))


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


def _cell(run, field, form):
    return form.format(run[field]) if field in run else "-"


def fastest_peer(sides):
    timed = [mode for mode in PEERS if "step_ms" in sides.get(mode, {})]
    return min(timed, key=lambda mode: sides[mode]["step_ms"], default=None)


def step_ratios(steps):
    """The peer's time over gcd's, for the workloads where both ran."""
    return {
        name: sides[peer]["step_ms"] / sides["gcd"]["step_ms"]
        for name, sides in steps.items()
        if (peer := fastest_peer(sides)) and "step_ms" in sides.get("gcd", {})
    }


def start_ratios(starts, field):
    return {
        name: max(sides["default"][field] / sides["gcd"][field], 1e-3)
        for name, sides in starts.items()
        if field in sides.get("default", {}) and field in sides.get("gcd", {})
    }


def _step_rows(steps):
    ratios = step_ratios(steps)
    for name, sides in steps.items():
        mode = fastest_peer(sides)
        both = sides.get("gcd", {}), sides.get(mode, {})
        yield [
            name,
            *(_cell(run, "step_ms", "{:.3f}") for run in both),
            mode or "-",
            _cell(ratios, name, "{:.2f}x"),
            ", ".join(_cell(run, "busy", "{:.0%}") for run in both),
            ", ".join(_cell(run, "peak_mib", "{:.0f}") for run in both),
        ]


def _side_rows(steps):
    forms = {"step_ms": "{:.3f}", "host_ms": "{:.3f}", "kernel_ms": "{:.3f}", "busy": "{:.0%}"}
    forms |= {"launches": "{}", "peak_mib": "{:.0f}", "failure": "{!r}"}
    for name, sides in steps.items():
        for side, run in sides.items():
            yield [name, side, *(_cell(run, *column) for column in forms.items())]


def _check_rows(steps):
    counters = ("direct", "via_aot", "opaque_steps", "cudagraph_records", "cudagraph_replays")
    for name, sides in steps.items():
        for side, run in sides.items():
            if "stats" in run:
                yield [
                    name,
                    side,
                    _AGREEMENT[run["agrees"]] if "agrees" in run else "-",
                    _cell(run, "share_of_limit", "{:.2f}"),
                    *(_cell(run["stats"], counter, "{}") for counter in counters),
                ]


def _start_rows(starts):
    for name, sides in starts.items():
        row = [name, f"{sides['floor']:.2f}"]
        for field in ("cold_added", "warm_added"):
            row += [_cell(sides.get(side, {}), field, "{:.2f}") for side in ("gcd", "default")]
            row.append(_cell(start_ratios(starts, field), name, "{:.1f}x"))
        yield row


def _phase_rows(starts):
    for name, sides in starts.items():
        if "gcd" in sides:
            cold, warm = sides["gcd"]["stats"], sides["gcd"]["warm_stats"]
            seconds = (f"{cold[f'{p}_seconds']:.3f} / {warm[f'{p}_seconds']:.3f}" for p in PHASES)
            yield [name, *seconds, str(warm["misses"])]


def _restart_rows(restarts):
    ratios = start_ratios(restarts, "first_step")
    for name, sides in restarts.items():
        ours = sides.get("gcd", {})
        stats = ours.get("stats", {})
        yield [
            name,
            *(_cell(run, "first_step", "{:.2f}") for run in (ours, sides.get("default", {}))),
            _cell(ratios, name, "{:.1f}x"),
            *(_cell(stats, f"frames_{way}", "{}") for way in ("restored", "traced")),
            _cell(ours, "step_ms", "{:.3f}"),
        ]


def _export_rows(exports):
    forms = {"export_seconds": "{:.1f}", "first_step": "{:.2f}", "step_ms": "{:.3f}"}
    for name, sides in exports.items():
        for side, run in sides.items():
            figures = (_cell(run, *column) for column in forms.items())
            agrees = _AGREEMENT[run["agrees"]] if "agrees" in run else "-"
            yield [name, side, *figures, agrees, _cell(run, "failure", "{!r}")]


TABLES = [
    (
        "Step: gcd beside Inductor's fastest mode",
        "gcd ms,Peer ms,Its mode,Speed-up,GPU busy,Peak MiB",
        "steps",
        _step_rows,
    ),
    (
        "Step: every side",
        "Side,Step ms,Host ms,Kernels ms,GPU busy,Launches,Peak MiB,Failure",
        "steps",
        _side_rows,
    ),
    (
        "Checks of gcd",
        "Side,Agrees with eager,Error over its limit,Direct,Via AOT,Opaque steps,Records,Replays",
        "steps",
        _check_rows,
    ),
    (
        "Start: seconds added to Dynamo's own time",
        "Dynamo,gcd cold,Inductor cold,Speed-up,gcd warm,Inductor warm,Speed-up",
        "starts",
        _start_rows,
    ),
    ("Seconds inside gcd, cold / warm", ",".join([*PHASES, "Warm misses"]), "starts", _phase_rows),
    (
        "A later process: seconds for its whole first step",
        "gcd,Inductor,Speed-up,Frames restored,Frames traced,gcd's step ms",
        "restarts",
        _restart_rows,
    ),
    (
        "Exported models",
        "Side,Export s,Start s,Step ms,Agrees with eager,Failure",
        "export",
        _export_rows,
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


def _attention_table(cases):
    rows, ratios = [], []
    for name, sides in cases.items():
        ours, row = sides.get("gcd", {}), [name]
        for way in ("forward", "backward"):
            peers = [sides[mode] for mode in PEERS if way in sides.get(mode, {})]
            peer = min(peers, key=lambda run, way=way: run[way], default={})
            row += [_cell(run, way, "{:.0f}") for run in (ours, peer, sides.get("cudnn", {}))]
            both_ran = way in ours and way in peer
            ratios += [peer[way] / ours[way]] if both_ran else []
            row.append(f"{ratios[-1]:.2f}x" if both_ran else "-")
        rows.append([*row, _AGREEMENT[ours["agrees"]] if "agrees" in ours else "-"])
    title = "Attention: microseconds"
    if ratios:
        mean = statistics.geometric_mean(ratios)
        title += (
            f". gcd is {mean:.2f}x the peer as a geometric mean, and at least {min(ratios):.2f}x"
        )
    columns = [[f"{way}: gcd", "Peer", "cuDNN", "Speed-up"] for way in ("Forward", "Backward")]
    return _table(title, ["Mask, head, length", *columns[0], *columns[1], "Agrees"], rows)


def _means(results):
    ratios = {
        "step": step_ratios(results["steps"]),
        "cold start": start_ratios(results["starts"], "cold_added"),
        "warm start": start_ratios(results["starts"], "warm_added"),
        "a later process's first step": start_ratios(results["restarts"], "first_step"),
    }
    for what, each in ratios.items():
        if each:
            mean = statistics.geometric_mean(each.values())
            yield f"Geometric mean of {len(each)} speed-ups, {what}: {mean:.2f}x\n"


def tables(results):
    parts = [
        _table(title, ["Workload", *header.split(",")], rows)
        for title, header, part, rows_of in TABLES
        if (rows := list(rows_of(results.get(part, {}))))
    ]
    parts += _means(results)
    if "kernels" in results:
        parts.append(_kernel_table(results["kernels"]))
    if "attention" in results:
        parts.append(_attention_table(results["attention"]))
    if "daemon" in results:
        rows = [[name, f"{value:.6g}"] for name, value in results["daemon"].items()]
        parts.append(_table("The daemon", ["Figure", "Value"], rows))
    return "\n".join(parts)


def all_agree(results):
    """A peer may fail; gcd may not."""
    parts = (results.get(part, {}) for part in ("steps", "restarts", "export"))
    sides = (item for part in parts for each in part.values() for item in each.items())
    checks = [run for side, run in sides if side.startswith("gcd")]
    checks += results.get("kernels", {}).values()
    checks += (sides.get("gcd", {}) for sides in results.get("attention", {}).values())
    return all(run.get("agrees") is not False and "failure" not in run for run in checks)
