"""Runs a module's function on several ranks: two with gloo on the emulator, or one with NCCL.

As a script: python -m support.ranks FILE FUNCTION DEVICE RANKS STORE
"""

import json
import multiprocessing
import runpy
import subprocess
import sys

import torch
import torch._dynamo
import torch.distributed as dist
import torch_gcd

from support import programs


def run_on_ranks(function, site):
    """The function is given its rank and the device's type. Gives each rank's statistics."""
    device, world = ("cuda", 1) if torch.cuda.is_available() else ("cpu", 2)
    command = [sys.executable, "-m", __name__, function.__code__.co_filename, function.__name__]
    command += [device, str(world), site.directory / "store"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    how = {"env": site.environment(GCD_TARGET="emu", **settings), "cwd": programs.ROOT / "tests"}
    printed = subprocess.check_output(command, text=True, timeout=600, **how)
    return json.loads(printed.splitlines()[-1])


def _be_rank(rank):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=int(world))
    function(rank, device)
    dist.destroy_process_group()
    return torch_gcd.stats()


if __name__ == "__main__":
    # PyTorch is imported once, and each rank is forked before anything is compiled.
    file, name, device, world, store = sys.argv[1:]
    function = runpy.run_path(file)[name]
    with multiprocessing.get_context("fork").Pool(int(world)) as pool:
        print(json.dumps(pool.map(_be_rank, range(int(world)), chunksize=1)))
