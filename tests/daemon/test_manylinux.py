"""deploy/build-wheel's wheel, on the oldest system that its tag names."""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from support.programs import ROOT, SAMPLE

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif("GCD_TEST_PLANTED" not in os.environ, reason="this run builds nothing"),
    pytest.mark.skipif(not shutil.which("micromamba"), reason="there is no micromamba"),
    pytest.mark.skipif(not shutil.which("bwrap"), reason="there is no bwrap"),
]

DESCRIBE = "import os, sys; print(os.confstr('CS_GNU_LIBC_VERSION'), sys.version_info[:2])"
EXPORT = """
import sys, torch, torch_gcd
torch_gcd.export(torch.nn.ReLU(), (torch.tensor([-1.0, 2.5]),), sys.argv[1], targets=["emu"])
"""
COMPILE = """
import torch
torch.compile(lambda x: x.exp().sum(1))(torch.ones(4, 8))
"""


class Root:
    """glibc 2.28, Python 3.10 and PyTorch. It has no network, and no file of the host's."""

    def __init__(self, path):
        self.path = path

    def fill(self):
        usr = self.path / "usr"
        create = ["micromamba", "create", "-qy", "-p", usr, "--override-channels", "-cconda-forge"]
        packages = ["sysroot_linux-64=2.28", "libstdcxx", "python=3.10", "pip"]
        subprocess.run([*create, *packages], check=True)
        install = [usr / "bin/python", "-I", "-m", "pip", "install", "-q", "--no-compile"]
        subprocess.run([*install, f"torch=={version('torch').partition('+')[0]}"], check=True)
        (self.path / "lib64").symlink_to("usr/x86_64-conda-linux-gnu/sysroot/lib64")
        (self.path / "tmp").mkdir()

    def run(self, *command, status=0):
        """A daemon that the command starts is killed when the command ends."""
        enter = ["bwrap", "--bind", self.path, "/", "--proc", "/proc", "--dev", "/dev"]
        enter += ["--unshare-net", "--unshare-pid", "--as-pid-1", "--chdir", "/", "--clearenv"]
        settings = {"PATH": "/usr/bin", "HOME": "/tmp", "USER": "user", "GCD_STRICT": "1"}
        settings |= {"GCD_DEFAULT": "1", "GCD_TARGET": "emu", "LD_LIBRARY_PATH": "/usr/lib"}
        enter += [word for pair in settings.items() for word in ("--setenv", *pair)]
        done = subprocess.run([*enter, *command], capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout


@pytest.fixture
def root():
    """Not under tmp_path, where pytest would keep its 5 GB."""
    with tempfile.TemporaryDirectory() as name:
        root = Root(Path(name))
        root.fill()
        assert root.run("python", "-c", DESCRIBE) == "glibc 2.28 (3, 10)\n"
        unwanted = ("libuv.*", "libuv-*", "bin/*cc", "bin/*++", "cc1*")
        assert [file for pattern in unwanted for file in root.path.rglob(pattern)] == []
        yield root


def test_wheel_works_with_an_old_glibc_and_no_compiler(root, site):
    """One test, because the wheel and the root take minutes to make."""
    subprocess.run([ROOT / "deploy/build-wheel"], check=True)
    (wheel,) = ROOT.glob("dist/manylinux/*-cp310-abi3-manylinux_2_28_x86_64.whl")
    for file in (wheel, SAMPLE):
        shutil.copy(file, root.path)
    root.run("python", "-m", "pip", "install", "--no-index", wheel.name)

    for outcome in ("miss", "hit"):
        said = root.run("gcd-run", "--compile-only", "--target=sm_90", SAMPLE.name)
        assert f"{SAMPLE.name}: {outcome}, key" in said
    assert "emu target needs a C++ compiler" in root.run("python", "-c", COMPILE, status=1)

    export = [sys.executable, "-c", EXPORT, root.path / "relu"]
    subprocess.run(export, env=site.environment(), check=True)
    assert "= 0 2.5 (" in root.run("gcd-run", "--target=emu", "relu")
