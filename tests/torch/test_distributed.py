"""DDP and FSDP2: two gloo ranks on the emulator, or one NCCL rank on a GPU."""

import json
import subprocess
import sys

import torch
from support import programs

# PyTorch is imported once, and each rank is forked before anything is compiled.
RANKS = """
import copy, json, multiprocessing, sys, torch, torch._dynamo, torch_gcd
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

device, world, store = sys.argv[1], int(sys.argv[2]), sys.argv[3]

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(384, 384), torch.nn.LayerNorm(384)

    def forward(self, x):
        return x + self.norm(self.linear(x)).tanh()

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(Block(), Block(), Block()).to(device, torch.float64)

def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]

def with_ddp(model):
    # Small buckets, so that Dynamo cuts the graph into pieces.
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    return torch.compile(model, backend="gcd")

def with_fsdp(model):
    mesh = init_device_mesh(device, (world,))
    for block in model:
        block.forward = torch.compile(block.forward, backend="gcd")
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)

def rank(number):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=number, world_size=world)
    reference = build()
    data = torch.randn(3, world, 8, 384, dtype=torch.float64, device=device)
    expected = train(reference, data.flatten(1, 2))
    for wrap in (with_ddp, with_fsdp):
        torch.testing.assert_close(train(wrap(build()), data[:, number]), expected)
    dist.destroy_process_group()
    return torch_gcd.stats()

with multiprocessing.get_context("fork").Pool(world) as pool:
    print(json.dumps(pool.map(rank, range(world), chunksize=1)))
"""


def test_ranks_train_as_one_process_would_and_share_their_compiles(tmp_path):
    device, world = ("cuda", 1) if torch.cuda.is_available() else ("cpu", 2)
    site = programs.Site(tmp_path, programs.installed_dir() / "bin")
    command = [sys.executable, "-c", RANKS, device, str(world), tmp_path / "store"]
    environment = site.environment(
        GCD_TARGET="emu", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
    )
    try:
        printed = subprocess.run(
            command, env=environment, text=True, stdout=subprocess.PIPE, check=True, timeout=600
        )
        ranks = json.loads(printed.stdout.splitlines()[-1])
        assert all(stats["direct"] >= 3 and not stats["via_aot"] for stats in ranks)
        assert sum(stats["misses"] for stats in ranks) == site.stats()["entries"]
    finally:
        site.close()
