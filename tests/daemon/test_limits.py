"""Past a limit comes a clear refusal, and no client holds up another."""

import resource
import select
import struct
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import programs, wire
from support.programs import chain, distinct_ops, wait_until
from support.wire import compile_request, gpu_request, message, relu_graph, varint


@pytest.fixture
def connect(host):
    """Opens connections that last to the end of the test."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        yield lambda **how: stack.enter_context(wire.Client(host, start=False, **how))


def hold_compiles(host):
    (host.directory / "hang").write_text("relu")
    return (host.directory / "hang").unlink


def wait_for_queue(host, length):
    wait_until(lambda: host.stats()["queued"] == length, f"{length} requests wait")


def sums(count):
    """Each size expression is the one before it, plus 1."""
    return message((2, b""), *((2, message((1, 2), (2, 2 * i + 1), (3, 2))) for i in range(count)))


TOO_MUCH = {
    "the limits are 1048576 and 256": lambda: relu_graph(more=message((4, b"")) * 2**20),
    "257 symbols": lambda: relu_graph(more=message((1, b"")) * 257),
    "rank 13 passes the limit of 12": lambda: message(
        (3, message((1, message((1, 9), (2, varint(2) * 13)))))
    ),
    "it has over 512 terms": lambda: relu_graph(more=sums(600)),
}


@pytest.mark.parametrize("cause", TOO_MUCH)
def test_graph_past_a_limit(shared, cause):
    with wire.Client(shared) as client:
        assert cause.encode() in client.ask(compile_request(TOO_MUCH[cause]()))


def memory_of(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) << 10


@pytest.mark.full
def test_frame_that_swells_is_refused_within_bounded_memory(plain):
    with wire.Client(plain) as client:
        reply = client.ask(compile_request(message((4, b"")) * 10_000_000))
        assert b"the request needs over 1 GiB" in reply
        assert memory_of(client.daemon_pid(), "VmHWM") < 1.25 * 2**30
        assert not wire.is_failure(client.ask(gpu_request(8)))


@pytest.mark.parametrize("count", [400, pytest.param(2000, marks=pytest.mark.full)])
def test_memory_stays_flat(plain, count):
    """The whole sweep is with the real NVRTC. One compile in four fails."""
    if count == 2000:
        plain.settings["GCD_NVRTC_DIR"] = None
    with wire.Client(plain) as client:
        pid, readings = client.daemon_pid(), []
        for n in range(1, count + 1):
            ops = ["relu" if n % 4 else "mm", *distinct_ops(n), *distinct_ops(n >> 8)]
            assert wire.is_failure(client.ask(gpu_request(n, *ops))) == ("mm" in ops)
            readings.append(memory_of(pid, "VmRSS"))
    print(f"resident MiB: {[reading >> 20 for reading in readings[:: count // 8]]}")
    assert min(readings[count * 3 // 4 :]) < max(readings[: count // 2]) + 2**21 < 150e6


def test_256_clients_at_once_and_one_more_from_the_same_process(host, connect):
    release = hold_compiles(host)
    host.stats()
    clients = [connect() for _ in range(257)]
    for size, client in enumerate(clients[:256], 1):
        client.send(gpu_request(size))
    wait_for_queue(host, 256)
    assert b"limit of 256 waiting requests from one client" in clients[256].ask(gpu_request(1))
    release()
    assert len({wire.compiled(client.receive())[1] for client in clients[:256]}) == 256
    assert host.stats()["refusals"] == 1


FLOOD = """
import sys, types
from support import wire
site = types.SimpleNamespace(socket=sys.argv[1])
for _ in range(256):
    with wire.Client(site, start=False) as client:
        client.send(wire.gpu_request(8))
"""


def test_queue_has_a_limit_and_hits_pass_it(host):
    host.compile(chain("exp"))
    hold_compiles(host)
    for _ in range(3):
        subprocess.run([sys.executable, "-c", FLOOD, host.socket], cwd=programs.ROOT / "tests")
    wait_for_queue(host, 768)
    complaint = host.run(*host.compiling(chain("sin")), status=1)
    assert "limit of 768 requests that wait for a compile" in complaint
    assert host.compile(chain("exp")) == ["hit"]


def test_flood_does_not_starve_another_client(host, connect):
    host.settings["GCD_WORKERS"] = 1
    release = hold_compiles(host)
    host.stats()
    flood = [connect() for _ in range(100)]
    flood[0].send(gpu_request(1))
    wait_until((host.directory / "compiled").exists, "the one worker is held")
    for size, client in enumerate(flood[1:], 2):
        client.send(gpu_request(size, *distinct_ops(size)))
    wait_for_queue(host, 100)
    other = host.start(*host.compiling(chain("tanh")))
    wait_for_queue(host, 101)
    release()
    assert b"miss" in other.communicate()[0]
    assert all(client.receive() for client in flood)
    # Its kernel is asked for once the loop has its plan, by when the worker may be some way on.
    assert (host.directory / "compiled").read_text().split().index("pointwise_tanh") < 50


def with_32_connections(host):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    host.run("gcdd", "--detach", "--workers=1", preexec_fn=few_files)


def test_connections_have_a_limit(host, connect):
    with_32_connections(host)
    release = hold_compiles(host)
    clients = [connect() for _ in range(32)]
    for client in clients:
        client.send(gpu_request(8))
    assert "limit of 32 connections" in host.run("gcd-stat", status=1)
    release()
    assert not any(wire.is_failure(client.receive()) for client in clients)


def test_stalled_connections_make_way(host, connect):
    with_32_connections(host)
    with ExitStack() as stack:
        idle = [stack.enter_context(wire.Client(host, start=False)) for _ in range(32)]
        wait_until(
            lambda: not wire.is_failure(connect(greet=False).ask(wire.hello())), "one gets in"
        )
        assert idle[0].receive() is None and idle[1].ask(gpu_request(8))


def test_promised_frames_share_a_budget(host, connect):
    host.stats()
    hogs = [connect() for _ in range(9)]
    for hog in hogs:
        hog.socket.sendall(struct.pack("<I", 256 << 20))
    (loser,), _, _ = select.select([hog.socket for hog in hogs], [], [], 120)
    reply = next(hog for hog in hogs if hog.socket is loser).receive()
    assert reply is None or b"limit of 2 GiB for requests and replies" in reply
    assert host.compile(chain("exp")) == ["miss"]
    large = message((99, bytes(2 << 20)))
    wait_until(lambda: b"does not know" in connect().ask(large), "a hog has made way")


def test_client_that_never_reads_holds_up_nobody_and_no_stop(host, connect):
    host.settings["FAKE_PADDING"] = 4_000_000
    host.stats()
    deaf = connect()
    for _ in range(50):
        deaf.send(gpu_request(8))
    wait_until(lambda: host.stats()["misses"], "its first reply is stuck")
    assert not wire.is_failure(connect().ask(gpu_request(8))) and host.stats()["requests"] == 2
    assert host.run("gcd-ctl", "stop") == "stopped\n"


def test_programs_that_nvrtc_rejects_are_destroyed(host):
    """LeakSanitizer would name the fake NVRTC's copy of the source when the daemon stops."""
    (host.directory / "fail").write_text("pointwise")
    for size in range(1, 4):
        assert "told to fail" in host.run(*host.compiling(chain("exp", size=size)), status=1)
    assert host.stats()["failures"] == 3
