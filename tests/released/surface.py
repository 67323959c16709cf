"""Lists what a program may rely on. Each list of a release must stay within today's."""

import dataclasses
import importlib.metadata
import re
import subprocess
import sys

from support import wire
from support.programs import ROOT, chain, installed_dir

PROGRAMS = ("gcdd", "gcd-ctl", "gcd-run", "gcd-stat")


def _words(site, program):
    """Its commands and flags."""
    shown = site.run(program, "--help")
    return re.findall(r"^  ([a-z]+)", shown, re.M) + re.findall(r"--[a-z-]+", shown)


def _python_flags(*command):
    shown = subprocess.check_output([sys.executable, *command, "--help"], text=True)
    return re.findall(r"^  (?:-h, )?(--[a-z-]+)", shown, re.M)


def _settings(source):
    """Those that the manual has, and the code too."""
    code = "".join(
        path.read_text()
        for folder in ("client", "common", "daemon")
        for path in (source / folder).rglob("*")
        if path.suffix in (".c", ".py")
    )
    documented = re.findall(r"^\| `(GCD_\w+)`", (source / "docs/tools.md").read_text(), re.M)
    return [name for name in documented if f'"{name}"' in code]


def _keys(value, path=""):
    """The place and type of each value in some JSON."""
    if isinstance(value, dict):
        return [key for name in value for key in _keys(value[name], f"{path}.{name}")]
    if isinstance(value, list):
        return [key for item in value for key in _keys(item, f"{path}[]")]
    return [f"{path} {type(value).__name__}"]


def _metrics(site):
    lines = site.run("gcd-stat", "--prometheus").splitlines()
    return [line if line.startswith("#") else line.rpartition(" ")[0] for line in lines]


def _choices(site, flag):
    """Those that the refusal of a wrong one lists."""
    refusal = site.run(*site.compiling(chain("exp")), f"{flag}=wrong", status=1)
    return " ".join(re.findall(r"(?:are|subsystems): ([\w ]+)", refusal)).split()


def _ops(site):
    with wire.Client(site) as client:
        return wire.fields(client.ask(wire.message((4, b""))))[4].decode().split()[::2]


def messages(source):
    """As "Launch.4 = uint32 capacity" for a field, and "DType.1 = BOOL" for an enum's value."""
    found, within = [], []
    text = re.sub("//.*", "", "".join(path.read_text() for path in source.glob("proto/*.proto")))
    for head, mark in re.findall(r"\s*([^{};]*)([{};])", text):
        if mark == "{":
            within.append(head.split())
        elif mark == "}":
            within.pop()
        elif within and "=" in head:
            name = ".".join(name for kind, name in within if kind != "oneof")
            declaration, number = head.split(" = ")
            found.append(f"{name}.{number} = {declaration}")
    return found


def abilities(source=ROOT):
    """In the order of their bits, each with its fields."""
    table = (source / "common/abilities.h").read_text().partition("#define ABILITIES(X)")[2]
    rows = re.findall(r"X\((\w+),(.*?)\)", table.partition("\n\n")[0], re.S)
    return {name: re.findall(r"\w+\.\w+", fields) for name, fields in rows}


def _python():
    import torch_gcd
    from torch_gcd import _options

    entries = importlib.metadata.distribution("torch-gcd").entry_points
    return {
        "torch_gcd": torch_gcd.__all__,
        "Finding": [f"{i} {f.name}" for i, f in enumerate(dataclasses.fields(torch_gcd.Finding))],
        "stats()": torch_gcd.stats(),
        "options": [field.name for field in dataclasses.fields(_options.Options)],
        "modes": _options._MODES,
        "entry points": [f"{entry.group} {entry.name}" for entry in entries],
        "gcd-bisect": _python_flags("-c", "from torch_gcd._debug.bisect import main; main()"),
        "torch_gcd.replay": _python_flags("-m", "torch_gcd.replay"),
    }


def surface(site, source):
    """Of the installed gcd, which was built from the checkout `source`."""
    site.compile(chain("exp"), env={"GCD_JOB": "label"})
    library = installed_dir() / "lib/libgcd.so"
    exports = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    lists = {
        **{program: _words(site, program) for program in PROGRAMS},
        **_python(),
        "libgcd": exports.split()[2::3],
        "settings": _settings(source),
        "passes": _choices(site, "--skip"),
        "targets": _choices(site, "--target"),
        "gcd-stat --json": _keys(site.stats()),
        "gcd-stat --json list": _keys(site.stats("list")),
        "gcd-stat --json settings": _keys(site.stats("settings")),
        "gcd-stat --prometheus": _metrics(site),
        "ops": _ops(site),
        "messages": messages(source),
        "abilities": [f"{bit} {name}" for bit, name in enumerate(abilities(source))],
    }
    return {name: sorted(set(items)) for name, items in lists.items()}
