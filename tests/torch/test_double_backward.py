"""options={"double_backward": True}."""

import copy

import pytest
import torch
from support.checks import DEVICE, Counting, leaf, rand
from support.gradients import compare_gradients
from support.random_steps import Reversed
from torch import nn
from torch.autograd import grad
from torch_gcd import GcdError, GcdWarning


def twice(function, **options):
    return torch.compile(function, backend="gcd", options={"double_backward": True} | options)


def penalized(callee, model, x):
    """A step with a gradient penalty. Gives all that it leaves behind."""
    torch.manual_seed(1)
    y = callee(x)
    (slope,) = grad(y.sum(), x, create_graph=True)
    loss = y.square().mean() + (slope.norm(dim=1) - 1).square().mean()
    gradients = grad(loss, (x, *model.parameters()), allow_unused=True)
    return y, slope, gradients, list(model.buffers()), torch.rand(3, device=DEVICE)


LAYERS = {
    "activations": lambda: [nn.Tanh(), nn.SiLU(), nn.LeakyReLU(), nn.Softplus()],
    "layer_norm": lambda: [nn.LayerNorm(8), nn.GELU(), nn.Softmax(1)],
    "batch_norm": lambda: [nn.BatchNorm1d(8), nn.Sigmoid()],
    "spectral_norm": lambda: [nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.ELU()],
    "dropout": lambda: [nn.Dropout(0.5), nn.Tanh()],
    "convolution": lambda: [nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten()],
}


@pytest.mark.parametrize("route", ["direct", pytest.param("aot", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_penalty(name, route):
    model = nn.Sequential(nn.Linear(4, 8), *LAYERS[name](), nn.Linear(8, 1))
    counts, twin = Counting(), copy.deepcopy(model.to(DEVICE, torch.float64))
    compiled = twice(model, route=route)
    for rows in (6, 6, 9, 11, 13) if name == "activations" else (6, 6):
        x = leaf(rows, 4)
        torch.testing.assert_close(penalized(compiled, model, x), penalized(twin, twin, x))
    assert counts["direct"] + counts["via_aot"] == (5 if name == "activations" else 2)
    assert name != "activations" or counts["opaque_steps"] == 0


def several(x, y):
    return (x * y).sin(), x.sqrt(), x.argmax(), y.detach() * 2


def test_inputs_that_come_from_each_other_and_outputs_that_are_unused():
    def derivatives(callee, x):
        found = [callee(x, x.exp())[0]]
        for _ in range(3):
            found += grad(found[-1].sum(), x, create_graph=True)
        return found

    x = leaf(5)
    torch.testing.assert_close(derivatives(twice(several), x), derivatives(several, x))


def test_an_ordinary_backward_compiles_nothing_more():
    counts = Counting()
    compare_gradients(twice(several), several, leaf(5).detach().abs().requires_grad_(), leaf(5))
    assert counts["direct"] == 1


def test_forward_is_repeated_under_its_autocast():
    def slope(callee):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y = callee(x)
        return grad(y.float().sum(), x, create_graph=True)

    def function(x):
        return x @ w

    x, w = leaf(8, 16, dtype=torch.float32), rand(16, 8)
    torch.testing.assert_close(slope(twice(function)), slope(function))


def test_outputs_that_share_memory_run_uncompiled(monkeypatch):
    monkeypatch.delenv("GCD_STRICT")
    x = leaf(4)
    with pytest.warns(GcdWarning, match="memory of its own"):
        y, _ = twice(lambda x: (y := x**3, y[1:]))(x)
    torch.testing.assert_close(grad(grad(y.sum(), x, create_graph=True)[0].sum(), x)[0], 6 * x)


@pytest.mark.parametrize("is_set", [False, True])
def test_the_error_names_the_option_and_its_limit(is_set):
    x = leaf(4)
    y = twice(lambda x: Reversed.apply(x).sin(), double_backward=is_set)(x)
    with pytest.raises(GcdError, match=r"'double_backward': True}, and a graph with no autograd"):
        grad(y.sum(), x, create_graph=True)


def test_several_gradients_of_which_one_is_used():
    def second(callee):
        slopes = grad(callee(x, y).sum(), (x, y), create_graph=True)
        return slopes, grad(slopes[0].sum(), (x, y), allow_unused=True)

    def function(x, y):
        return x.sin() + y.sqrt()

    x, y = leaf(4), torch.zeros(4, dtype=torch.float64, device=DEVICE, requires_grad=True)
    torch.testing.assert_close(second(twice(function)), second(function))


@pytest.mark.filterwarnings("error::torch_gcd.GcdWarning")
def test_the_option_alone_brings_no_warning():
    x = leaf(3)
    (slope,) = grad(twice(lambda x: (x**3).sum())(x), x, create_graph=True)
    torch.testing.assert_close(grad(slope.sum(), x)[0], 6 * x)
