"""autograd.Function on the direct route."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, Counting, leaf, rand
from support.gradients import (
    check_gradients,
    compare_gradients,
    direct,
    each_way,
    same_as_eager,
    whole,
)
from torch.utils.checkpoint import checkpoint
from torch_gcd import GcdWarning


def function(forward, backward):
    """`forward` gives its results and then what to save, and `backward` takes those first."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            results, saved = forward(*args)
            ctx.save_for_backward(*saved)
            return results

        @staticmethod
        def backward(ctx, *incoming):
            return backward(*ctx.saved_tensors, *incoming)

    return Custom.apply


rounded = function(lambda x: (x.round(), ()), lambda g: g)
reversed_ = function(lambda x: (x.view_as(x), ()), lambda g: -2 * g)
clipped = function(lambda x: (x, ()), lambda g: g.clamp(-0.5, 0.5))
product = function(lambda x, w: (x @ w, (x, w)), lambda x, w, g: (g @ w.t(), 3 * x.t() @ g))
halves = function(lambda x: ((x.sin(), x.cos()), (x,)), lambda x, a, b: a.exp() * x + b.exp())
constant = function(lambda x: (x * 2, (x,)), lambda x, g: x + 1)
ignoring = function(lambda x, w: (x * w, (w,)), lambda w, g: (g * w, None))
sloppy = function(lambda x, b: (x + b, ()), lambda g: (g.float(), g))
running = function(lambda x: (x + 1, (x,)), lambda x, g: g.cummin(1).values * x.cummin(0).values)
spoiling = function(lambda x: (x * 3, ()), lambda g: g.clone().mul_(2)[:, :].add_(1))
borrowing = function(lambda y, x: (y.view_as(y), ()), lambda g: (None, g))
nested = function(lambda x: (rounded(x) * 2, (x,)), lambda x, g: reversed_(g) * x)


class Top(torch.autograd.Function):
    @staticmethod
    def forward(x, scale):
        values, where = (x * scale).max(1)
        return values, where, values * 2

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.shape, ctx.scale, ctx.where = inputs[0].shape, inputs[1], outputs[1]
        ctx.mark_non_differentiable(outputs[1], outputs[2])

    @staticmethod
    def backward(ctx, g, _, other):
        spread = g.new_zeros(ctx.shape).scatter_(1, ctx.where[:, None], (g + other)[:, None])
        return spread * ctx.scale, None


CASES = {
    "straight_through": lambda x, w: rounded(x * 4) @ w,
    "view": lambda x, w: reversed_(x @ w).sin(),
    "view_of_an_input": lambda x, w: reversed_(x) @ w + x.sum(),
    "identity": lambda x, w: clipped(x * 2) @ w,
    "product": lambda x, w: product(x.sin(), w).relu_(),
    "two_results": lambda x, w: halves(x @ w),
    "one_result_unused": lambda x, w: halves(x @ w)[1],
    "ignores_its_gradient": lambda x, w: constant(x @ w),
    "gives_none": lambda x, w: ignoring(x, w[:, 0]),
    "needs_a_sum_and_a_cast": lambda x, w: sloppy(x, w[:, 0]),
    "opaque_steps": lambda x, w: running(x @ w).sin(),
    "writes_in_backward": lambda x, w: spoiling(x @ w),
    "nested": lambda x, w: nested(x @ w),
    "twice": lambda x, w: product(product(x, w), w.t()),
    "context": lambda x, w: Top.apply(x @ w, 3),
    "checkpointed": lambda x, w: checkpoint(lambda y: product(y.exp(), w), x, use_reentrant=False),
}


@each_way
@pytest.mark.parametrize("name", CASES)
def test_a_function_has_its_own_gradient(name, how):
    counts, compiled = Counting(), whole(CASES[name], **how)
    compare_gradients(compiled, CASES[name], leaf(3, 4), leaf(4, 5))
    assert counts["opaque_steps"] == (2 if name == "opaque_steps" else 0)


@pytest.mark.parametrize("used", [[0], [1], [2], [3], [1, 2]])
def test_a_backward_runs_only_if_a_gradient_reaches_it(used):
    def several(x):
        return x.sum(), *halves(x), constant(x) + running(x)

    compare_gradients(direct(several), several, leaf(3, 4), used=used)


def test_a_backward_is_fused_with_its_neighbours(graphs):
    check_gradients(lambda x: rounded(x.exp()).sin(), leaf(3, 4))
    assert graphs[-1][1]["kernels"] == 2


def test_backward_does_not_run_under_forwards_autocast():
    wide = function(lambda x, w: (x @ w, (w,)), lambda w, g: (g.float() @ w.t(), None))

    def script(callee):
        x, w = leaf(8, 16, dtype=torch.float32), rand(16, 8)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y = callee(x, w)
        return torch.autograd.grad(y.float().sum(), x)

    same_as_eager(script, lambda x, w: wide(x, w) * 2)


def test_a_retained_backward_runs_again():
    def script(callee):
        x = leaf(3, 4)
        y = callee(x).sum()
        return [torch.autograd.grad(y, x, retain_graph=True) for _ in range(3)]

    same_as_eager(script, lambda x: running(x.exp()))


def test_a_backward_draws_its_own_random_numbers():
    noisy = function(lambda x: (x * 1, ()), lambda g: F.dropout(g, 0.5))
    x = leaf(4000)
    (gradient,) = torch.autograd.grad(direct(lambda x: noisy(x).sum())(x), x)
    assert set(gradient.tolist()) == {0, 2} and abs(gradient.mean() - 1) < 0.1


def write_to_the_operand(x):
    y = x.detach() * 2
    z = borrowing(y, x)
    y.add_(1)
    return z.detach() * x


def none_for_an_earlier_backward(x):
    return ignoring(x, constant(x).sin())


@pytest.mark.parametrize("function", [write_to_the_operand, none_for_an_earlier_backward])
def test_what_a_plan_would_get_wrong_leaves_the_route(function):
    counts = Counting()
    compare_gradients(torch.compile(function, backend="gcd", fullgraph=True), function, leaf(3, 4))
    assert counts["via_aot"] == 1


@pytest.mark.parametrize("backward", [lambda g: g.mul_(2), lambda g: (g[0].zero_(), g * 2)[1]])
def test_a_write_to_the_incoming_gradient_reaches_those_that_share_it(backward):
    overwriting = function(lambda x: (x * 2, ()), backward)

    def shared(x):
        return (x.sin() + overwriting(x)) * 3

    with pytest.warns(GcdWarning, match="incoming gradient"):
        compare_gradients(whole(shared, "auto"), shared, leaf(3, 4))
