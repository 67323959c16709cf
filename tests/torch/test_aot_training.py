"""What trains by way of AOTAutograd."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, Counting, compare, leaf, rand, tensor
from support.gradients import check_gradients, whole
from torch.utils.checkpoint import checkpoint
from torch_gcd import GcdWarning


def test_opaque_steps_without_a_gradient_stay_direct():
    def function(x):
        return (
            x.gather(1, x.cummin(1).indices) * x.detach().cummin(1).values + torch.randn_like(x) * 0
        )

    counts = Counting()
    check_gradients(function, leaf(4, 8), route="auto")
    assert (counts["direct"], counts["opaque_steps"]) == (1, 3)


def test_aot_graphs_come_from_its_cache_the_second_time():
    from torch._dynamo.utils import counters

    def function(x, scale):
        return F.gelu(x.cummin(1).values) * tensor([2.0] * 8) + scale.add_(1)

    hits = []
    for _ in range(2):
        torch.compiler.reset()
        check_gradients(function, leaf(4, 8), rand(8), route="aot")
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits[1] == hits[0] + 1, counters["aot_autograd"]


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_float_that_the_trace_fixes_never_comes_from_the_cache(dynamic):
    def function(x, bound):
        return x.clamp(max=bound) * bound

    compiled = torch.compile(function, backend="gcd", dynamic=dynamic, options={"route": "aot"})
    assert [compiled(tensor([10.0]), s).item() for s in (1.0, 2.0, 3.0, 4.0)] == [1, 4, 9, 16]


def test_equal_outputs_stay_apart():
    def twice(x):
        return x.cummin(0).values, x.cummin(0).values

    compare(torch.compile(twice, backend="gcd", options={"route": "aot"}), twice, leaf(7))


def test_a_write_to_the_imaginary_part_of_a_transposed_tensor():
    def function(x):
        z = torch.complex(x.t(), x.t() * 2)
        z.imag.masked_fill_(z.imag > 0, 3)
        return z.abs()

    check_gradients(function, leaf(3, 4), route="aot")


def through_a_copy(x, state):
    y = (x * state.clone()).sin()
    state.mul_(2)
    return y


def through_a_view(x, state):
    y = (x + state.t()[0, :, None]).sin()
    state[0] = 1
    return y


def moving_average(x, state):
    loss = (x - state).square().mean()
    state.lerp_(x.detach(), 0.1)
    return loss


@pytest.mark.parametrize("budget", [1, 0])
@pytest.mark.parametrize("function", [through_a_copy, through_a_view, moving_average])
def test_backward_sees_an_input_as_it_was_before_a_write(function, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        check_gradients(function, leaf(3, 4), rand(3, 8, dtype=torch.float64)[:, ::2], route="aot")


def test_dropout_in_a_checkpoint():
    def function(x):
        return checkpoint(lambda y: F.dropout(y.exp(), 0.5) * 2, x, use_reentrant=False)

    y = torch.compile(function, backend="gcd", options={"route": "aot"})(x := leaf(64))
    assert 0 < y.count_nonzero() < 64
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("is_apart", [False, True])
def test_an_unused_output_is_reported_unless_it_leads_to_a_used_one(is_apart, recwarn):
    def function(x):
        root = x.sqrt()
        return (x if is_apart else root).sum(), root

    torch.compile(function, backend="gcd", options={"route": "aot"})(leaf(3))[0].backward()
    assert any("detach that output" in str(said.message) for said in recwarn) == is_apart


def test_a_write_through_a_transpose_keeps_the_owners_strides():
    def function(x):
        y = x * 2
        y.transpose(0, 1).zero_()
        return y + 1

    compiled = torch.compile(function, backend="gcd", dynamic=True, options={"route": "aot"})
    compare(compiled, function, leaf(5, 3, 4))


@torch.compiler.allow_in_graph
def doubles_a_leaf(x):
    return x * 2 if x.is_leaf else x * 3


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.div_(2)


def writes_between_uses(w):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        first = w @ w
        with torch.no_grad():
            w.add_(1)
        return first + w @ w


DIFFERENCES = {
    "uses is_leaf": lambda x: doubles_a_leaf(x),
    "writes to its incoming gradient": lambda x: Halving.apply(x).sin(),
    "writes to a weight under autocast": writes_between_uses,
}


@pytest.mark.parametrize("words", DIFFERENCES)
def test_what_may_differ_from_eager_is_warned_of(words):
    with pytest.warns(GcdWarning, match=words):
        whole(DIFFERENCES[words], "aot")(leaf(4, 4, dtype=torch.float32))
