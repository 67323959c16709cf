"""GCD_DUMP: adds what only this side knows to the folder that libgcd has written for each graph."""

import os
import re
from pathlib import Path

from torch_gcd._debug.notes import Entry, Notes
from torch_gcd._graph.origins import origin_of
from torch_gcd._settings import log


def _files(notes: Notes, entry: Entry) -> dict[str, str]:
    files = {"00-0-dynamo.py": notes.code}
    for number, applied in enumerate(notes.passes, 1):
        name = re.sub(r"\W", "", applied.name)
        files[f"00-{number}-{name}.py"] = applied.code
    files["calls.txt"] = "".join(
        f"call {position}: {call.op} ({origin_of(call.node)})\n"
        for position, call in enumerate(entry.graph.all_calls())
    )
    return files


def write_dump(notes: Notes) -> None:
    root = os.environ.get("GCD_DUMP")
    try:
        for entry in notes.entries if root else ():
            for name, text in _files(notes, entry).items():
                Path(root or "", entry.summary["key"][:12], name).write_text(text)
    except OSError as error:
        log.warning("gcd: GCD_DUMP: %s", error)
