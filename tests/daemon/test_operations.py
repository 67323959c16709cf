"""Settings, reports, the manual, and the files in deploy/."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.programs import ROOT, chain, wait_until


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"there is no {tool}")


def setting(host, name):
    return tuple(host.stats("settings")[name].values())


def test_settings_show_their_origin(hosts):
    host = hosts(GCD_MAX_SIZE="1.5 GiB", GCD_WORKERS=7)
    host.run("gcdd", "--detach", "--workers=3")
    assert setting(host, "GCD_MAX_SIZE") == (str(3 << 29), "environment")
    assert setting(host, "GCD_WORKERS") == ("3", "flag")
    assert re.search(r"GCD_DEADLINE +300 \(default\)", host.run("gcd-stat", "settings"))


def test_sizes(host):
    """A client reads one as the daemon does, and says what it has read if the two differ."""
    host.stats()
    for size, meaning in {"500M": 5e8, "3gb": 3e9, "1 Ti": 2**40, "1000000": 1e6}.items():
        host.stats(env={"GCD_MAX_SIZE": size})
        assert f"GCD_MAX_SIZE={int(meaning)} is ignored" in host.warnings
    host.stats(env={"GCD_MAX_SIZE": "5120MiB"})
    assert not host.warnings


@pytest.mark.parametrize(
    "bad",
    [
        *(f"GCD_MAX_SIZE={size}" for size in ("big", "5 GiBs", "-1G", "10K", "nan", "G", "1,5G")),
        *("GCD_WORKERS=1.5", "GCD_DEADLINE=0", "GCD_AUTOSTART=no", "GCD_GROUP=no such group"),
    ],
)
def test_bad_setting_is_named(host, bad):
    name, value = bad.split("=")
    complaint = host.run("gcd-stat", status=1, env={name: value})
    assert name in complaint and f"'{value}'" in complaint


def test_client_is_told_once_of_a_setting_that_the_daemon_ignores(host):
    host.stats()
    assert host.compile(chain("exp"), chain("sin"), env={"GCD_DEADLINE": 5, "GCD_JOB": "mine"})
    (warning,) = host.warnings.splitlines()
    assert "GCD_DEADLINE=5 is ignored" in warning and "has 300 (default)" in warning


def test_autostart_off(host):
    assert "GCD_AUTOSTART is 0" in host.run("gcd-stat", status=1, env={"GCD_AUTOSTART": 0})
    assert not host.socket.exists()


def test_only_compiles_run_at_a_lower_priority(hosts):
    pid, usual = hosts(GCD_WORKERS=3).stats()["pid"], os.getpriority(os.PRIO_PROCESS, 0)

    def lowered():
        threads = map(int, os.listdir(f"/proc/{pid}/task"))
        return [thread for thread in threads if os.getpriority(os.PRIO_PROCESS, thread) > usual]

    wait_until(lambda: len(lowered()) == 3, "the workers have started")
    assert pid not in lowered()


@pytest.mark.parametrize(
    ("files", "origin"),
    [
        ("echo max 100000 >cpu.max", "CPU affinity"),
        ("echo 50000 100000 >cpu.max", "cgroup quota"),
        ("echo -1 >cpu/cpu.cfs_quota_us; echo 100000 >cpu/cpu.cfs_period_us", "CPU affinity"),
        ("echo 90000 >cpu/cpu.cfs_quota_us; echo 100000 >cpu/cpu.cfs_period_us", "cgroup quota"),
    ],
)
def test_workers_follow_affinity_and_quota(host, mounts, files, origin):
    cores, controller = len(os.sched_getaffinity(0)), ":cpu[:,]" if "cfs" in files else "::/"
    if cores < 2 or not re.search(controller, Path("/proc/self/cgroup").read_text()):
        pytest.skip("it needs two cores, and this version of cgroups")
    mounts(f"mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir cpu; {files}")
    workers = min(cores, 16) if origin == "CPU affinity" else 2
    assert setting(host, "GCD_WORKERS") == (str(workers), origin)


@pytest.mark.parametrize(("level", "lines"), [("error", 0), ("info", 3)])
def test_log_levels(hosts, level, lines):
    host = hosts(GCD_LOG=level)
    host.compile(chain("exp"), chain("exp"))
    stamped = r"^\d{4}-\d\d-\d\dT[\d:]{8}Z gcdd\[\d+\]: info: (gcdd .* listens|compiled|hit) "
    assert len(re.findall(stamped, host.log(), re.M)) == lines == len(host.log().splitlines())


def test_log_is_bounded(host):
    host.cache.mkdir()
    (host.cache / "gcdd.log").write_text("old\n" * 300_000)
    host.stats()
    wait_until(lambda: host.log().count("\n") == 1, "it is emptied")


def test_jobs_prometheus_and_zero(host):
    host.compile(chain("exp"), chain("exp"), env={"GCD_JOB": "first"})
    host.compile(chain("exp"), env={"GCD_JOB": "second"})
    host.run(*host.compiling(chain("mm")), status=1, env={"GCD_JOB": "third"})
    host.run("gcd-ctl", "stop")
    jobs = host.stats()["jobs"]
    assert {name: job["hit_rate"] for name, job in jobs.items()} == dict(
        first=0.5, second=1, third=0
    )
    assert jobs["third"]["failures"] == 1 and "first: 50.0% of 2" in host.run("gcd-stat")

    kinds, samples = {}, {}
    for line in host.run("gcd-stat", "--prometheus").splitlines():
        if declared := re.fullmatch(r"# TYPE (gcd_\w+) (counter|gauge)", line):
            assert declared[1] not in kinds
            kinds[declared[1]] = declared[2]
        else:
            name, labels, value = re.fullmatch(
                r'(\w+)(\{(?:\w+="[\w.:-]+",?)+\}|) (\S+)', line
            ).groups()
            assert (kinds[name] == "counter") == name.endswith("_total")
            samples[name + labels] = float(value)
    assert (samples["gcd_hits_total"], samples["gcd_entries"]) == (2, 1)
    assert samples['gcd_job_requests_total{gcd_job="first",outcome="misses"}'] == 1

    host.run("gcd-ctl", "zero")
    assert [host.stats()[name] for name in ("requests", "jobs", "entries")] == [0, {}, 1]


def test_watch(host):
    with host.start("gcd-stat", "--watch=1") as watcher:
        requests = (line.split()[1] for line in watcher.stdout if line.startswith(b"requests"))
        assert next(requests) == b"0"
        host.compile(chain("exp"))
        assert b"1" in requests
        watcher.terminate()


def test_two_installations_share_a_cache_and_not_a_daemon(host, mounts, fake_nvrtc):
    newer = host.directory / "newer"
    newer.mkdir()
    for name in ("libnvrtc.so.13", "libnvrtc-builtins.so.13.4"):
        (newer / name).symlink_to(fake_nvrtc / "libnvrtc.so.13")
    host.settings["GCD_SOCKET"] = None
    both = [{"env": {}}, {"env": {"GCD_NVRTC_DIR": newer}}]
    try:
        assert [host.compile(chain("exp"), **how)[0] for how in both * 2] == ["miss"] * 2 + [
            "hit"
        ] * 2
        assert len({host.stats(**how)["pid"] for how in both}) == host.stats()["entries"] == 2
        assert "for another gcd or NVRTC" in host.run("gcd-stat", "why")
    finally:
        host.run("gcd-ctl", "stop", **both[1])


PROGRAMS = ["gcdd", "gcd-ctl", "gcd-run", "gcd-stat"]


def man_page(site, program):
    command = [sys.executable, ROOT / "build-aux/man_page.py", site.programs / program, *PROGRAMS]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("program", PROGRAMS)
def test_man_page_covers_the_help(site, program):
    page = man_page(site, program)
    named = re.findall(r"^  (--[a-z-]+|[a-z]+|GCD_\w+)", site.run(program, "--help"), re.M)
    entries = re.findall(r"^\.TP\n\\fB\\&([\w-]+)", page.replace("\\-", "-"), re.M)
    assert named and entries == named
    assert {"NAME", "SYNOPSIS", "OPTIONS", "EXIT STATUS"} <= set(re.findall(r"\.SH (.*)", page))
    if shutil.which("groff"):
        command = ["groff", "-man", "-ww", "-z"]
        assert not subprocess.run(command, input=page, text=True, capture_output=True).stderr


def test_manual_covers_every_setting_and_figure(host):
    settings = re.findall(r'\{"(GCD_\w+)"', (ROOT / "common/settings.c").read_text())
    pages = "".join(man_page(host, program) for program in PROGRAMS)
    manual = (ROOT / "docs/tools.md").read_text()
    assert settings and [name for name in settings if name not in pages] == []
    assert [name for name in [*settings, *host.stats()] if f"`{name}`" not in manual] == []


@needs("systemd-analyze")
def test_systemd_units_verify(site):
    for unit in ROOT.glob("deploy/systemd/gcdd.*"):
        text = unit.read_text().replace("/usr/local/bin", str(site.programs))
        (site.directory / unit.name).write_text(text)
    command = ["systemd-analyze", "verify", "--man=no", *site.directory.glob("gcdd.*")]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0 and "gcdd" not in checked.stderr, checked.stderr


@needs("systemd-sysusers")
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a user")
def test_manuals_step_makes_the_user(tmp_path):
    """Debian and Ubuntu come without the directory /etc/sysusers.d."""
    (step,) = re.findall(
        "^sudo .*systemd-sysusers$", (ROOT / "docs/operations.md").read_text(), re.M
    )
    (tmp_path / "etc").mkdir()
    step = step.replace("sudo ", "").replace(" /etc", f" {tmp_path}/etc")
    subprocess.run(f"{step} --root={tmp_path}", shell=True, cwd=ROOT, check=True)
    for file in ("passwd", "group"):
        assert re.search("^gcd:", (tmp_path / "etc" / file).read_text(), re.M)


@needs("systemd-socket-activate")
def test_socket_activation(host):
    passed = [f"--setenv={k}={v}" for k, v in host.environment(GCD_SOCKET=None).items()]
    command = ["systemd-socket-activate", "-l", host.socket, *passed, host.programs / "gcdd"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as manager:
        assert b"Listening" in manager.stderr.readline()
        host.settings["GCD_AUTOSTART"] = 0
        try:
            assert host.compile(chain("exp"), chain("exp")) == ["miss", "hit"]
            assert setting(host, "GCD_SOCKET") == (str(host.socket), "service manager")
            assert host.stats()["pid"] == manager.pid
        finally:
            manager.terminate()
        assert manager.wait() == 0, manager.stderr.read()
    assert host.socket.is_socket(), "it is the manager's to remove"


@needs("setpriv")
@pytest.mark.skipif(os.geteuid() != 0, reason="a prolog runs as root")
def test_slurm_prolog(host, mounts):
    settings = host.environment(GCD_SOCKET=None, GCDD_USER=0, GCD_GROUP=0)
    lines = [f"{k}={v}" for k, v in settings.items() if re.match("GCD|FAKE|ASAN", k)]
    (host.directory / "gcdd").write_text("\n".join([*lines, f"PATH={host.programs}:$PATH"]))
    mounts(f"mount -t tmpfs none /etc/default; cp {host.directory}/gcdd /etc/default")
    host.settings |= {"GCD_SOCKET": None, "GCD_CACHE_DIR": None, "GCD_AUTOSTART": 0, "HOME": "/run"}
    host.settings["XDG_CACHE_HOME"] = None
    for job, outcome in enumerate(["miss", "hit"]):
        assert mounts(f"env -i {ROOT}/deploy/slurm/prolog 2>&1") == ""
        label = mounts(f"env -i SLURM_JOB_ID={job} {ROOT}/deploy/slurm/task-prolog").split("=")[1]
        assert host.compile(chain("exp"), env={"GCD_JOB": label.strip()}) == [outcome]
    assert set(host.stats()["jobs"]) == {"slurm-0", "slurm-1"}
    assert "no shared daemon" in mounts(
        f"echo GCDD_USER=- >/etc/default/gcdd; {ROOT}/deploy/slurm/prolog 2>&1"
    )
