"""Separate PyTorch processes share one cache."""

import subprocess
import sys

from support import programs

# PyTorch is imported once, and each job is forked before anything is compiled.
JOBS = """
import multiprocessing, subprocess, sys, torch, torch._dynamo

def job(_):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0).to(device)
    x = torch.randn(8, 2, 32, device=device)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(layer, backend="gcd")(x), layer(x))
    stats = sys.modules["torch_gcd"].stats()
    return stats["misses"], stats["hits"] + stats["joined"]

def together(count):
    with multiprocessing.get_context("fork").Pool(count, maxtasksperchild=1) as pool:
        print(sorted(pool.map(job, range(count), chunksize=1)))

together(8)
together(1)
subprocess.run([sys.argv[1], "stop"], check=True, stdout=subprocess.DEVNULL)
together(1)
"""


def test_eight_jobs_compile_once_and_later_ones_only_hit(tmp_path):
    site = programs.Site(tmp_path, programs.installed_dir() / "bin")
    command = [sys.executable, "-c", JOBS, site.programs / "gcd-ctl"]
    environment = site.environment(GCD_TARGET="emu", OMP_NUM_THREADS="1")
    try:
        printed = subprocess.run(
            command, env=environment, text=True, stdout=subprocess.PIPE, check=True
        )
        assert printed.stdout.splitlines() == [str([(0, 1)] * 7 + [(1, 0)]), "[(0, 1)]", "[(0, 1)]"]
        assert (site.stats()["requests"], site.stats()["misses"]) == (10, 1)
    finally:
        site.close()
