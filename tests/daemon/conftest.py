"""These tests drive the real programs, built with the sanitizers where tests/run has built them."""

import os
import shutil
import subprocess

import pytest
from support import fakes, programs
from support.fleet import Redis, key_file


def _programs():
    return programs.sanitized_dir() or programs.installed_dir() / "bin"


@pytest.fixture
def site(tmp_path, request):
    """An empty cache, and no daemon yet. CUDA's driver does not start under ASan."""
    on_gpu = request.node.get_closest_marker("gpu")
    site = programs.Site(tmp_path, programs.installed_dir() / "bin" if on_gpu else _programs())
    yield site
    site.close()


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """For tests that do not care what the daemon has seen before."""
    site = programs.Site(tmp_path_factory.mktemp("shared"), _programs())
    yield site
    site.close()


@pytest.fixture(scope="session")
def fake_nvrtc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvrtc")
    library = fakes.build("daemon/fake_nvrtc.c", folder / "libnvrtc.so.13")
    (folder / "libnvrtc-builtins.so.13.0").symlink_to(library.name)
    return folder


@pytest.fixture
def hosts(tmp_path, fake_nvrtc):
    """Makes sites whose NVRTC is fake_nvrtc.c. It obeys and writes files in tmp_path."""
    sites = []

    def make(**settings):
        folder = tmp_path / f"host{len(sites)}" if sites else tmp_path
        folder.mkdir(exist_ok=True)
        sites.append(programs.Site(folder, _programs()))
        sites[-1].settings |= {"GCD_NVRTC_DIR": fake_nvrtc, "FAKE_NVRTC": tmp_path} | settings
        return sites[-1]

    yield make
    (tmp_path / "hang").unlink(missing_ok=True)
    for site in sites:
        site.close()


@pytest.fixture
def host(hosts):
    return hosts()


@pytest.fixture
def plain(host):
    """Without the sanitizers, for a test that weighs the daemon."""
    host.programs = programs.installed_dir() / "bin"
    return host


@pytest.fixture
def mounts(host):
    """Puts the host in a mount namespace, where its own directory is all that it can write to in
    /tmp, and the other places of gcd's defaults are empty. Gives a function that runs a shell
    command there."""
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    script = f"""mount --rbind /tmp /tmp && mount --bind {host.directory} {host.directory} &&
        mount -o remount,bind,ro /tmp &&
        for place in /run /var/tmp /dev/shm; do mount -n -t tmpfs none $place || exit; done &&
        echo ready && exec cat"""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = ["env", "unshare", *as_root, "--mount", "sh", "-c", script]
    with subprocess.Popen(command, **pipes) as holder:
        if holder.stdout.readline() != b"ready\n":
            pytest.skip("this user may not mount file systems")
        enter = ["nsenter", f"--target={holder.pid}", "--mount"]
        enter += ["--user", "--preserve-credentials"] if as_root else []
        host.prefix = enter
        yield lambda line: subprocess.check_output([*enter, "sh", "-ec", line], text=True)
        host.close()
        host.prefix = []
        host.settings |= {"GCD_SOCKET": host.socket, "GCD_CACHE_DIR": host.cache}


@pytest.fixture
def redis(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    server = Redis(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def member(redis, hosts, tmp_path):
    """Makes a host of the fleet. Its patience suits a busy machine."""
    key = key_file(tmp_path / "key", "k" * 32 + "\n")
    usual = {"GCD_REMOTE": redis.url, "GCD_REMOTE_KEY_FILE": key, "GCD_REMOTE_TIMEOUT": 60}
    return lambda **settings: hosts(**usual | settings)
