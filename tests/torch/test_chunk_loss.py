"""A last product and its cross entropy hold only some rows of the logits at a time."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, check, leaf, rand, sweep
from support.gradients import check_gradients, direct
from support.plans import applications, largest_buffer
from torch_gcd._graph import text

ROWS, FEATURES, CLASSES = 4200, 8, 40


@pytest.fixture(autouse=True)
def rounding_partial_sums(monkeypatch):
    """It is PyTorch's default on a GPU."""
    flags = text.math_flags
    more = [] if DEVICE.type == "cuda" else ["allow reduced_precision_sums"]
    monkeypatch.setattr(text, "math_flags", lambda device: more + flags(device))


def operands(dtype=torch.float64):
    target = torch.randint(CLASSES, (ROWS,), device=DEVICE)
    target[::7] = -100
    x, weight = leaf(2, ROWS // 2, FEATURES, dtype=dtype), leaf(CLASSES, FEATURES, dtype=dtype)
    return x, weight, leaf(CLASSES, dtype=dtype), target


def logits_of(x, weight, bias=None):
    logits = F.linear(x, weight, bias).flatten(0, 1)
    return logits.to(torch.promote_types(x.dtype, torch.float32))


LOSSES = {
    "mean": lambda x, w, b, t: F.cross_entropy(logits_of(x, w), t),
    "scaled_sum": lambda x, w, b, t: F.cross_entropy(logits_of(x, w, b), t, reduction="sum") / 7,
    "weighted": lambda x, w, b, t: F.cross_entropy(y := logits_of(x, w), t, b.detach().abs().to(y)),
    "capped": lambda x, w, b, t: F.cross_entropy(3 * torch.tanh(logits_of(x, w, b) / 3), t),
    "frozen": lambda x, w, b, t: F.cross_entropy(logits_of(x, w.detach()), t),
    "tied": lambda x, w, b, t: F.cross_entropy(logits_of(x * w[0], w), t).square(),
}
CASES = list(product(LOSSES, [torch.float64, torch.float32, torch.bfloat16]))


@pytest.mark.parametrize(("name", "dtype"), list(sweep(CASES, 5, lambda name, dtype: dtype)))
def test_values_and_gradients(name, dtype, graphs, daemon):
    check_gradients(LOSSES[name], *operands(dtype), narrowest=None if dtype.itemsize > 2 else dtype)
    assert applications(graphs, "chunk_loss") == 1
    assert largest_buffer(graphs, daemon) < ROWS * CLASSES * 0.6


def test_with_no_gradient_there_is_one_product_for_each_chunk(graphs):
    check(LOSSES["mean"], *(x.detach() for x in operands(torch.float16)), narrowest=torch.float16)
    assert applications(graphs, "chunk_loss") == 1 and graphs[-1][1]["products"] == 2


def test_backward_can_run_twice():
    x, weight, bias, target = operands()
    loss = direct(LOSSES["mean"])(x, weight, bias, target)
    first, second = (torch.autograd.grad(loss * n, weight, retain_graph=True)[0] for n in (1, 3))
    torch.testing.assert_close(second, first * 3)


def test_no_row_counts():
    x, weight, bias, target = operands()
    check_gradients(LOSSES["mean"], x, weight, bias, torch.full_like(target, -100))


@pytest.mark.parametrize("ignored", [slice(7, 8), slice(None)], ids=["one", "all"])
def test_an_ignored_row_passes_its_nan_on(ignored):
    x, weight, bias, target = operands()
    x.data[0, 7, 0], target[ignored] = torch.inf, -100
    got, expected = (
        torch.autograd.grad(function(x, weight, bias, target), (x, weight, bias))
        for function in (direct(LOSSES["scaled_sum"]), LOSSES["scaled_sum"])
    )
    assert expected[0][0, 7].isnan().all()
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_rows_that_count_but_weigh_nothing():
    x, weight, bias, target = operands()
    check_gradients(LOSSES["weighted"], x, weight, torch.zeros_like(bias), target)


@pytest.mark.parametrize("size", [1e-6, 1e5])
def test_a_gradient_is_scaled_before_it_passes_through_float16(size):
    def function(x, weight, _, target):
        logits = logits_of(x, weight).half().to(x.dtype)
        return F.cross_entropy(logits, target, x.new_full([CLASSES], size)) * 65536

    check_gradients(function, *operands(torch.float32), narrowest=torch.float16)


def test_a_padded_product(graphs):
    def function(x, weight, bias, target):
        return F.cross_entropy(F.linear(x, weight, bias), target)

    if DEVICE.type != "cuda":
        pytest.skip("there is no GPU, and such a product takes emu a minute")
    shapes = (4096, 256), (1030, 256), (1030,)
    args = [(rand(*sizes, dtype=torch.bfloat16) / 4).requires_grad_() for sizes in shapes]
    check_gradients(function, *args, torch.randint(1030, (4096,), device=DEVICE))
    assert applications(graphs, "chunk_loss") == applications(graphs, "pad_products") == 1


WHOLE = {
    "returned": lambda x, w, b, t: (F.cross_entropy(y := logits_of(x, w), t), y),
    "read_again": lambda x, w, b, t: F.cross_entropy(y := logits_of(x, w), t) + y.square().mean(),
    "each_row": lambda x, w, b, t: F.cross_entropy(logits_of(x, w), t, reduction="none"),
    "smoothed": lambda x, w, b, t: F.cross_entropy(logits_of(x, w), t, label_smoothing=0.1),
    "learned_scale": lambda x, w, b, t: F.cross_entropy(logits_of(x, w) * b, t),
    "own_target": lambda x, w, b, t: F.cross_entropy(y := logits_of(x, w), y.argmin(1)),
}


@pytest.mark.parametrize("name", list(sweep([(name,) for name in WHOLE], 3)))
def test_logits_that_are_needed_whole(name, graphs):
    check_gradients(WHOLE[name], *operands())
    assert applications(graphs, "chunk_loss") == 0
