"""Kills, crashes, hangs and failing calls. None may lose an entry or give a wrong one."""

import itertools
import mmap
import os
import random
import re
import signal
import sqlite3
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support import programs, wire
from support.programs import assert_clean, chain, distinct_ops, wait_until


def compiled(site):
    log = site.directory / "compiled"
    return log.read_text().split() if log.exists() else []


def start_hanging(site, op="tanh"):
    (site.directory / "hang").write_text(op)
    client = site.start(*site.compiling(chain(op)))
    wait_until(lambda: f"pointwise_{op}" in compiled(site), "the compile has begun")
    return client


def kill_daemon(site):
    with suppress(OSError), wire.Client(site, greet=False, start=False) as client:
        os.kill(client.daemon_pid(), signal.SIGKILL)
        return client.receive() is None


def is_listening(site):
    with suppress(OSError), wire.Client(site, greet=False, start=False):
        return True


def assert_intact(site):
    with closing(sqlite3.connect(site.cache / "cache.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert ", 0 damaged" in site.run("gcd-ctl", "verify") and site.stats()["rebuilds"] == 0


@pytest.mark.parametrize("kills", [12, pytest.param(200, marks=pytest.mark.full)])
def test_kills_under_load_lose_nothing_and_fail_nobody(hosts, kills):
    host, rng, enough = hosts(FAKE_PADDING=30_000), random.Random(0), threading.Event()
    acknowledged = [[] for _ in range(3)]

    def job(number):
        for turn in itertools.count():
            old = acknowledged[number][-8:]
            sizes = range(24 * turn + 8 * number + 1, 24 * turn + 8 * number + 9)
            new = [chain(*distinct_ops(size), size=size) for size in sizes]
            assert host.compile(*old, *new)[: len(old)] == ["hit"] * len(old)
            acknowledged[number] += new
            if enough.is_set():
                return

    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(job, number) for number in range(3)]
        try:
            for kill in range(kills):
                # A client gives up on a request that ten daemons in a row have died on.
                if kill % 4 == 0:
                    before = [len(graphs) for graphs in acknowledged]
                    wait_until(
                        lambda before=before: (
                            any(job.done() for job in jobs)
                            or all(len(a) > n for a, n in zip(acknowledged, before, strict=True))
                        ),
                        "each job has got further",
                    )
                time.sleep(rng.uniform(0, 0.08))
                wait_until(lambda: kill_daemon(host) or all(j.done() for j in jobs), "it is killed")
        finally:
            enough.set()
        for finished in jobs:
            finished.result()
    assert {outcome for graphs in acknowledged for outcome in host.compile(*graphs)} == {"hit"}
    assert_intact(host)
    assert host.stats()["quarantined"] == 0


@pytest.mark.parametrize("misdeed", ["abort", "overflow"])
def test_kernel_that_crashes_nvrtc_is_quarantined(host, misdeed):
    host.settings |= dict.fromkeys(["ASAN_OPTIONS", "TSAN_OPTIONS"], "handle_segv=0")
    (host.directory / misdeed).write_text("tanh")
    for graph in (chain("tanh"), "allow tf32\n" + chain("tanh")):
        complaint = host.run(*host.compiling(graph), status=1)
        assert "has crashed or hung the compiler" in complaint
    assert compiled(host) == ["pointwise_tanh"] and "now in quarantine" in host.log()
    assert host.compile(chain("exp")) == ["miss"] and host.stats()["quarantined"] == 1

    (host.directory / misdeed).unlink()
    host.run("gcd-ctl", "evict", re.search(r"evict (\w+)", complaint)[1])
    assert host.compile(chain("tanh")) == ["miss"]


def test_quarantine_needs_no_cache_and_ends_after_a_day(host):
    host.settings["GCD_CACHE_DIR"] = "/proc/nowhere"
    (host.directory / "abort").write_text("tanh")
    assert "in quarantine" in host.run(*host.compiling(chain("tanh")), status=1)
    (host.directory / "abort").unlink()
    (mark,) = Path(f"{host.socket}.quarantine").iterdir()
    os.utime(mark, (0, time.time() - 25 * 3600))
    assert host.compile(chain("tanh")) == ["miss"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGABRT])
def test_being_killed_from_outside_quarantines_nothing(host, number):
    client = start_hanging(host)
    threads = Path(f"/proc/{host.stats()['pid']}/task")
    os.kill(max(int(task.name) for task in threads.iterdir()), number)
    wait_until(lambda: len(compiled(host)) == 2, "another daemon is at it")
    (host.directory / "hang").unlink()
    assert b"miss" in client.communicate()[0] and host.stats()["quarantined"] == 0


def thread_count(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


def test_hung_compile_is_given_up_and_the_daemon_restarts_in_place(hosts):
    host = hosts(GCD_DEADLINE=2, GCD_WORKERS=1)
    pid = host.stats()["pid"]
    threads = thread_count(pid)
    host.settings["GCD_AUTOSTART"] = 0
    hung = start_hanging(host)
    assert host.compile(chain("exp")) == ["miss"]  # by the worker's replacement
    assert b"not compiled within GCD_DEADLINE, 2 seconds" in hung.communicate()[1]
    wait_until(lambda: "restarting" in host.log(), "it restarts")
    assert "in quarantine" in host.run(*host.compiling(chain("tanh")), status=1)
    assert host.compile(chain("exp")) == ["hit"]
    assert host.stats()["pid"] == pid and thread_count(pid) <= threads
    host.run("gcd-ctl", "stop")
    assert not host.socket.exists()


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--dump"]], ids=["compile", "dump"])
def test_deadline_covers_gcds_own_stages(host, flags):
    host.settings["GCD_DEADLINE"] = 0.001
    command = [*host.compiling(chain(*["sin", "cos"] * 50_000)), *flags]
    assert "GCD_DEADLINE" in host.run(*command, status=1)
    assert "has crashed or hung" in host.run(*command, status=1)


def test_failed_compile_is_not_remembered(host):
    (host.directory / "fail").write_text("tanh")
    assert "it was told to fail" in host.run(*host.compiling(chain("tanh")), status=1)
    (host.directory / "fail").unlink()
    assert host.compile(chain("tanh")) == ["miss"]


def test_sigterm_drains_while_a_successor_serves(host):
    daemon = host.start("gcdd")
    wait_until(host.socket.exists, "it listens")
    client = start_hanging(host)
    daemon.terminate()
    wait_until(lambda: not host.socket.exists(), "it has stopped listening")
    assert host.compile(chain("exp")) == ["miss"] and daemon.poll() is None
    (host.directory / "hang").unlink()
    assert b"miss" in client.communicate()[0] and compiled(host).count("pointwise_tanh") == 1
    assert daemon.communicate() == (b"", b"") and daemon.returncode == 0
    assert host.compile(chain("tanh")) == ["hit"]


def test_idle_timer_waits_for_work(hosts):
    host = hosts(GCD_IDLE_TIMEOUT=1, GCD_LOG="info")
    client = start_hanging(host)
    client.kill()
    client.communicate()
    time.sleep(1.6)
    assert host.socket.exists()
    (host.directory / "hang").unlink()
    wait_until(lambda: "idle for" in host.log(), "it stops")
    assert host.compile(chain("tanh")) == ["hit"]


@pytest.mark.parametrize("daemon_too", [False, True], ids=["session", "cgroup"])
def test_job_survives_the_job_that_started_its_daemon(host, daemon_too):
    (host.directory / "hang").write_text("tanh")
    first = host.start(*host.compiling(chain("tanh")), start_new_session=True)
    wait_until(lambda: compiled(host), "the first job's compile has begun")
    second = host.start(*host.compiling(chain("tanh")))
    wait_until(lambda: host.stats()["queued"] == 2, "the second job waits for it")
    os.killpg(first.pid, signal.SIGKILL)
    first.communicate()
    assert not daemon_too or kill_daemon(host)
    (host.directory / "hang").unlink()
    assert (b"miss" if daemon_too else b"joined") in second.communicate()[0]


class Faults:
    """The countdowns of faults.c."""

    def __init__(self, host, kind):
        if not programs.sanitized_dir() or not (host.programs / "tests/daemon").exists():
            pytest.skip("only a test build can inject faults")
        self.host, self.offset = host, 8 * ["allocation", "write"].index(kind)
        host.settings["FAULTS"] = file = host.directory / "faults"
        file.write_bytes(bytes(16))
        with file.open("r+b") as opened:
            self.memory = mmap.mmap(opened.fileno(), 16)

    def sweep(self, step):
        """Arms the Nth call for each turn, until a turn ends before that call."""
        for n in itertools.count(1, step):
            self.left = None
            yield lambda n=n: struct.pack_into("q", self.memory, self.offset, n)
            if self.left > 0:
                assert n > step, "no fault was injected"
                print(f"the calls end before number {n}")
                return

    def disarm(self):
        (self.left,) = struct.unpack_from("q", self.memory, self.offset)
        struct.pack_into("q", self.memory, self.offset, 0)

    def start_daemon(self):
        log = self.host.directory / "log"
        with log.open("w") as file:
            program = self.host.programs / "tests/daemon/gcdd-faulty"
            return subprocess.Popen([program], env=self.host.environment(), stderr=file), log

    def talk(self, requests):
        """None for a request on which the daemon hung up."""
        replies = []
        for request in requests:
            try:
                with wire.Client(self.host, start=False) as client:
                    replies.append(client.ask(request))
            except (ConnectionRefusedError, FileNotFoundError):
                replies.append(None)
        return replies


def assert_right_or_refused(reply, right):
    if reply and wire.is_failure(reply):
        assert b"out of memory" in reply, reply
    elif reply:
        assert wire.compiled(reply)[1] == right


EVERY = {"marks": pytest.mark.full}
OLD, NEW = wire.gpu_request(8), wire.gpu_request(9, "exp")
STATS, LIST, VERIFY, EXPORT = (wire.message((kind, b"")) for kind in (5, 6, 13, 12))


@pytest.mark.parametrize(
    ("kind", "step"), [("allocation", 97), ("write", 1), pytest.param("allocation", 1, **EVERY)]
)
def test_nth_call_fails_while_serving(host, kind, step):
    faults = Faults(host, kind)
    daemon, log = faults.start_daemon()
    wait_until(lambda: faults.talk([OLD])[0], "it serves")
    old, new = (wire.compiled(reply)[1] for reply in faults.talk([OLD, NEW]))
    for arm in faults.sweep(step):
        assert not wire.is_failure(faults.talk([wire.message((15, new[0]))])[0])  # evict
        arm()
        replies = faults.talk([NEW, OLD, STATS, LIST, VERIFY, EXPORT, wire.message((7, old[0]))])
        faults.disarm()
        assert_right_or_refused(replies[0], new)
        assert_right_or_refused(replies[1], old)
        assert kind == "allocation" or not any(map(wire.is_failure, replies))
        again = [wire.compiled(reply) for reply in faults.talk([OLD, NEW, NEW])]
        assert again[::2] == [(True, old), (True, new)]
    assert_intact(host)
    assert (host.stats()["damaged"], host.stats()["pid"]) == (0, daemon.pid)
    daemon.terminate()
    assert daemon.wait() == 0, log.read_text()
    assert_clean(log.read_text())


@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("allocation", 397),
        ("write", 17),
        pytest.param("allocation", 1, **EVERY),
        pytest.param("write", 1, **EVERY),
    ],
)
def test_nth_call_fails_from_start_to_stop(host, kind, step):
    """Each daemon migrates a file of the first schema, and serves from it."""
    faults = Faults(host, kind)
    with wire.Client(host) as client:
        old = wire.compiled(client.ask(OLD))[1]
    host.close()
    with closing(sqlite3.connect(file := host.cache / "cache.db")) as database:
        database.executescript(
            "DROP TABLE jobs; DROP TABLE requesters; DROP INDEX graphs_by_use;"
            "DROP INDEX graph_kernels_by_kernel; PRAGMA user_version = 1"
        )
    first_schema = file.read_bytes()
    for arm in faults.sweep(step):
        file.write_bytes(first_schema)
        arm()
        daemon, log = faults.start_daemon()
        wait_until(lambda d=daemon: is_listening(host) or d.poll() is not None, "it has started")
        assert_right_or_refused(faults.talk([OLD])[0], old)
        daemon.terminate()
        assert daemon.wait() == 0 or re.search("gcdd: .* memory", log.read_text())
        faults.disarm()
        assert_clean(log.read_text())
        with closing(sqlite3.connect(file)) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert database.execute("SELECT count(*) FROM graphs").fetchall() == [(1,)]
        assert "damaged" not in log.read_text()
