"""Prints the man page of a program, made from its --help: man_page.py PROGRAM [RELATED NAME]...

The help's first line is the usage, and its second says what the program does. After that a line
such as "Options:" starts a section. An entry of a list is indented by two spaces, has two more
before its text, and may go on in lines that are indented further.
"""

import re
import subprocess
import sys
from pathlib import Path


def escape(text: str) -> str:
    """A line that starts with a point or an apostrophe would be a request to roff."""
    return r"\&" + text.strip().replace("\\", r"\e").replace("-", r"\-")


def convert(line: str) -> str:
    if heading := re.fullmatch(r"([A-Z][a-z ]+):", line):
        return f".SH {heading[1].upper()}"
    if entry := re.fullmatch(r"  (\S.*?)  +(.*)|  (--.*)", line):
        return f".TP\n\\fB{escape(entry[1] or entry[3])}\\fP\n{escape(entry[2] or '')}"
    return escape(line) if line else ".PP"


def main() -> None:
    program, *related = sys.argv[1:]
    name = Path(program).name
    shown = subprocess.check_output([Path(program).resolve(), "--help"], text=True)
    usage, summary, *rest = shown.splitlines()
    purpose = summary[0].lower() + summary[1:].removesuffix(".")
    page = [
        f'.TH {escape(name.upper())} 1 "" gcd',
        ".SH NAME",
        escape(f"{name} - {purpose}"),
        ".SH SYNOPSIS",
        escape(usage.removeprefix("usage: ")),
        ".SH DESCRIPTION",
        *map(convert, [summary, *rest]),
        ".SH SEE ALSO",
        escape(", ".join(f"{other}(1)" for other in related if other != name)),
    ]
    print("\n".join(page).replace(".PP\n.SH", ".SH"))


main()
