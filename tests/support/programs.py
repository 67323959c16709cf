"""Running gcd's programs against a daemon and a cache of a test's own."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = ROOT / "client/examples/block.gcd"


def installed_dir():
    import torch_gcd

    return Path(torch_gcd.__file__).parent


def sanitized_dir():
    """tests/run names its build with ASan and UBSan. A run from a wheel has none."""
    return Path(path) if (path := os.environ.get("GCD_TEST_SANITIZED")) else None


def wait_until(condition, what):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.005)


def chain(*ops, size=64):
    lines = [f"%{i + 1} = aten.{op}(%{i})" for i, op in enumerate(ops)]
    return "\n".join([f"%0 = input f32[{size}]", *lines, f"output %{len(ops)}"])


def distinct_ops(number):
    """For numbers up to 255, ops that make a kernel of their own. Sizes alone may not."""
    return [("sin", "cos", "erf", "atan")[number >> shift & 3] for shift in (0, 2, 4, 6)]


def assert_clean(said):
    assert "Sanitizer" not in said and "runtime error" not in said, said


class Site:
    def __init__(self, directory, programs):
        self.directory, self.programs = Path(directory), programs
        self.socket, self.cache = self.directory / "gcd.sock", self.directory / "cache"
        self.settings = {"GCD_SOCKET": str(self.socket), "GCD_CACHE_DIR": str(self.cache)}
        self.prefix = []  # a command that each program is run under
        self.warnings = ""  # the standard error of the last program that succeeded

    def environment(self, **more):
        """A setting of None removes one."""
        inherited = {name: value for name, value in os.environ.items() if name[:4] != "GCD_"}
        # LeakSanitizer can crash on the thread-local memory of a kernel that has been unloaded.
        common = {"ASAN_OPTIONS": "intercept_tls_get_addr=0", "GCD_STRICT": "1"}
        common["TSAN_OPTIONS"] = f"suppressions={ROOT}/tests/support/tsan.supp"
        merged = inherited | common | self.settings | more
        return {name: str(value) for name, value in merged.items() if value is not None}

    def start(self, program, *args, env=None, **how):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*self.prefix, self.programs / program, *map(str, args)]
        return subprocess.Popen(command, env=self.environment(**env or {}), **pipes, **how)

    def run(self, program, *args, text="", status=0, env=None, **how):
        """Returns its standard output if it is to succeed, and else its standard error. `status`
        may list several. None is any that the program gives itself: a crash always fails."""
        process = self.start(program, *args, env=env, **how)
        given = text.encode() if isinstance(text, str) else text
        out, err = (data.decode(errors="replace") for data in process.communicate(given, 600))
        assert_clean(err)
        allowed = range(256) if status is None else status if type(status) is tuple else [status]
        assert process.returncode in allowed, f"status {process.returncode}: {out}{err}"
        self.warnings = re.sub(r"==\d+==WARNING: .*swapcontext.*\n", "", err)
        return out if status == 0 else self.warnings

    def emulate(self, text, *flags, status=0):
        return self.run("gcd-run", "--target", "emu", *flags, "-", text=text, status=status)

    def compiling(self, *graphs):
        """The command that compiles these graphs for a GPU."""
        files = [self.directory / f"{abs(hash(graph))}.gcd" for graph in graphs]
        for file, graph in zip(files, graphs, strict=True):
            if not file.exists():
                file.write_text(graph)
        return "gcd-run", "--compile-only", "--target=sm_90", *files

    def compile(self, *graphs, **how):
        """How each went: "miss", "hit" or "joined"."""
        return re.findall(r"\.gcd: (\w+), key", self.run(*self.compiling(*graphs), **how))

    def stats(self, *command, **how):
        return json.loads(self.run("gcd-stat", "--json", *command, **how))

    def log(self):
        file = self.cache / "gcdd.log"
        return file.read_text() if file.exists() else ""

    def close(self):
        self.run("gcd-ctl", "stop")
        assert_clean(self.log())


def gated_compiler(site):
    """A c++ that waits for a file, so that a test decides how long a compile is in flight."""
    gate, folder = site.directory / "gate", site.directory / "bin"
    folder.mkdir()
    script = f"touch {gate}.reached\nuntil [ -e {gate} ]; do sleep 0.01; done\n"
    (folder / "c++").write_text(f"#!/bin/sh\n{script}PATH='{os.environ['PATH']}' exec c++ \"$@\"\n")
    (folder / "c++").chmod(0o755)
    site.settings["PATH"] = f"{folder}:{os.environ['PATH']}"
    return gate
