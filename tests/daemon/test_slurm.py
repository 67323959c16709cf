"""The scripts in deploy/slurm/, under a real Slurm in namespaces of its own."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import programs
from support.programs import ROOT, chain, wait_until
from torch_gcd._install import nvrtc_dir

TOOLS = ("slurmctld", "slurmd", "srun", "munged", "ip", "systemd-sysusers")
SPACES = ("--mount", "--net", "--pid", "--uts")
COMPILE = "gcd-run --compile-only --target=sm_90 -"

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(os.geteuid() != 0, reason="Slurm runs as root"),
    pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"one of {TOOLS} is missing"),
]


class Node:
    def __init__(self, pid):
        self.enter = ["nsenter", f"--target={pid}", *SPACES, "env", "-i", "-C", "/run/work"]
        self.enter += ["PATH=/usr/local/bin:/usr/bin:/bin", "GCD_STRICT=1"]

    def run(self, line, user="root", text=""):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        command = [*self.enter, *become, "sh", "-ec", line]
        done = subprocess.run(command, input=text, text=True, capture_output=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def compile(self, user, settings=""):
        said = self.run(f"{settings} srun {COMPILE}", user, chain("exp"))
        return re.search(r": (\w+), key", said)[1]

    def stats(self):
        return json.loads(self.run("gcd-stat --json"))

    def wait_until_idle(self):
        wait_until(lambda: self.run("sinfo -h -o %T") == "idle\n", "the node is idle")


@pytest.fixture
def node(tmp_path):
    """Every process of the cluster ends with the script, which is their init."""
    script = [ROOT / "tests/daemon/slurm_node.sh", programs.installed_dir() / "bin"]
    command = ["unshare", *SPACES, "--kill-child", "--mount-proc", *script, nvrtc_dir(), tmp_path]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, **pipes) as holder:
        assert holder.stdout.readline() == b"ready\n"
        node = Node(int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text()))
        node.wait_until_idle()
        yield node


def test_jobs_share_a_daemon_that_outlives_them(node):
    assert node.compile("ann") == "miss"
    daemon = node.stats()["pid"]
    assert node.run(f"stat -c %U /proc/{daemon}") == "gcd\n"

    node.run("sbatch --wrap 'touch started; sleep 600'", "ann")
    wait_until(lambda: "started" in node.run("ls"), "the job has started")
    node.run("scancel 2", "ann")
    node.wait_until_idle()

    node.run(f"cat >graph; sbatch --wait --wrap '{COMPILE} <graph'", "ben", chain("exp"))
    assert node.compile("ben", "GCD_JOB=nightly") == "hit"
    assert node.compile("stranger", "GCD_NVRTC_DIR=/run/nvrtc") == "miss"
    stats = node.stats()
    assert stats["pid"] == daemon
    hit_rates = {job: counts["hit_rate"] for job, counts in stats["jobs"].items()}
    assert hit_rates == {"slurm-1": 0, "slurm-3": 1, "nightly": 1}

    node.run(f"kill -KILL {daemon}")
    assert node.compile("ann") == "hit"
    assert node.stats()["pid"] != daemon


def test_a_prolog_that_cannot_start_the_daemon_does_not_drain_the_node(node):
    node.run("echo GCDD_USER=absent >>/etc/default/gcdd")
    assert node.compile("ann", "GCD_NVRTC_DIR=/run/nvrtc") == "miss"
    assert node.run("find /run/gcd -type s || true") == ""
    node.wait_until_idle()
