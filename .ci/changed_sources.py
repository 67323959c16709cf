"""Prints the C files in which clang-tidy could find something new since the latest release.

Those are the files that differ from it, or include a header that does. If the history lacks the
release, as a shallow clone's may, or if clang-tidy's own inputs differ, they are all of them.
"""

import re
import subprocess
from pathlib import Path

SHARED_INPUTS = (".clang-tidy", "meson.build", "proto/", "build-aux/")


def git(*arguments: str) -> list[str]:
    return subprocess.check_output(["git", *arguments], text=True).splitlines()


def changed_files() -> set[str] | None:
    releases = re.findall(r" is commit `(\w+)`", Path("tests/released/README.md").read_text())
    try:
        (base,) = git("merge-base", "HEAD", releases[-1])
    except subprocess.CalledProcessError:
        return None
    changed = set(git("diff", "--name-only", "--no-renames", base))
    return None if any(path.startswith(SHARED_INPUTS) for path in changed) else changed


def with_includers(changed: set[str]) -> set[str]:
    """A header is matched by its last name, which may take a file too many but misses none."""
    includes = {
        path: set(re.findall(r'#include ["<](?:.*/)?(.*?)[">]', Path(path).read_text()))
        for path in git("ls-files", "*.c", "*.h")
    }
    while True:
        names = {Path(path).name for path in changed if not path.endswith(".c")}
        includers = {path for path, headers in includes.items() if headers & names}
        if includers <= changed:
            return changed
        changed = changed | includers


def main() -> None:
    changed = changed_files()
    affected = None if changed is None else with_includers(changed)
    for path in git("ls-files", "*.c"):
        if affected is None or path in affected:
            print(path)


main()
