"""GCD_DUMP: adds what only this side knows to the folder that libgcd has written for each graph."""

import os
import re
from pathlib import Path

from torch_gcd import _daemon, _places
from torch_gcd._compilation import Compilation, Part


def _files(compilation: Compilation, part: Part) -> dict[str, str]:
    files = {"00-0-dynamo.py": compilation.code}
    for number, applied in enumerate(compilation.passes, 1):
        name = re.sub(r"\W", "", applied.name)
        files[f"00-{number}-{name}.py"] = applied.code
    files["calls.txt"] = "".join(
        f"call {position}: {call.op} ({_places.describe(call.node)})\n"
        for position, call in enumerate(part.graph.calls)
    )
    return files


def write(compilation: Compilation) -> None:
    root = os.environ.get("GCD_DUMP")
    try:
        for part in compilation.parts if root else ():
            for name, text in _files(compilation, part).items():
                Path(root or "", part.summary["key"][:12], name).write_text(text)
    except OSError as error:
        _daemon.log.warning("gcd: GCD_DUMP: %s", error)
