"""What a daemon inherits from the client that starts it binds no other client."""

import os
import resource
import signal
from pathlib import Path

import pytest
from support import programs
from support.programs import chain, wait_until


def limit(which, value, hard=True):
    return lambda: resource.setrlimit(
        which, (value, value if hard else resource.getrlimit(which)[1])
    )


CRAMPS = {
    "memory": limit(resource.RLIMIT_AS, 64 << 30),
    "data": limit(resource.RLIMIT_DATA, 64 << 30),
    "file size": limit(resource.RLIMIT_FSIZE, 4096),
    "CPU time": limit(resource.RLIMIT_CPU, 100),
    "stack": limit(resource.RLIMIT_STACK, 1 << 20),
    "open files": limit(resource.RLIMIT_NOFILE, 100),
    "niceness": lambda: os.nice(3),
    "affinity": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
}


@pytest.mark.parametrize("cramp", CRAMPS)
def test_daemon_makes_way_for_a_client_with_more_room(plain, cramp):
    if cramp == "affinity" and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is one core")
    cramped = plain.stats(preexec_fn=CRAMPS[cramp])["pid"]
    plain.compile(chain("sin"), preexec_fn=CRAMPS[cramp])
    assert plain.stats()["pid"] == cramped, "neither its like nor a report replaces it"
    assert plain.compile(chain("exp"), chain("exp")) == ["miss", "hit"] and not plain.warnings
    roomy = plain.stats()["pid"]
    assert plain.compile(chain("exp"), preexec_fn=CRAMPS[cramp]) == ["hit"]
    assert cramped != roomy == plain.stats()["pid"]


@pytest.mark.parametrize("hard", [True, False], ids=["hard", "soft"])
def test_nvrtc_loads_after_a_first_client_with_little_memory(site, hard):
    site.programs = programs.installed_dir() / "bin"
    site.settings["GCD_WORKERS"] = "16"  # whose stacks do not all fit
    first = site.stats(preexec_fn=limit(resource.RLIMIT_AS, 150_000 << 10, hard))["pid"]
    assert site.compile(chain("exp")) == ["miss"]
    assert (site.stats()["pid"] != first, site.stats()["quarantined"]) == (hard, 0)


@pytest.mark.parametrize("how", ["by hand", "no autostart"])
def test_daemon_stays_if_it_is_not_a_clients_to_replace(plain, how):
    start = ["gcdd", "--detach"] if how == "by hand" else ["gcd-stat"]
    plain.run(*start, preexec_fn=CRAMPS["memory"])
    pid = plain.stats()["pid"]
    assert plain.compile(chain("exp"), env={"GCD_AUTOSTART": int(how == "by hand")}) == ["miss"]
    assert plain.stats()["pid"] == pid


def test_signals_umask_and_policy_are_not_inherited(host):
    def spoil():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.umask(0)

    pid = host.stats(preexec_fn=spoil)["pid"]
    assert os.sched_getscheduler(pid) == os.SCHED_OTHER
    assert "Umask:\t0077" in Path(f"/proc/{pid}/status").read_text()
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not host.socket.exists(), "it has stopped")


@pytest.mark.parametrize("misdeed", ["abort", "hang"])
@pytest.mark.parametrize("by_hand", [False, True], ids=["replaced", "restarted"])
def test_quarantine_under_a_low_limit_binds_no_other_daemon(plain, misdeed, by_hand):
    how = {"preexec_fn": CRAMPS["memory"]} if misdeed == "abort" else {"env": {"GCD_DEADLINE": 0.2}}
    if by_hand:
        plain.run("gcdd", "--detach", **how)
    (plain.directory / misdeed).write_text("tanh")
    for _ in range(2):
        assert "in quarantine" in plain.run(*plain.compiling(chain("tanh")), status=1, **how)
    (plain.directory / misdeed).unlink()
    if by_hand:
        plain.run("gcd-ctl", "stop")
    assert plain.compile(chain("tanh")) == ["miss"] and plain.stats()["quarantined"] == 0
