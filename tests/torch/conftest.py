"""These tests run on the GPU if there is one, and otherwise on the emulator."""

import os
import zlib

import pytest
import torch
from support import programs
from torch_gcd import _daemon, _errors, _install, _native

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
def graphs(monkeypatch, sanitized, request):
    """The text and summary of each graph that the test compiles.

    Afterwards each is also compiled by NVRTC, and run on made-up inputs under the sanitizers: for a
    fixed sixth of the tests, and for all under --full.
    """
    seen = []
    compile_graph = _daemon.compile_graph

    def note(source, *rest):
        program, summary = compile_graph(source, *rest)
        seen.append((source, summary))
        return program, summary

    monkeypatch.setattr(_daemon, "compile_graph", note)
    monkeypatch.setattr(_errors, "_warned", set())
    for name, result in DYNAMOS_TELEMETRY.items():
        monkeypatch.setattr(f"torch._dynamo.{name}", lambda *_, r=result: r, raising=False)
    torch.compiler.reset()
    torch.manual_seed(0)
    yield seen
    monkeypatch.undo()
    is_chosen = (
        request.config.getoption("--full") or zlib.crc32(request.node.name.encode()) % 6 == 0
    )
    for source, summary in (
        {source: summary for source, summary in seen}.items() if is_chosen else ()
    ):
        if not torch.cuda.is_available():
            _native.compile(None, source, "sm_90", _install.nvrtc_dir())
        # Made-up sizes could break what Dynamo guards, and made-up indices may be out of range.
        if sanitized and not summary["opaque"] and "symbol " not in source:
            complaint = sanitized.emulate(source, status=None)
            assert not complaint or "out of bounds" in complaint or "needs PyTorch" in complaint
