"""Ctrl-C ends any wait for the daemon, and leaves nothing behind."""

import os
import signal
import threading
from contextlib import contextmanager

import pytest
import torch
import torch_gcd
from support.signals import suspended
from torch_gcd import _install, _native

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRAPH = "%0 = input f32[4]\n%1 = aten.exp(%0)\noutput %1"


@contextmanager
def interrupted():
    """The exception must end the wait itself, and not come while its failure is handled."""
    ctrl_c = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    ctrl_c.start()
    try:
        with pytest.raises(KeyboardInterrupt) as raised:
            yield
    finally:
        ctrl_c.join()
        signal.signal(signal.SIGINT, earlier)
    assert raised.value.__context__ is None


def test_while_the_daemon_is_frozen(own_daemon, monkeypatch):
    x = torch.ones(8, device=DEVICE)
    torch.compile(torch.cos, backend="gcd")(x)
    monkeypatch.delenv("GCD_STRICT")
    compiled, before = torch.compile(torch.sin, backend="gcd"), torch_gcd.stats()
    with suspended(own_daemon.stats()["pid"]), interrupted():
        compiled(x)
    torch.testing.assert_close(compiled(x), x.sin())
    after = torch_gcd.stats()
    assert (after["fallbacks"], after["misses"]) == (before["fallbacks"], before["misses"] + 1)


def test_while_a_call_waits_for_a_variant(own_daemon):
    compiled, x = torch.compile(torch.sin, backend="gcd"), torch.randn(65, device=DEVICE)
    compiled(x[:64])
    with suspended(own_daemon.stats()["pid"]), interrupted():
        compiled(x[1:])
    torch.testing.assert_close(compiled(x[1:]), x[1:].sin())
    assert own_daemon.stats()["misses"] == 2


def test_while_the_daemon_starts(own_daemon):
    """Its log is a pipe that nobody reads, so it cannot open it."""
    own_daemon.cache.mkdir()
    os.mkfifo(log := own_daemon.cache / "gcdd.log")
    readers = []
    release = threading.Timer(5, lambda: readers.append(os.open(log, os.O_RDONLY | os.O_NONBLOCK)))
    release.start()
    try:
        with interrupted():
            _native.compile(None, GRAPH, "emu", _install.nvrtc_dir())
        assert not readers, "it waited until the daemon got on"
    finally:
        release.cancel()
        readers.append(os.open(log, os.O_RDONLY | os.O_NONBLOCK))
        log.unlink()
    assert _native.compile(None, GRAPH, "emu", _install.nvrtc_dir())[1]["kernels"] == 1
    for reader in readers:
        os.close(reader)
