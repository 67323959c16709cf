"""A daemon that freezes holds nobody for long, and one that is only busy is waited for."""

import os
import signal
import time

import pytest
from support import wire
from support.programs import chain, wait_until
from support.signals import suspended

SILENT = "did not answer within"


def start_hanging(
    host,
):
    (host.directory / "hang").write_text("tanh")
    client = host.start(*host.compiling(chain("tanh")))
    wait_until(lambda: host.stats()["queued"], "its compile is in flight")
    return client


def test_frozen_daemon_is_remembered_until_it_answers(host):
    """The client's last graph comes through a pipe, and so waits until the daemon has thawed."""
    pid, graphs = host.stats()["pid"], [chain("exp", size=size) for size in range(1, 9)]
    with suspended(pid):
        client = host.start(*host.compiling(*graphs), "-", env={"GCD_TIMEOUT": 2})
        began, complaints = time.monotonic(), [client.stderr.readline() for _ in graphs]
        assert time.monotonic() - began < 2 * len(graphs), "each graph had the whole wait"
    assert all(f"{SILENT} 2 seconds".encode() in line for line in complaints)
    assert host.stats()["pid"] == pid
    assert b"-: miss" in client.communicate(chain("sin").encode())[0]


def test_frozen_daemon_that_is_killed_is_replaced_at_once(host):
    os.kill(pid := host.stats()["pid"], signal.SIGSTOP)
    client = host.start(*host.compiling(chain("exp")), "-", env={"GCD_TIMEOUT": 1})
    assert SILENT.encode() in client.stderr.readline()
    os.kill(pid, signal.SIGKILL)
    assert b"-: miss" in client.communicate(chain("sin").encode())[0]


def test_daemon_that_freezes_as_it_starts(host):
    """Its log is a pipe that nobody reads, so it cannot open it."""
    host.cache.mkdir()
    os.mkfifo(log := host.cache / "gcdd.log")
    graphs = [chain("exp", size=size) for size in range(1, 4)]
    client = host.start(*host.compiling(*graphs), env={"GCD_TIMEOUT": 1})
    try:
        assert client.communicate(timeout=30)[1].count(f"{SILENT} 1 seconds".encode()) == 3
    finally:
        reader = os.open(log, os.O_RDONLY | os.O_NONBLOCK)
        log.unlink()
        wait_until(host.socket.exists, "it has got on")
        os.close(reader)
    assert host.compile(graphs[0]) == ["miss"]


def test_daemon_that_freezes_in_mid_compile(host):
    pid, client = host.stats()["pid"], start_hanging(host)
    with suspended(pid):
        assert f"{SILENT} 10 seconds".encode() in client.communicate(timeout=60)[1]


@pytest.mark.full
def test_long_compile_is_waited_for_and_suspension_does_not_count(host):
    pid, client = host.stats()["pid"], start_hanging(host)
    time.sleep(12)
    with suspended(client.pid), suspended(pid):
        time.sleep(12)
    (host.directory / "hang").unlink()
    assert b"miss" in client.communicate()[0]


def test_only_a_client_that_asks_gets_a_pulse(host):
    (host.directory / "hang").write_text("relu")
    with wire.Client(host) as released, wire.Client(host, greet=False) as asking:
        agreed = asking.ask(wire.message((1, wire.message((1, 1), (8, 1)))))
        assert wire.fields(wire.fields(agreed)[2]).get(8)
        released.send(wire.gpu_request(8))
        assert asking.ask(wire.gpu_request(8)) == b""
        (host.directory / "hang").unlink()
        assert wire.compiled(released.receive())
