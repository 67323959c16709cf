"""Finds the one thing that gcd does which makes a test fail. docs/debugging.md has the method."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from torch_gcd import _native
from torch_gcd._debug.trial import STAGES, VARIABLE, Suspect, Trial, Unit

_SUBSYSTEMS = {
    "cudagraphs": "CUDA graphs",
    "fusion": "fusion",
    "post_grad": "post-grad passes",
    "pre_grad": "pre-grad passes",
    "user_passes": "pre-grad passes",
    "gradients": "gradients",
    "lower": "lowerings",
    "compiler": "runtime",
    "recorder": "recording",
}
_COMPILER, _RECORDER = STAGES.index("compiler"), STAGES.index("recorder")
_UNCHANGED = -1
_REPEATS = 3

Verdict = Literal["found", "always passes", "always fails", "flaky"]


@dataclass(frozen=True)
class Finding:
    """What a bisection found. Fields that do not apply are empty."""

    verdict: Verdict
    runs: int
    layer: str = ""  # "Dynamo", "recorder" or "gcd"
    subsystem: str = ""
    name: str = ""  # of the pass
    op: str = ""
    graph: str = ""
    module: str = ""
    line: str = ""

    def __str__(self) -> str:
        headline = {
            "found": f"Found the fault in {self.runs} runs",
            "always passes": f"It always passes ({self.runs} runs): there is nothing to find",
            "always fails": "It always fails, even with torch.compile turned off",
            "flaky": "It is flaky: it both passed and failed with the same things turned on",
        }[self.verdict]
        labels = {"name": "pass"}
        rows = [(labels.get(key, key), value) for key, value in asdict(self).items()][2:]
        return "\n".join([headline, *(f"  {key:10} {value}" for key, value in rows if value)])


class _Flaky(Exception):
    pass


class _Search:
    def __init__(self, passes: Callable[[bool], bool], folder: Path) -> None:
        """`passes` runs the test, and is told whether torch.compile is to be on."""
        self._passes, self._folder = passes, folder
        self.runs = 0
        self.units: dict[str, dict[str, Unit]] = {}  # as the latest run found them

    def run(
        self, what: str, stage: int, allowed: dict[str, int | None], compiles: bool = True
    ) -> bool:
        trial = Trial(self._folder, stage, allowed)
        trial.begin()
        self.runs += 1
        passed = self._passes(compiles)
        print(
            f"gcd-bisect: run {self.runs}, {what}: {'passes' if passed else 'fails'}",
            file=sys.stderr,
        )
        self.units = trial.read_notes()
        return passed

    def confirm(
        self, expected: bool, what: str, stage: int, allowed: dict[str, int | None]
    ) -> None:
        if self.run(f"{what}, again", stage, allowed) != expected:
            raise _Flaky

    def find_stage(self, failing: dict[str, dict[str, Unit]]) -> tuple[int, dict[str, int]]:
        """The stage without which it passes, and its number of applications in each unit."""
        for position, stage in enumerate(STAGES[: _COMPILER + 1]):
            if failing[stage] and not any(unit.count for unit in failing[stage].values()):
                continue
            whose = "your " if stage == "user_passes" else ""
            if self.run(f"also without {whose}{_SUBSYSTEMS[stage]}", position, {}):
                return position, _counts(self.units[stage], failing[stage])
            failing = self.units
        raise _Flaky

    def find_application(self, stage: int, counts: dict[str, int]) -> Suspect:
        """It passes with none of the stage's applications, and fails with all."""
        applications = [(unit, n) for unit, count in counts.items() for n in range(count)]

        def first(number: int) -> tuple[str, int, dict[str, int | None]]:
            allowed = {u: n + 1 if n + 1 < counts[u] else None for u, n in applications[:number]}
            return f"with {number} of {len(applications)} applications", stage, allowed

        good, bad = 0, len(applications)
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self.run(*first(middle)) else (good, middle)
        suspect = Suspect()
        for number in (good, bad) * (_REPEATS - 1):
            self.confirm(number == good, *first(number))
            unit, position = applications[good]
            suspect = self.units[STAGES[stage]].get(unit, Unit()).suspects.get(position, suspect)
        return suspect

    def find(self) -> Finding:
        outcomes = {self.run("as it is", _UNCHANGED, {}) for _ in range(_REPEATS)}
        failing = self.units
        if outcomes != {False}:
            return Finding("always passes" if outcomes == {True} else "flaky", self.runs)
        if not self.run("with Dynamo alone", _RECORDER, {}):
            if not self.run("without torch.compile", _RECORDER, {}, compiles=False):
                return Finding("always fails", self.runs)
            self.confirm(False, "with Dynamo alone", _RECORDER, {})
            return Finding("found", self.runs, "Dynamo")
        stage, counts = _RECORDER, _counts(self.units["recorder"])
        if self.run("with the recorded graphs replayed in eager", _COMPILER, {}):
            stage, counts = self.find_stage(failing)
        if not any(counts.values()):
            raise _Flaky
        suspect = self.find_application(stage, counts)
        layer = "recorder" if stage == _RECORDER else "gcd"
        return Finding("found", self.runs, layer, _SUBSYSTEMS[STAGES[stage]], **asdict(suspect))


def _counts(*runs: dict[str, Unit]) -> dict[str, int]:
    """A failing run may stop before it has met every graph, and a passing one leaves work out."""
    counts: dict[str, int] = {}
    for units in runs:
        for name, unit in units.items():
            counts[name] = max(counts.get(name, 0), unit.count)
    return counts


@contextmanager
def _setting(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name)
        os.environ.update({} if before is None else {name: before})


def _search(passes: Callable[[bool], bool]) -> Finding:
    with (
        tempfile.TemporaryDirectory(prefix="gcd-bisect-") as folder,
        _setting(VARIABLE, folder),
    ):
        search = _Search(passes, Path(folder))
        try:
            return search.find()
        except _Flaky:
            return Finding("flaky", search.runs)


def bisect(function: Callable[[], bool]) -> Finding:
    """`function` returns True when all is well; an exception counts as False. It is called many
    times, each after torch.compiler.reset()."""
    import torch

    def passes(compiles: bool) -> bool:
        torch.compiler.reset()
        try:
            with torch.compiler.set_stance("default" if compiles else "force_eager"):
                result = function()
        except Exception as error:
            print(f"gcd-bisect: {type(error).__name__}: {error}".splitlines()[0], file=sys.stderr)
            return False
        if result is None:
            raise TypeError("gcd: the function to bisect must return True or False, not None")
        return bool(result)

    try:
        return _search(passes)
    finally:
        torch.compiler.reset()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="gcd-bisect",
        usage="gcd-bisect [--verbose] -- COMMAND...",
        description="Reruns a command that exits non-zero when things are wrong, with less and "
        "less of gcd turned on, and names the step at fault. It exits with 0 if it finds one.",
    )
    parser.add_argument("--verbose", action="store_true", help="show the command's own output")
    parser.add_argument("--version", action="version", version=f"gcd-bisect {_native.version}")
    parser.add_argument("command", nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not shutil.which(given.command[0]):
        sys.exit(f"gcd-bisect: {given.command[0]} is no program that can be run")
    output = None if given.verbose else subprocess.DEVNULL

    def passes(compiles: bool) -> bool:
        settings = os.environ | ({} if compiles else {"TORCH_COMPILE_DISABLE": "1"})
        return not subprocess.call(
            given.command, env=settings, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )

    try:
        finding = _search(passes)
    except OSError as error:
        sys.exit(f"gcd-bisect: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(finding)
    sys.exit(finding.verdict != "found")
