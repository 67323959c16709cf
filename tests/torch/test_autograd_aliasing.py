"""Gradients through writes, views and changes of grad mode."""

import pytest
import torch
from support.checks import leaf, rand, tensor
from support.gradients import check_gradients, compare_gradients, direct, same_as_eager
from support.random_steps import Reversed, hide, hide_reversed
from torch_gcd import GcdWarning


def writes_to_intermediates(x, w):
    y = x * w
    y[1].mul_(w)
    y.t()[::2] += x.t()[1::2].exp()
    y[0, :3] = 7
    z = torch.zeros_like(x)
    z[2:].copy_(y[:2])
    return y.relu_(), z


def overwritten(x, w):
    return (x * 2).copy_(w), (x * 3).zero_() * w


def unrecorded_writes(x, w):
    y = x * w
    with torch.no_grad():
        y.mul_(3)
        scale = w.exp()
        with torch.enable_grad():
            inner = w * 2
    y.detach()[0].add_(1)
    return y.square() * scale + inner, y.detach() * x


def idle_view_without_grad(x, w):
    y = x * w
    with torch.no_grad():
        same = y.flatten(1)
    return y * x + same * x, x.flatten(1)


def write_to_a_detached_tensor(x, w):
    y = x * 2
    alias = y.detach()
    alias.add_(w)
    return alias.sin(), y.cos()


def views_of_one_result(x, w):
    y = x * w
    return y[0], y.t(), y[1:3].detach(), y[0]


def result_and_its_views(x, w):
    y = x * w
    return y[1:], y, y, y.detach()


def views_of_inputs(x, w):
    return x, x.t()[1:], w.expand(2, 8), x.detach(), (x * w)[:, ::2]


ALIASING = [
    writes_to_intermediates,
    overwritten,
    unrecorded_writes,
    idle_view_without_grad,
    write_to_a_detached_tensor,
    views_of_one_result,
    result_and_its_views,
    views_of_inputs,
]


@pytest.mark.parametrize("function", ALIASING)
def test_mutation_and_aliasing(function):
    check_gradients(function, leaf(4, 8), leaf(8))


@pytest.mark.parametrize("function", [views_of_one_result, result_and_its_views])
def test_a_later_write_reaches_every_alias(function):
    def script(callee):
        x, w = leaf(4, 8), leaf(8)
        first, second, *_ = callee(x, w)
        first.mul_(3)
        return second, torch.autograd.grad(second.square().sum(), (x, w))

    same_as_eager(script, function)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "spread", [lambda x: x[:3].expand(2, 3), lambda x: x.unfold(0, 3, 1)], ids=["expand", "unfold"]
)
def test_a_view_of_an_input_whose_elements_share_memory(spread, dynamic):
    x = spread(rand(4)).requires_grad_()
    row, _ = torch.compile(lambda x: (x[0], x * 2), backend="gcd", dynamic=dynamic)(x)
    row.sum().backward()
    assert x.grad.tolist() == [[1, 1, 1], [0, 0, 0]]


def test_an_expanded_output_rounds_its_gradient_once():
    x = leaf(1, 1, dtype=torch.bfloat16)
    for incoming in ([[256, 1], [-256, 1]], [[256, -256], [1, 1]]):
        y = direct(lambda x: x.expand(2, 2))(x)
        assert torch.autograd.grad(y, x, tensor(incoming, x.dtype))[0].item() == 2


def test_writes_to_inputs():
    def function(hidden, plain, counter, w):
        y = (counter * 1) * w
        hidden.add_(w).mul_(2)
        plain[1:].copy_(hidden[0] * y)
        counter.add_(1)
        return y, hidden[1]

    def script(callee):
        x, w = leaf(6, 8), leaf(8)
        base, plain, counter = x * 2, torch.zeros_like(x), rand(8, dtype=x.dtype)
        y, row = callee(base[2:], plain, counter, w)
        loss = base.sin().sum() + plain.square().sum() + y.sum() + row.exp().sum()
        return base, plain, counter, torch.autograd.grad(loss, (x, w))

    same_as_eager(script, function)


def test_backward_sees_an_input_as_it_was_before_a_write():
    def function(state, w):
        y = state * w
        state.add_(1)
        return y

    state, w = tensor([1.0, 2.0]), tensor([3.0, 4.0]).requires_grad_()
    direct(function)(state, w).sum().backward()
    assert (state.tolist(), w.grad.tolist()) == ([2, 3], [1, 2])


def test_grad_mode_turned_on_inside():
    def script(function):
        x = leaf(8)
        with torch.no_grad():
            y, z = function(x)
        assert not z.requires_grad
        return torch.autograd.grad(y.sum(), x)

    def function(x):
        with torch.enable_grad():
            y = x.sin()
        return y, x * 2

    same_as_eager(script, function)


def alias_of_a_result(x, w):
    y = x * 2
    return y, y.detach().add_(w)


def alias_of_an_input(x, w):
    return x.detach().add_(w)[1:], x * 2


def reversed_result(x, w):
    y = x * w
    return y, Reversed.apply(y)


class Split(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ((y := x * 2)[:2], y[2:]))
    backward = staticmethod(lambda ctx, g, h: torch.cat([g, h]) * 3)


class WithLast(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (y := x * 2, y[-1]))
    backward = staticmethod(lambda ctx, g, h: g + h * 10)


def reversed_twice_over(x, w):
    y = hide_reversed(x * w)
    return y, torch.dropout(y, 0.5, False), x.to(torch.complex128)


def hidden_alias(x, w):
    y = x * w
    return hide(y, "detach").unfold(1, 2, 2), y.unfold(1, 2, 2), x.to(torch.complex128)


def part_of_a_reversed_input(x, w):
    return Reversed.apply(x)[1:], w * 2


@pytest.mark.parametrize(
    "function",
    [
        alias_of_a_result,
        alias_of_an_input,
        reversed_result,
        part_of_a_reversed_input,
        reversed_twice_over,
        hidden_alias,
        lambda x, w: Split.apply(x * w),
        lambda x, w: WithLast.apply(x * w),
    ],
)
def test_two_histories_in_one_memory_run_uncompiled(function, monkeypatch):
    monkeypatch.delenv("GCD_STRICT")
    with pytest.warns(GcdWarning, match="shares memory with another tensor, and not its gradient"):
        compare_gradients(torch.compile(function, backend="gcd"), function, leaf(3, 4), leaf(4))


def test_a_new_storage_for_an_input_runs_uncompiled(monkeypatch):
    def function(x, y):
        before = x * 3
        x.data = y
        return before + x

    monkeypatch.delenv("GCD_STRICT")
    x, y = tensor([1.0, 2.0]).requires_grad_(), tensor([5.0, 6.0])
    with pytest.warns(GcdWarning, match="another storage"):
        assert torch.compile(function, backend="gcd")(x, y).tolist() == [8, 12]
    assert x.data_ptr() == y.data_ptr()
