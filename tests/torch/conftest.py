"""These tests run on the GPU if there is one, and otherwise on the emulator."""

import functools
import os
import zlib

import pytest
import torch
from support import fresh, programs, sanitizing
from support.checks import Counting
from torch_gcd import _daemon, _errors, _frames, _install, _native

# Importing PyTorch's op database forbids this afterwards.
torch.backends.cudnn.allow_tf32 = False

# These only feed Dynamo's logs, and take nearly half of the time of a small compile.
DYNAMOS_TELEMETRY = {
    "guards.profile_guard_manager": 0.0,
    "utils._get_dynamo_config_for_logging": None,
    "utils._scrubbed_inductor_config_for_logging": None,
}

PLANTED = """<lower lower aten.atan> <pre_grad cse aten.erf> <gradient - asinh_grad>
<post_grad split_reductions aten.amax> <fusion inline aten.expm1>"""


def _site(tmp_path_factory, name, directory):
    site = programs.Site(tmp_path_factory.mktemp(name), directory)
    # A kernel that one worker has compiled is a hit for the others.
    root = tmp_path_factory.getbasetemp()
    site.cache = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / f"{name}-cache"
    site.settings["GCD_CACHE_DIR"] = str(site.cache)
    return site


@pytest.fixture(scope="session", autouse=True)
def daemon(tmp_path_factory):
    site = _site(tmp_path_factory, "daemon", programs.installed_dir() / "bin")
    os.environ.update(site.settings, GCD_STRICT="1", GCD_TARGET="emu")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("aot"))
    # Under GCD_RESTORE=verify, one run of the tests checks the frames that the last has saved.
    os.environ.setdefault("GCD_RESTORE_DIR", str(programs.ROOT / "build"))
    torch.set_num_threads(1)
    yield site
    site.close()


@pytest.fixture
def own_daemon(monkeypatch, tmp_path):
    """An empty cache, and a daemon that no other test uses."""
    site = programs.Site(tmp_path, programs.installed_dir() / "bin")
    for name, value in site.settings.items():
        monkeypatch.setenv(name, value)
    yield site
    site.close()


@pytest.fixture(scope="session")
def fresh_processes(daemon):
    server = fresh.Server()
    yield server
    server.close()


@pytest.fixture
def run(fresh_processes, tmp_path):
    """Runs the program in tmp_path under GCD_RESTORE=1, with a folder of frames of its own."""
    if torch.__version__.partition("+")[0] not in _frames.RELEASES:
        pytest.skip("gcd restores no frames on this release of PyTorch")
    settings = {"GCD_RESTORE": "1", "GCD_RESTORE_DIR": str(tmp_path / "saved")}
    return functools.partial(fresh_processes.run, tmp_path, **settings)


@pytest.fixture(scope="session")
def planted_site(tmp_path_factory):
    if not (program := os.environ.get("GCD_TEST_PLANTED")):
        pytest.skip("a wheel has no daemon with planted faults")
    site = programs.Site(tmp_path_factory.mktemp("planted"), programs.installed_dir() / "bin")
    settings = {"PLANTED": PLANTED, "GCD_NVRTC_DIR": _install.nvrtc_dir()}
    site.run(program, "--detach", env=settings)
    yield site
    site.close()


@pytest.fixture
def planted(planted_site, monkeypatch):
    """The daemon is tests/planted/planted.c, with the faults of PLANTED."""
    for name, value in planted_site.settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GCD_AUTOSTART", "0")
    return planted_site


@pytest.fixture(scope="session")
def sanitized(tmp_path_factory):
    directory = programs.sanitized_dir()
    site = _site(tmp_path_factory, "sanitized", directory) if directory else None
    yield site
    if site:
        site.close()


@pytest.fixture(autouse=True)
def count_frames(request):
    counts = Counting()
    yield
    if os.environ.get("GCD_RESTORE") == "verify":
        frames = request.module.__name__, counts["frames_restored"], counts["frames_traced"]
        request.node.user_properties.append(("frames", frames))


@pytest.fixture(autouse=True)
def graphs(monkeypatch, sanitized, request):
    """The text and summary of each graph that the test compiles.

    Afterwards each is also compiled by NVRTC, and run on the same inputs under the sanitizers: for
    a fixed sixth of the tests unless they are marked, and for all under --full.
    """
    seen = []
    ask = _daemon.request

    def note(source, *args, **kwargs):
        program = ask(source, *args, **kwargs)
        seen.append((source, program.summary))
        return program

    mark = request.node.get_closest_marker("sanitized")
    is_chosen = mark.args[0] if mark else zlib.crc32(request.node.name.encode()) % 6 == 0
    is_chosen = is_chosen or request.config.getoption("--full")
    inputs = sanitizing.record_inputs(monkeypatch) if is_chosen and sanitized else {}
    monkeypatch.setattr(_daemon, "request", note)
    monkeypatch.setattr(_errors, "_warned", set())
    for name, result in DYNAMOS_TELEMETRY.items():
        monkeypatch.setattr(f"torch._dynamo.{name}", lambda *_, r=result: r, raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)
    yield seen
    monkeypatch.undo()
    for source in dict(seen) if is_chosen else ():
        if not torch.cuda.is_available():
            _native.compile(None, source, "sm_90", _install.nvrtc_dir())
        if source in inputs:
            sanitizing.run_again(sanitized, source, inputs[source])
