"""Patterns that generated kernels must do well, each against the least time it could take."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from measure import launches_of
from support import oracle
from support.checks import copies

RUNS, STEPS = 5, 4


class Pattern(NamedTuple):
    function: Callable
    inputs: Callable
    passes: int  # the fewest times that a tensor as large as the first input is read or written


def data(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def leaf(*shape):
    return data(*shape).requires_grad_()


def rotate(x, cos, sin):
    x = x.transpose(1, 2)
    return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin


def batch_norm_relu(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


def images():
    x = data(128, 256, 56, 56).contiguous(memory_format=torch.channels_last)
    return [x.requires_grad_(), *(data(256).float().requires_grad_() for _ in range(2))]


PATTERNS = {
    "bias + GELU": Pattern(lambda x, b: F.gelu(x + b), lambda: [data(16384, 3072), data(3072)], 2),
    "SwiGLU": Pattern(lambda a, b: F.silu(a) * b, lambda: [data(4096, 8192), data(4096, 8192)], 3),
    "rotary embedding": Pattern(
        rotate, lambda: [data(16, 1024, 32, 64), data(1024, 64), data(1024, 64)], 2
    ),
    "a + transposed b": Pattern(
        lambda a, b: a + b.t(), lambda: [data(8192, 8192), data(8192, 8192)], 3
    ),
    "softmax, short rows": Pattern(lambda x: x.softmax(-1), lambda: [data(65536, 1024)], 2),
    "softmax, long rows": Pattern(lambda x: x.softmax(-1), lambda: [data(4096, 32768)], 2),
    "RMS norm": Pattern(
        lambda x, w: F.rms_norm(x, (8192,), w), lambda: [data(8192, 8192), data(8192)], 2
    ),
    "column sum": Pattern(lambda x: x.sum(0), lambda: [data(32768, 3072)], 1),
    "layer norm, with backward": Pattern(
        lambda x, w, b: F.layer_norm(x, (768,), w, b),
        lambda: [leaf(65536, 768), leaf(768), leaf(768)],
        5,
    ),
    "dropout + add, with backward": Pattern(
        lambda x, y: F.dropout(x, 0.1) + y, lambda: [leaf(65536, 768), data(65536, 768)], 5
    ),
    "cross entropy, with backward": Pattern(
        lambda x, labels: F.cross_entropy(x.float(), labels),
        lambda: [leaf(8192, 50257), torch.randint(50257, (8192,), device="cuda")],
        3,
    ),
    "batch norm + ReLU, with backward": Pattern(batch_norm_relu, images, 8),
}


def results_of(function, inputs, incoming):
    y, wanted = function(*inputs), [x for x in inputs if x.requires_grad]
    return [y, *(torch.autograd.grad(y, wanted, incoming.to(y.dtype)) if wanted else ())]


def kernel_us(step):
    def steps():
        for _ in range(STEPS):
            step()

    step()
    return statistics.median(launches_of(steps)["kernel_ms"] for _ in range(RUNS)) * 1e3 / STEPS


def bytes_per_us():
    source, target = data(2**29), data(2**29)
    return 2 * source.nbytes / kernel_us(lambda: target.copy_(source))


def agrees(compiled, function, inputs, incoming):
    """Unless it draws random numbers, which are not eager's."""
    got, eager, again = (results_of(f, inputs, incoming) for f in (compiled, function, function))
    if not torch.equal(eager[0], again[0]):
        return None
    exact = results_of(function, copies(inputs, widen=True), incoming)
    rows = zip(got, eager, exact, strict=True)
    return all(oracle.share_of_limit(*row, torch.bfloat16) <= 1 for row in rows)


def measure_pattern(pattern, backends, bandwidth):
    inputs = pattern.inputs()
    incoming = torch.randn_like(pattern.function(*inputs))
    result = {"floor": pattern.passes * inputs[0].nbytes / bandwidth}
    for backend in backends:
        torch.compiler.reset()
        compiled = torch.compile(pattern.function, backend=backend)
        result[backend] = kernel_us(lambda f=compiled: results_of(f, inputs, incoming))
        if backend == "gcd":
            result["agrees"] = agrees(compiled, pattern.function, inputs, incoming)
    return result


def measure_patterns(backends):
    """Microseconds of kernel time, by pattern and backend."""
    torch.manual_seed(0)
    bandwidth = bytes_per_us()
    return {name: measure_pattern(p, backends, bandwidth) for name, p in PATTERNS.items()}
