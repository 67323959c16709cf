"""What trains by way of AOTAutograd."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import Counting, leaf, rand, tensor
from support.gradients import check_gradients, direct


class Sixfold(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return g * 6


@torch.compiler.allow_in_graph
def hidden_function(x):
    return Sixfold.apply(x)


@torch.library.custom_op("gcd_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

INDIRECT = {
    "function": lambda x: Sixfold.apply(x.sin()).cos(),
    "hidden_function": lambda x: hidden_function(x.sin()).cos(),
    "custom_op": lambda x: cube(x.sin()) + 1,
    "opaque_op": lambda x: x.sin().sort(1).values * 2,
    "complex_numbers": lambda x: torch.fft.rfft(x).abs() + x.sum(),
}


@pytest.mark.parametrize("name", INDIRECT)
def test_trains_through_aot(name):
    counts = Counting()
    check_gradients(INDIRECT[name], leaf(4, 8), route="auto")
    assert (counts["direct"], counts["via_aot"]) == (0, 1)


def test_a_subclass_trains_through_aot():
    from torch.testing._internal.two_tensor import TwoTensor

    x = TwoTensor(rand(4, 8), rand(4, 8)).requires_grad_()
    torch.compile(lambda x: x.sin().sum(), backend="gcd")(x).backward()
    torch.testing.assert_close((x.grad.a, x.grad.b), (x.a.cos(), x.b.cos()))


def test_opaque_steps_without_a_gradient_stay_direct():
    def function(x):
        return x.gather(1, x.argsort(1)) * x.detach().sort().values + torch.randn_like(x) * 0

    counts = Counting()
    check_gradients(function, leaf(4, 8), route="auto")
    assert (counts["direct"], counts["opaque_steps"]) == (1, 3)


def test_deterministic_mode_has_no_atomic_additions():
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(Exception, match="in an order that varies"):
            direct(F.embedding)(tensor([1, 1]), leaf(4, 8))
        check_gradients(F.embedding, tensor([1, 1]), leaf(4, 8), route="auto")
    finally:
        torch.use_deterministic_algorithms(False)


def test_aot_graphs_come_from_its_cache_the_second_time():
    from torch._dynamo.utils import counters

    def function(x, scale):
        return F.gelu(x.sort(1).values) * tensor([2.0] * 8) + scale.add_(1)

    hits = []
    for _ in range(2):
        torch.compiler.reset()
        check_gradients(function, leaf(4, 8), rand(8), route="auto")
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits[1] == hits[0] + 1, counters["aot_autograd"]
