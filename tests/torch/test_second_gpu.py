"""Tensors on cuda:1 while the current device is 0. CPU tensors and a fake driver play the parts."""

import subprocess
import sys
from pathlib import Path

import torch
from support import fakes

JOB = """
import ctypes, sys
from concurrent.futures import ThreadPoolExecutor

driver = ctypes.CDLL(sys.argv[1])  # before PyTorch can load a real one
import torch, torch_gcd
from torch_gcd import _daemon, _native

shim = ctypes.CDLL(sys.argv[2])
second = _native.open_device(1, sys.argv[2])
_daemon.open_device = lambda _: second
seen = []

@torch.library.custom_op("test::look", mutates_args=())
def look(x: torch.Tensor) -> torch.Tensor:
    seen.append(driver.fake_current_gpu())
    return x.clone()

look.register_fake(torch.empty_like)

def step(x, w):
    return (look(x + 1) * 2, torch.conv1d(x, x) * 3, (w * x).sum())

def backward(loss):
    # As autograd's thread for that device does.
    shim.aoti_torch_create_cuda_guard(1, ctypes.byref(ctypes.c_void_p()))
    loss.backward()
    return driver.fake_current_gpu()

driver.fake_set_device(0)
compiled = torch.compile(step, backend="gcd", options={"cudagraphs": True, "route": "direct"})
x, w = torch.ones(2, 2, 4), torch.ones(4, requires_grad=True)
with ThreadPoolExecutor(1) as autograd:
    for _ in range(4):
        assert autograd.submit(backward, compiled(x, w)[2]).result() == 1
        assert driver.fake_current_gpu() == 0
assert seen == [0] * 4, f"an opaque op saw the current devices {seen}"
assert torch_gcd.stats()["cudagraph_replays"] > 0
"""


def test_the_plan_runs_on_its_gpu_and_the_users_code_sees_the_current_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    driver = fakes.build("daemon/fake_driver.c", tmp_path / "libcuda.so.1")
    pytorch = Path(torch.__file__).parent / "lib/libtorch_cpu.so"
    shim = fakes.build("torch/fake_shim.c", tmp_path / "libshim.so", driver, pytorch)
    subprocess.run([sys.executable, "-c", JOB, driver, shim], check=True)
