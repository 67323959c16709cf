"""Functions that are allowed into a graph, so that Dynamo does not read them."""

import collections

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, Counting, check, leaf, rand
from support.gradients import check_gradients, compare_gradients, each_way, same_as_eager, whole
from torch.compiler import allow_in_graph

Settings = collections.namedtuple("Settings", "forward backward")


@allow_in_graph
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, settings):
        ctx.save_for_backward(x, w)
        ctx.settings = settings
        return x @ w * settings.forward

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w.t() * ctx.settings.backward, x.t() @ g, None


@allow_in_graph
class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, g: 1 - 2 * g)


@allow_in_graph
class Deaf(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, y: x * y)
    backward = staticmethod(lambda ctx, g: (g, None))


layer = allow_in_graph(lambda x, w: F.layer_norm(F.linear(x, w.t()), [5]).tanh())
parts = allow_in_graph(lambda x: (x.detach(), x.sin(), x.argmax(1), x.cos().detach()))
leaves_doubled = allow_in_graph(lambda x: x * (2 if x.is_leaf else 1))
same = allow_in_graph(lambda x: x)
writes_inside = allow_in_graph(lambda x: (x * 2).mul_(x.detach()).relu_())
transformed = allow_in_graph(lambda x: torch.vmap(torch.func.grad(lambda r: r.sin().sum()))(x))


@allow_in_graph
def hooked_result(x):
    y = x.sin()
    y.register_hook(lambda g: g * 3)
    return y.cos()


CASES = {
    "function": lambda x, w: Scaled.apply(x.sin(), w, Settings(2, 3)).relu_(),
    "view": lambda x, w: Reversed.apply(x @ w).sin(),
    "composites": lambda x, w: layer(x.exp(), w),
    "detached_results": lambda x, w: [y * 2 for y in parts(x @ w)],
    "its_operand": lambda x, w: same(x * 2) @ w,
    "writes": lambda x, w: writes_inside(x @ w),
    "asks_for_a_leaf": lambda x, w: leaves_doubled(x.sin()) @ w,
    "hook": lambda x, w: hooked_result(x @ w),
}


@each_way
@pytest.mark.parametrize("name", CASES)
def test_a_hidden_call_has_eagers_gradient(name, how):
    compiled = whole(CASES[name], **how)
    for rows in (3, 6) if "dynamic" in how else (3,):
        compare_gradients(compiled, CASES[name], leaf(rows, 4), leaf(4, 5))


@pytest.mark.parametrize("name", ["function", "composites", "detached_results"])
def test_it_is_compiled_in_inference(name):
    check(CASES[name], rand(3, 4), rand(4, 5))


def test_a_leaf_looks_like_one():
    check_gradients(lambda x: leaves_doubled(x).sin(), leaf(3))


def test_it_may_use_function_transforms():
    check(lambda x: transformed(x + 1) * 2, rand(3, 4))


def test_it_runs_under_the_callers_autocast():
    def script(callee):
        x, w = leaf(8, 16, dtype=torch.float32), leaf(16, 8, dtype=torch.float32)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y = callee(x, w)
        return y, torch.autograd.grad(y.float().sum(), (x, w))

    product = allow_in_graph(lambda x, w: x @ w)
    same_as_eager(script, lambda x, w: product(x, w))


@allow_in_graph
def seeded(x):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return F.dropout(x, 0.5) * torch.rand(4, generator=torch.Generator().manual_seed(2)).to(x)


@allow_in_graph
def inner_backward(x):
    x.sin().sum().backward()
    return x * 2


tangent = allow_in_graph(lambda x: torch.func.jvp(lambda y: y * x, (x,), (x.cos(),))[1])


@pytest.mark.parametrize("hidden", [seeded, inner_backward, tangent])
def test_what_no_plan_repeats_runs_in_pytorch(hidden):
    def script(callee):
        x = leaf(3, 4)
        for _ in range(2):
            (y := callee(x)).sum().backward()
        return y, x.grad

    same_as_eager(script, lambda x: hidden(x).exp())


@allow_in_graph
def hooked_operand(x):
    x.register_hook(lambda g: g * 3)
    return x.cos()


add_to = allow_in_graph(lambda total, x: total.add_(x) * 2)

DEPARTURES = {
    "hook": lambda x: hooked_operand(y := x.sin()) + y,
    "write_to_a_constant": lambda x: add_to(total := torch.zeros_like(x), x) + total,
    "write_to_a_source": lambda x: add_to(y := x.sin(), x) + y,
    "write_to_its_view": lambda x: same(y := x * 2).add_(1) * y,
    "none": lambda x: Deaf.apply(x, Reversed.apply(x * 2)),
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_what_a_plan_would_get_wrong_leaves_the_route(name):
    counts, function = Counting(), DEPARTURES[name]
    compare_gradients(torch.compile(function, backend="gcd", fullgraph=True), function, leaf(3, 4))
    assert counts["via_aot"] == 1
