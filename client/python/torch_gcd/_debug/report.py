"""The text that torch_gcd.explain() prints."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

from torch_gcd import _daemon, _native
from torch_gcd._debug.notes import Entry, Notes
from torch_gcd._graph.origins import line_of, module_of

_MOST_NAMES = 4
_OUTCOMES = {"misses": "a miss", "hits": "a hit", "joined": "joined to another's compile"}
_PHASES = {
    "passes": "your pre-grad passes",
    "connect": "finding or starting the daemon",
    "record": "recording",
    "aot": "AOTAutograd",
    "request": "waiting for the daemon",
    "load": "loading kernels",
}


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(filter(None, names)))
    more = f" and {len(distinct) - _MOST_NAMES} more" if len(distinct) > _MOST_NAMES else ""
    return ", ".join(distinct[:_MOST_NAMES]) + more


def _section(title: str, rows: dict[str, list[list[int]]], entry: Entry) -> Iterator[str]:
    """A row has the calls of each time that it occurs."""
    yield from [f"    {title}"] if rows else []
    calls = entry.graph.all_calls()
    for label, times in rows.items():
        nodes = [calls[at].node for positions in times for at in positions if at < len(calls)]
        places = _some(map(module_of, nodes)) or _some(map(line_of, nodes))
        yield f"    {len(times):5}  {label}" + (f"  [{places}]" if places else "")


def _describe_entry(entry: Entry, inspection: "_native.Inspection") -> Iterator[str]:
    summary = entry.summary
    outcome, recorded = _OUTCOMES[summary["outcome"]], entry.graph.all_calls()
    yield f"  entry {summary['key'][:12]}: {outcome}, {len(recorded)} calls"
    sections: dict[str, dict[str, list[list[int]]]] = {
        title: {} for title in ("forward", "backward", "not fused", "not compiled")
    }
    for backward, name, calls, apart in inspection["work"]:
        sections["backward" if backward else "forward"].setdefault(name, []).append(calls)
        if apart:
            sections["not fused"].setdefault(f"{name}: {apart}", []).append(calls)
    for position, reason in summary["opaque"]:
        label = f"{recorded[position].op}: {reason}"
        sections["not compiled"].setdefault(label, []).append([position])
    for title, rows in sections.items():
        yield from _section(title, rows, entry)
    if summary["times"]:
        yield "    choices"
        yield from (f"      {line}" for line in summary["times"].splitlines())


def _describe(notes: Notes) -> Iterator[str]:
    yield notes.name
    yield f"  route: {notes.route}"
    seconds = {applied.name: applied.seconds for applied in notes.passes}
    stages: Counter[str] = Counter()
    for entry in notes.entries:
        inspection = _daemon.inspect(entry.source, entry.graph.device)
        yield from _describe_entry(entry, inspection)
        for name, taken in inspection["stages"]:
            stages[name.removeprefix("backward ")] += round(taken * 1e6)
    times = [*seconds.items(), *((name, micro / 1e6) for name, micro in stages.items())]
    yield from (
        textwrap.wrap(
            "passes, in ms: " + ", ".join(f"{name}={taken * 1e3:.2f}" for name, taken in times),
            100,
            initial_indent="  ",
            subsequent_indent="    ",
        )
        if times
        else []
    )


def write(graphs: list[Notes], seconds: float, spent: dict[str, float]) -> str:
    # One that Dynamo began again has no route.
    lines = [line for each in graphs if each.route for line in (*_describe(each), "")]
    phases = {label: spent[f"{phase}_seconds"] for phase, label in _PHASES.items()}
    rest = {"Dynamo, and the call itself": seconds - sum(phases.values())}
    return "\n".join(
        [
            *(lines or ["Dynamo gave gcd no graph", ""]),
            f"The first call took {seconds:.2f} s",
            *(f"  {taken:6.2f}  {label}" for label, taken in (rest | phases).items() if taken),
        ]
    )
