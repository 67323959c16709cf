"""The benchmark still runs. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys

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
