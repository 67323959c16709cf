"""What goes on while kernels compile. Dynamo builds its guards. Under options={"wait": False} a
graph runs uncompiled until the kernels are there, and compiled from then on."""

import itertools
import json
import multiprocessing
import subprocess
import sys
import threading

import pytest
import torch
import torch_gcd
from support import programs
from support.programs import wait_until
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.guards import CheckFunctionManager
from torch.utils.checkpoint import checkpoint
from torch_gcd import _native
from torch_gcd._run.wait import Pending

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def gate(monkeypatch, own_daemon):
    """An empty cache, and kernels that are asked for only once the gate is set."""
    gate, ask = threading.Event(), Pending._ask
    monkeypatch.setattr(Pending, "_ask", lambda pending: gate.wait() and ask(pending))
    yield gate
    gate.set()


def early_calls():
    return torch_gcd.stats()["early_calls"]


def until_switched(step):
    def has_switched():
        before = early_calls()
        step()
        return early_calls() == before

    wait_until(has_switched, "it switches over")


def layer(x, calls):
    calls.add_(1)
    return (x * x).sin()


def test_dynamo_builds_its_guards_meanwhile(gate, monkeypatch):
    build = CheckFunctionManager.__init__
    monkeypatch.setattr(
        CheckFunctionManager, "__init__", lambda *a, **k: gate.set() or build(*a, **k)
    )
    waited, join = [], Pending.load
    monkeypatch.setattr(Pending, "load", lambda p: waited.append(gate.is_set()) or join(p))
    x, before = torch.randn(5, device=DEVICE, requires_grad=True), early_calls()
    y = torch.compile(torch.sin, backend="gcd")(x)
    assert waited == [True] and early_calls() == before and y.grad_fn.name() != "SinBackward0"


def replan(*arguments, compile=_native.compile):
    handle, summary = compile(*arguments)
    return handle, summary | {"mutated": [0]}


def give_up(*_):
    raise _native.Error("NVRTC gave up", 5, -1, False)


@pytest.mark.parametrize(("fault", "told"), [(give_up, "NVRTC gave up"), (replan, "was replaced")])
def test_a_failure_after_the_trace_is_the_backends(gate, monkeypatch, fault, told):
    x, compiled = torch.randn(3, device=DEVICE), torch.compile(torch.cos, backend="gcd")
    monkeypatch.setattr(_native, "compile", fault)
    misses = torch_gcd.stats()["misses"]
    gate.set()
    with pytest.raises(BackendCompilerFailed, match=f"'gcd' raised:\nGcdError: .*{told}") as raised:
        compiled(x)
    assert isinstance(raised.value.inner_exception, torch_gcd.GcdError)
    assert torch_gcd.stats()["misses"] == misses + (fault is replan)
    monkeypatch.delenv("GCD_STRICT")
    with pytest.warns(torch_gcd.GcdWarning, match=told):
        assert torch.equal(torch.compile(torch.tan, backend="gcd")(x), x.tan())


def test_a_graph_that_another_job_compiles_meanwhile_is_no_miss(gate, monkeypatch):
    ask = Pending._ask
    monkeypatch.setattr(Pending, "_ask", lambda p: _native.compile(None, *p._request) and ask(p))
    gate.set()
    before = torch_gcd.stats()
    torch.compile(torch.sin, backend="gcd")(torch.ones(3, device=DEVICE))
    assert [torch_gcd.stats()[key] - before[key] for key in ("misses", "hits")] == [0, 1]


@pytest.mark.parametrize("route", ["direct", pytest.param("aot", marks=pytest.mark.full)])
def test_runs_uncompiled_and_then_switches_over(gate, route):
    x, calls = torch.randn(5, device=DEVICE, requires_grad=True), torch.zeros(1, device=DEVICE)
    counter, nodes = itertools.count(1), []

    def step():
        y = compiled(x, calls)
        nodes.append(y.grad_fn.name())
        gradient = torch.autograd.grad(y.sum(), x)[0]
        expected = ((x * x).sin(), 2 * x * (x * x).cos(), next(counter))
        torch.testing.assert_close((y, gradient, int(calls)), expected)

    options, before = {"wait": False, "route": route}, early_calls()
    compiled = torch.compile(layer, backend="gcd", options=options)
    step(), step()
    assert early_calls() == before + 2 and nodes == ["SinBackward0"] * 2
    gate.set()
    until_switched(step)
    assert nodes[-1] != "SinBackward0"

    gate.clear()
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="gcd", options=options)
    step()
    assert nodes[-1] != "SinBackward0", "a hit is used at once"


def test_the_kernels_are_asked_for_once(gate):
    """If the cache could not store them, a second request would compile on the caller's time."""
    compiled, x = (
        torch.compile(torch.sin, backend="gcd", options={"wait": False}),
        torch.ones(3, device=DEVICE),
    )
    gate.set()
    until_switched(lambda: compiled(x))
    assert json.loads(subprocess.check_output(["gcd-stat", "--json"]))["requests"] == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_call_waits(gate, reentrant):
    compiled = torch.compile(
        lambda x: torch.nn.functional.dropout(x, 0.5), backend="gcd", options={"wait": False}
    )
    x, before = torch.ones(64, device=DEVICE, requires_grad=True), early_calls()
    gate.set()
    y = checkpoint(compiled, x, use_reentrant=reentrant)
    y.sum().backward()
    assert early_calls() == before and torch.equal(x.grad, y)


def test_late_failure_raises_or_falls_back(gate, monkeypatch):
    x, fallbacks = torch.randn(3, device=DEVICE), torch_gcd.stats()["fallbacks"]
    compiled = torch.compile(torch.cos, backend="gcd", options={"wait": False})
    compiled(x)
    monkeypatch.setattr(_native, "compile", give_up)
    gate.set()
    with pytest.raises(torch_gcd.GcdError, match="NVRTC gave up"):
        until_switched(lambda: compiled(x))
    monkeypatch.delenv("GCD_STRICT")
    with pytest.warns(torch_gcd.GcdWarning, match="NVRTC gave up"):
        assert all(torch.equal(compiled(x), x.cos()) for _ in range(2))
    assert torch_gcd.stats()["fallbacks"] == fallbacks + 1


LEAVES_EARLY = """
import os, torch, torch_gcd
compiled = torch.compile(torch.sin, backend="gcd", options={"wait": False})
compiled(torch.ones(3))
while not os.path.exists("gate.reached"):
    compiled(torch.ones(3))
if os.fork() == 0:  # as a DataLoader's worker would
    torch_gcd._native.ops(torch_gcd._install.nvrtc_dir())
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.full
def test_neither_a_forked_child_nor_exit_waits_for_a_compile(tmp_path):
    site = programs.Site(tmp_path, programs.installed_dir() / "bin")
    gate = programs.gated_compiler(site)
    try:
        environment = site.environment(GCD_TARGET="emu")
        subprocess.run(
            [sys.executable, "-c", LEAVES_EARLY], env=environment, cwd=tmp_path, check=True
        )
        assert site.stats()["queued"] == 1
    finally:
        gate.touch()
        site.close()


@pytest.mark.skipif(DEVICE == "cuda", reason="a forked child cannot use CUDA")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_child_that_is_forked_during_a_compile_switches_over_too(gate):
    compiled, x = torch.compile(torch.tan, backend="gcd", options={"wait": False}), torch.ones(3)
    compiled(x)

    def child():
        gate.set()
        until_switched(lambda: torch.testing.assert_close(compiled(x), x.tan()))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
