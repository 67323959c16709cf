"""The benchmark still runs. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys

import pytest
from support import programs


def test_small_workloads_are_measured_and_checked(tmp_path):
    results = tmp_path / "results.json"
    parts = ["actor-train:gcd,eager", "decode-int4:gcd"]
    command = [programs.ROOT / "tests/bench", *parts, "--small", "--jobs=3", f"--json={results}"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "| decode-int4 | gcd | yes |" in done.stdout
    steps = json.loads(results.read_text())["steps"]
    assert {name: list(sides) for name, sides in steps.items()} == {
        "actor-train": ["gcd", "eager"],
        "decode-int4": ["gcd"],
    }
    for sides in steps.values():
        assert sides["gcd"]["agrees"] and sides["gcd"]["stats"]["direct"] == 1


@pytest.mark.full
def test_restarts_and_exports(tmp_path):
    results = tmp_path / "results.json"
    flags = ["--sides=gcd", "--small", "--restarts", f"--json={results}"]
    command = [sys.executable, programs.ROOT / "tests/bench", "actor-train", "export", *flags]
    subprocess.run(command, check=True, timeout=900)
    found = json.loads(results.read_text())
    assert found["restarts"]["actor-train"]["gcd"]["stats"]["frames_traced"] == 0
    assert [sides["gcd"]["agrees"] for sides in found["export"].values()] == [True] * 3
    assert "step_ms" in found["export"]["decode-b1"]["torch.compile"]
