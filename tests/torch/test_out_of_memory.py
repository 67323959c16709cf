"""Running out of memory raises what eager raises, which batch-size finders know by its words."""

import gc
from contextlib import contextmanager, suppress

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, rand
from torch.nn.attention import SDPBackend, sdpa_kernel

WORDS = (
    "CUDA out of memory. Tried to"
    if DEVICE.type == "cuda"
    else "DefaultCPUAllocator: can't allocate memory"
)


def assert_is_eagers(error):
    with pytest.raises(RuntimeError) as eager:
        torch.empty(1 << 50, dtype=torch.uint8, device=DEVICE)
    assert type(error) is eager.type and len(error.args) == 1
    assert WORDS in error.args[0] and WORDS in str(eager.value)


def upsample(x):
    return F.conv_transpose2d(x, x, stride=1 << 21).sum()


TOO_LARGE = {
    "kernel": lambda x: x.flatten().expand(1 << 42, 4) + 1,
    "product": lambda x: (
        x.view(1, 2, 2).expand(1 << 30, 2, 2) @ x.view(1, 2, 2).repeat(1, 1, 1 << 12)
    ),
    "convolution": upsample,
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x.repeat(1, 1, 1, 4).expand(1 << 40, 1, 2, 8)] * 3
    ),
    "opaque": lambda x: torch.tril_indices(1 << 22, 1 << 22, device=x.device) + x.sum(),
}


@pytest.mark.parametrize("route", ["direct", "aot"])
@pytest.mark.parametrize("step", TOO_LARGE)
def test_forward(step, route):
    compiled = torch.compile(TOO_LARGE[step], backend="gcd", options={"route": route})
    with pytest.raises(RuntimeError) as raised:
        compiled(rand(1, 1, 2, 2))
    assert_is_eagers(raised.value)


def test_backward():
    table = rand(1, 4).expand(1 << 44, 4).requires_grad_()
    row = torch.compile(lambda table: table[3] * 2, backend="gcd")(table)
    with pytest.raises(RuntimeError) as raised:
        row.sum().backward()
    assert_is_eagers(raised.value)


@contextmanager
def full_gpu():
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(DEVICE).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (8 << 20)) / total)
    ballast = []
    try:
        with suppress(torch.OutOfMemoryError):  # what earlier tests have left between their blocks
            while True:
                ballast.append(torch.empty(16 << 20, dtype=torch.uint8, device=DEVICE))
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["convolution", "CUDNN", "FLASH", "EFFICIENT"])
def test_each_library_step_in_each_direction(kernel):
    def function(x, w):
        return (
            F.conv2d(x, w) if kernel == "convolution" else F.scaled_dot_product_attention(x, x, x)
        )

    x = rand(512, 8, 256, 64, dtype=torch.bfloat16).requires_grad_()
    w = rand(8, 8, 1, 1, dtype=torch.bfloat16)
    compiled = torch.compile(function, backend="gcd")
    with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION", SDPBackend.MATH)):
        y = compiled(x, w)
        incoming = torch.ones_like(y)
        for step in (lambda: compiled(x, w), lambda: y.backward(incoming)):
            with full_gpu(), pytest.raises(RuntimeError) as raised:
                step()
            assert_is_eagers(raised.value)


@pytest.mark.gpu
@torch.no_grad()
def test_no_room_for_a_cuda_graphs_workspace():
    x = rand(4096, 4096)
    compiled = torch.compile(lambda x: (x @ x).sum(), backend="gcd", mode="reduce-overhead")
    expected = compiled(x)
    with full_gpu(), pytest.raises(RuntimeError) as raised:
        compiled(x)
    assert_is_eagers(raised.value)
    assert torch.equal(compiled(x), expected)
