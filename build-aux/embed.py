"""Writes a header with each file as a C string: prelude.cuh becomes source_prelude_cuh."""

import json
import sys
from pathlib import Path


def main() -> None:
    strings = []
    for path in map(Path, sys.argv[2:]):
        lines = [f'#line 1 "{path.name}"\n', *path.read_text().splitlines(keepends=True)]
        body = "\n".join(json.dumps(line) for line in lines if line != "#pragma once\n")
        strings.append(f"static const char source_{path.name.replace('.', '_')}[] =\n{body};\n")
    Path(sys.argv[1]).write_text("\n".join(strings))


main()
