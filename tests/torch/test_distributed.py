"""Programs of several ranks. Each test's first function is what a rank does."""

import copy
import re
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_gcd
from support.ranks import run_on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

collectives = torch.ops._c10d_functional


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(384, 384), torch.nn.LayerNorm(384)

    def forward(self, x):
        return x + self.norm(self.linear(x)).tanh()


def build(device):
    torch.manual_seed(0)
    return torch.nn.Sequential(Block(), Block(), Block()).to(device, torch.float64)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def whole_mesh(device):
    return init_device_mesh(device, (dist.get_world_size(),))


def with_ddp(model, device):
    # Small buckets, so that Dynamo cuts the graph into pieces.
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    return torch.compile(model, backend="gcd")


def with_fsdp(model, device):
    mesh = whole_mesh(device)
    for block in model:
        block.forward = torch.compile(block.forward, backend="gcd")
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def data_parallel(rank, device):
    reference = build(device)
    data = torch.randn(3, dist.get_world_size(), 8, 384, dtype=torch.float64, device=device)
    expected = train(reference, data.flatten(1, 2))
    for wrap in (with_ddp, with_fsdp):
        torch.testing.assert_close(train(wrap(build(device), device), data[:, rank]), expected)


def test_ranks_train_as_one_process_would_and_share_their_compiles(own_daemon):
    ranks = run_on_ranks(data_parallel, own_daemon)
    assert all(stats["direct"] >= 3 and not stats["via_aot"] for stats in ranks)
    assert sum(stats["misses"] for stats in ranks) == own_daemon.stats()["entries"]


def overlapping(x, group):
    total = functional.all_reduce(x.sin(), "sum", group)
    whole = functional.all_gather_tensor(x.cos(), 0, group)[1:]
    part = functional.reduce_scatter_tensor(x.exp(), "sum", 0, group)
    return (x @ x.t()).tanh() @ total, whole * 2, part


def exchanging(x, group):
    return functional.all_to_all_single(x * 2, None, None, group).sin() + x


def with_other_strides(x, group):
    return functional.broadcast(x.detach().t() * 2, 1 % group.size(), group) + x.t()


def writing_to_the_operand(x, group):
    y = x.detach() * 2
    dist.all_reduce(y, group=group)
    whole = collectives.wait_tensor(
        collectives.all_gather_into_tensor(y, group.size(), group.group_name)
    )
    y.zero_()
    return whole.sum() * x, y


def functional_collectives(rank, device):
    """Each rank is late in its turn, so that the other would read a result before it is there."""
    torch.manual_seed(rank)
    for function in (overlapping, exchanging, with_other_strides, writing_to_the_operand):
        for route in ("direct", "aot"):
            options = {"route": route, "cudagraphs": True}
            compiled = torch.compile(function, backend="gcd", fullgraph=True, options=options)
            for turn in range(5):
                x, runs = torch.randn(4, 6, device=device, requires_grad=True), []
                for callee in (function, compiled):
                    time.sleep(0.02 * (turn % 2 == rank))
                    ys = [y * 1 for y in callee(x, dist.group.WORLD)]
                    time.sleep(0.02 * (turn % 2 == rank))
                    runs.append((ys, torch.autograd.grad(sum(y.square().sum() for y in ys), x)))
                torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)


def test_functional_collectives(own_daemon):
    ranks = run_on_ranks(functional_collectives, own_daemon)
    assert all(stats["direct"] >= 4 and stats["via_aot"] == 4 for stats in ranks)


def tensor_parallel(rank, device):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 8)
    whole, mesh = torch.nn.Sequential(*layers).to(device, torch.float64), whole_mesh(device)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = torch.compile(
        parallel.parallelize_module(copy.deepcopy(whole), mesh, plan), backend="gcd", fullgraph=True
    )
    data = torch.randn(3, 6, 8, dtype=torch.float64, device=device)
    with torch.no_grad():
        for x in (data[0], data[1, :4], data[2, :5]):
            torch.testing.assert_close(model(x), whole(x))
        gather = torch.compile(lambda x: x.sin().redistribute(mesh, [Replicate()]), backend="gcd")
        result = gather(distribute_tensor(data[0], mesh, [Shard(0)]))
    assert result.placements == (Replicate(),) and not torch_gcd.stats()["via_aot"]
    torch.testing.assert_close(result.to_local(), data[0].sin())
    torch.testing.assert_close(train(model, data), train(whole, data))


@pytest.mark.full
def test_dtensors_infer_on_the_direct_route_and_train_via_aot(own_daemon):
    ranks = run_on_ranks(tensor_parallel, own_daemon)
    assert all(stats["direct"] == 3 and stats["via_aot"] == 1 for stats in ranks)


def test_a_wait_comes_just_before_its_result_is_needed(graphs, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = torch.randn(4, 6, device="cuda" if torch.cuda.is_available() else "cpu")
        torch.compile(overlapping, backend="gcd")(x.requires_grad_(), dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    forward = re.sub(r"gcd\.backward.*?gcd\.attach", "", graphs[0][0], flags=re.DOTALL)
    ops = re.findall(r"\b(?:wait_tensor|tanh|mul)\b", forward)
    assert ops[:4] == ["tanh", "wait_tensor", "wait_tensor", "mul"]
