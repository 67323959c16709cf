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


class Site:
    def __init__(self, directory, programs):
        self.directory, self.programs = Path(directory), programs
        self.socket, self.cache = self.directory / "gcd.sock", self.directory / "cache"
        self.settings = {"GCD_SOCKET": str(self.socket), "GCD_CACHE_DIR": str(self.cache)}

    def environment(self, **more):
        inherited = {name: value for name, value in os.environ.items() if name != "GCD_TARGET"}
        # LeakSanitizer can crash on the thread-local memory of a kernel that has been unloaded.
        return inherited | {"ASAN_OPTIONS": "intercept_tls_get_addr=0"} | self.settings | more

    def start(self, program, *args, env=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [self.programs / program, *map(str, args)]
        return subprocess.Popen(command, env=self.environment(**env or {}), **pipes)

    def run(self, program, *args, text="", status=0, env=None):
        """Returns its standard output if it is to succeed, and else its standard error."""
        process = self.start(program, *args, env=env)
        given = text.encode() if isinstance(text, str) else text
        out, err = (data.decode(errors="replace") for data in process.communicate(given, 600))
        assert "Sanitizer" not in err and "runtime error" not in err, err
        assert status is None or process.returncode == status, out + err
        return out if status == 0 else re.sub(r"==\d+==WARNING: .*swapcontext.*\n", "", err)

    def emulate(self, text, *flags, status=0):
        return self.run("gcd-run", "--target", "emu", *flags, "-", text=text, status=status)

    def stats(self):
        return json.loads(self.run("gcd-stat", "--json"))

    def close(self):
        self.run("gcd-ctl", "stop")
        log = self.cache / "gcdd.log"
        said = log.read_text() if log.exists() else ""
        assert "Sanitizer" not in said and "runtime error" not in said, said
