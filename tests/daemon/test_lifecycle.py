"""Starting, finding and stopping the daemon, and the programs' command lines."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support.programs import SAMPLE, wait_until

PROGRAMS = ["gcdd", "gcd-run", "gcd-stat", "gcd-ctl"]


@pytest.mark.parametrize("program", PROGRAMS)
def test_help_version_and_misuse(site, program):
    assert site.run(program, "--help").startswith(f"usage: {program}")
    assert site.run(program, "--version").startswith(f"{program} 0.")
    assert "unknown option '--nonsense'" in site.run(program, "--nonsense", status=2)
    assert not site.socket.exists()


def test_foreground_daemon(site):
    daemon = site.start("gcdd", "--workers", "1")
    wait_until(site.socket.exists, "it listens")
    assert site.stats()["pid"] == daemon.pid
    assert "another gcdd serves" in site.run("gcdd", status=1)
    assert "miss" in site.emulate(SAMPLE.read_text())
    daemon.terminate()
    assert daemon.communicate() == (b"", b"") and daemon.returncode == 0
    assert not site.socket.exists()


def test_many_first_clients_start_one_daemon(site):
    clients = [site.start("gcd-stat") for _ in range(64)]
    answers = {client.communicate() for client in clients}
    assert len(answers) == 1 and b"pid" in answers.pop()[0]


def test_started_daemon_keeps_nothing_of_its_parent(site):
    with open(site.directory / "held", "w") as held:
        command = [site.programs / "gcd-stat"]
        subprocess.run(command, env=site.environment(), pass_fds=[held.fileno()], check=True)
    pid = site.stats()["pid"]
    assert os.getsid(pid) == pid and os.readlink(f"/proc/{pid}/cwd") == "/"
    assert held.name not in [str(link.resolve()) for link in Path(f"/proc/{pid}/fd").iterdir()]


def test_stale_socket_is_replaced(site):
    pid = site.stats()["pid"]
    os.kill(pid, signal.SIGKILL)
    assert site.stats()["pid"] != pid


@pytest.mark.parametrize("pattern", ["gcd.sock", "gcd.sock*"])
def test_daemon_whose_socket_is_removed_makes_way(site, pattern):
    old = site.start("gcdd")
    wait_until(site.socket.exists, "it listens")
    assert site.stats()["pid"] == old.pid
    for file in site.directory.glob(pattern):
        file.unlink()
    new = site.stats()["pid"]
    assert b"has been removed" in old.communicate()[1] and site.stats()["pid"] == new


def test_suspended_daemon_is_not_replaced(site):
    pid = site.stats()["pid"]
    os.kill(pid, signal.SIGSTOP)
    complaint = site.run("gcd-stat", status=1, env={"GCD_TIMEOUT": "0.2"})
    os.kill(pid, signal.SIGCONT)
    assert "did not answer within 0.2 seconds" in complaint
    assert site.stats()["pid"] == pid


def test_idle_daemon_stops(site):
    daemon = site.start("gcdd", "--idle-timeout", "1")
    daemon.communicate(timeout=120)
    assert daemon.returncode == 0


def test_stop_starts_nothing(site):
    assert site.run("gcd-ctl", "stop") == "no daemon was running\n"


def test_long_socket_path(site):
    folder = site.directory / ("long" * 40)
    folder.mkdir()
    site.settings["GCD_SOCKET"] = str(folder / "gcd.sock")
    assert site.stats()["requests"] == 0 and (folder / "gcd.sock").is_socket()


def test_a_file_in_the_sockets_place_is_kept(site):
    site.socket.write_text("precious")
    assert "exists and is not a socket" in site.run("gcd-stat", status=1)
    assert site.socket.read_text() == "precious"


def test_without_nvrtc(site):
    site.settings["GCD_NVRTC_DIR"] = str(site.directory)
    flags = ("--compile-only", "--target", "sm_90")
    assert "NVRTC was not found" in site.run("gcd-run", *flags, SAMPLE, status=1)
    assert "output 0" in site.emulate(SAMPLE.read_text())


OLD_DRIVER = """
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
int cuDeviceGetAttribute(int *value, int attribute) { *value = attribute == 75 ? 9 : 0; return 0; }
"""
IDLE_FUNCTIONS = """cuInit cuGetErrorString cuDeviceGet cuDevicePrimaryCtxRetain cuCtxSynchronize
cuDevicePrimaryCtxRelease_v2 cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuModuleLoadData cuMemcpy
cuModuleGetFunction cuModuleUnload cuLaunchKernel cuMemAllocAsync cuMemFreeAsync"""


def test_old_driver_is_named_with_nvrtc(site):
    source = OLD_DRIVER + "".join(
        f"int {name}() {{ return 0; }}\n" for name in IDLE_FUNCTIONS.split()
    )
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", site.directory / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    nvrtc = site.stats()["nvrtc"]
    complaint = site.run("gcd-run", SAMPLE, status=1, env={"LD_LIBRARY_PATH": str(site.directory)})
    assert f"supports CUDA 11.4, which is too old for kernels from NVRTC {nvrtc}" in complaint
