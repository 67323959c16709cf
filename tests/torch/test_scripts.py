"""The scripts in tests/scripts/ know nothing of gcd. GCD_DEFAULT=1 alone must put them on it."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from support.programs import ROOT

TWICE = """
import json, pathlib, runpy, sys, torch

with torch.compiler.set_stance("force_eager"):
    eager = runpy.run_path(sys.argv[1])["result"]
assert not sys.modules["torch_gcd"].stats()["frames_traced"]
compiled = runpy.run_path(sys.argv[1])["result"]
torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-4)
assert not torch._dynamo.utils.counters["inductor"], "Inductor has compiled something"
pathlib.Path("stats").write_text(json.dumps(sys.modules["torch_gcd"].stats()))
"""


@pytest.mark.parametrize(
    ("script", "package", "graphs"),
    [
        ("with_trainer", "accelerate", 2),
        ("with_generate", "transformers", 1),
        ("with_accelerate", "accelerate", 1),
        pytest.param("with_lightning", "lightning", 2, marks=pytest.mark.full),
        pytest.param("with_diffusers", "diffusers", 2, marks=pytest.mark.full),
    ],
)
def test_an_unchanged_script_agrees_with_eager(script, package, graphs, tmp_path):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    path = ROOT / f"tests/scripts/{script}.py"
    assert "gcd" not in path.read_text()
    # accelerate allows TF32 when it first sees torch.compile, and so only in one of the runs.
    settings = {"GCD_DEFAULT": "1", "OMP_NUM_THREADS": "1", "NVIDIA_TF32_OVERRIDE": "0"}
    environment = os.environ | settings
    subprocess.run([sys.executable, "-c", TWICE, path], cwd=tmp_path, env=environment, check=True)
    stats = json.loads((tmp_path / "stats").read_text())
    assert stats["direct"] >= graphs
    assert (stats["via_aot"], stats["fallbacks"]) == (0, 0)
