"""A call that needs another variant of its kernels, while the daemon cannot give it."""

import os
import signal

import pytest
import torch
import torch_gcd
from support.checks import rand


@pytest.fixture
def freeze(monkeypatch, own_daemon):
    """Gives a function that stops the daemon. A spare one ends by itself."""
    monkeypatch.setenv("GCD_IDLE_TIMEOUT", "5")
    monkeypatch.delenv("GCD_STRICT")
    frozen = []

    def stop():
        frozen.append(own_daemon.stats()["pid"])
        os.kill(frozen[0], signal.SIGSTOP)

    yield stop
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.full
def test_backward_turns_to_a_spare_daemon(freeze):
    x = rand(8).requires_grad_()
    _, auxiliary = torch.compile(lambda x: (x.sum(), x.sin()), backend="gcd")(x)
    freeze()
    auxiliary.sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_a_size_class_that_cannot_be_had_costs_only_speed(freeze, monkeypatch):
    compiled = torch.compile(lambda x, w: x @ w.t(), backend="gcd")
    w, many = torch.nn.Parameter(rand(4096, 16), requires_grad=False), rand(40, 16)
    torch._dynamo.mark_dynamic(many, 0)
    compiled(many, w)
    freeze()
    monkeypatch.setenv("GCD_TIMEOUT", "0.1")
    monkeypatch.setenv("GCD_STRICT", "1")
    torch.testing.assert_close(compiled(few := rand(3, 16), w), few @ w.t())


def test_forward_runs_uncompiled_and_does_not_ask_each_time(freeze, monkeypatch):
    compiled, x = torch.compile(lambda x: x + 1, backend="gcd"), rand(1025)
    compiled(x[:-1])
    freeze()
    monkeypatch.setenv("GCD_TIMEOUT", "0.1")
    with pytest.warns(torch_gcd.GcdWarning, match="daemon"):
        assert torch.equal(compiled(x[1:]), x[1:] + 1)
    monkeypatch.setenv("GCD_TIMEOUT", "never")
    monkeypatch.setenv("GCD_STRICT", "1")
    with pytest.raises(torch_gcd.GcdError, match="daemon"):
        compiled(x[1:])
