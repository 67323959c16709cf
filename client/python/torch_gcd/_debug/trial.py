"""One run of a bisection, as the bisector hands it to the processes under test: a folder that says
what to turn off, and collects what they could have done."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

VARIABLE = "GCD_BISECT_TRIAL"

# In the order in which they are turned off. Each goes before those that make its input, so turning
# one off hides no fault of those that are still on. The daemon knows four by these names.
STAGES = (
    "cudagraphs",
    "fusion",
    "post_grad",
    "pre_grad",
    "user_passes",
    "gradients",
    "lower",
    "compiler",
    "recorder",
)
DAEMONS_STAGES = ("fusion", "post_grad", "pre_grad", "lower")


@dataclass(frozen=True)
class Suspect:
    """One application of a stage. What does not apply is empty."""

    graph: str = ""
    name: str = ""  # of the pass
    op: str = ""
    module: str = ""
    line: str = ""


@dataclass
class Unit:
    """What one stage had to do in one graph."""

    count: int = 0
    suspects: dict[int, Suspect] = field(default_factory=dict)  # of some of its applications


@dataclass
class Trial:
    """The stages before `stage` are off. It makes as many applications in each unit as `allowed`
    says, where None is all, and none in the others."""

    folder: Path
    stage: int
    allowed: dict[str, int | None]

    @staticmethod
    def of_this_process() -> "Trial | None":
        if not (folder := os.environ.get(VARIABLE)):
            return None
        return Trial(Path(folder), *json.loads(Path(folder, "trial").read_text()))

    def begin(self) -> None:
        (self.folder / "trial").write_text(json.dumps([self.stage, self.allowed]))
        (self.folder / "notes").write_text("")

    def allowance(self, stage: str, unit: str) -> int | None:
        position = STAGES.index(stage)
        if position == self.stage:
            return self.allowed.get(unit, 0)
        return 0 if position < self.stage else None

    def note(self, stage: str, unit: str, count: int, suspects: dict[int, Suspect]) -> None:
        line = json.dumps(
            [stage, unit, count, [(at, asdict(suspect)) for at, suspect in suspects.items()]]
        )
        with (self.folder / "notes").open("ab", buffering=0) as notes:
            notes.write(f"{line}\n".encode())

    def read_notes(self) -> dict[str, dict[str, Unit]]:
        """By stage."""
        units: dict[str, dict[str, Unit]] = {stage: {} for stage in STAGES}
        for line in (self.folder / "notes").read_text().splitlines():
            stage, name, count, suspects = json.loads(line)
            unit = units[stage].setdefault(name, Unit())
            unit.count = count
            unit.suspects.update((at, Suspect(**suspect)) for at, suspect in suspects)
        return units
