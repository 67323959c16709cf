"""Grouped products, and the sorting of tokens around them."""

from itertools import pairwise, product

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, Counting, compare, leaf, rand, sweep, tensor
from support.gradients import check_gradients, compare_gradients, whole
from support.plans import applications, launched, shown

pytestmark = pytest.mark.sanitized(False)

BF16 = torch.bfloat16
ON_HOPPER = DEVICE.type != "cuda" or torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="only Hopper has these kernels")
ROWS = 300
ENDS = {"uneven": [3, 140, 141, ROWS], "empty": [0, 64, 64, ROWS], "short": [7, 20, 150, 201]}


def by_rows(x, weights, ends):
    """Rows after the last group are zeros."""
    bounds = [0, *ends.tolist()]
    parts = [x[a:b] @ w for (a, b), w in zip(pairwise(bounds), weights, strict=True)]
    return F.pad(torch.cat(parts), (0, 0, 0, len(x) - bounds[-1]))


def experts(multiply, is_transposed):
    def function(x, weights, ends):
        return multiply(x * 2, weights.mT if is_transposed else weights, ends).relu()

    return function


@needs_hopper
@pytest.mark.parametrize(
    ("name", "is_transposed"), list(sweep(product(ENDS, [False, True]), 9, lambda name, _: name))
)
def test_groups_of_rows_and_their_gradients(name, is_transposed, graphs, daemon):
    weights = leaf(4, *((136, 72) if is_transposed else (72, 136)), dtype=BF16)
    args = leaf(ROWS, 72, dtype=BF16), weights, tensor(ENDS[name], torch.int32)
    compiled = whole(experts(torch._grouped_mm, is_transposed))
    compare_gradients(compiled, experts(by_rows, is_transposed), *args)
    assert "gemm" in launched(graphs, daemon) and not graphs[-1][1]["opaque"]


@needs_hopper
@pytest.mark.parametrize("rows", [ROWS, pytest.param(20000, marks=pytest.mark.gpu)])
def test_a_gate_joins_the_products_around_it(rows, graphs):
    def layer(multiply):
        def function(x, both, down, ends):
            gates, values = multiply(x, both.mT, ends).chunk(2, 1)
            return multiply(gates * values, down.mT, ends)

        return function

    width, inner = (72, 40) if rows == ROWS else (2056, 520)
    ends = tensor([3, rows // 2, rows // 2, rows - 9], torch.int32)
    shapes = (rows, width), (4, 2 * inner, width), (4, width, inner)
    args = [leaf(*sizes, dtype=BF16) for sizes in shapes]
    compare_gradients(whole(layer(torch._grouped_mm)), layer(by_rows), *args, ends)
    assert applications(graphs, "epilogues") == (1 if rows == ROWS else 2)  # its gradient, if large


@needs_hopper
def test_a_group_of_a_sum_sees_nothing_of_the_next():
    a, b = rand(ROWS, 16, dtype=BF16), rand(ROWS, 24, dtype=BF16)
    a[70:], b[70:] = torch.nan, torch.inf
    got = whole(torch._grouped_mm)(a.T, b, tensor([5, 70], torch.int32))
    torch.testing.assert_close(got, torch.stack([a[:5].T @ b[:5], a[5:70].T @ b[5:70]]))


@needs_hopper
def test_one_graph_serves_any_number_of_rows():
    def function(x, ends):
        return torch._grouped_mm(x, weights, ends)

    weights, counts = torch.nn.Parameter(rand(2, 16, 24, dtype=BF16)), Counting()
    compiled = whole(function)
    for rows in (5, 200):
        x = leaf(rows, 16, dtype=BF16)
        torch._dynamo.mark_dynamic(x, 0)
        ends = tensor([rows // 3, rows], torch.int32)
        got, expected = (
            [y, *torch.autograd.grad(y.sum(), (x, weights))]
            for y in (compiled(x, ends), by_rows(x, weights, ends))
        )
        torch.testing.assert_close(got, expected, rtol=0.02, atol=0.02)
    assert counts["direct"] == 1 and counts["opaque_steps"] == 0


@needs_hopper
@torch.no_grad()
def test_ends_that_fall_or_overshoot_stay_within_the_tensors():
    x, weights = rand(40, 16, dtype=BF16), rand(3, 16, 24, dtype=BF16)
    got = whole(torch._grouped_mm)(x, weights, tensor([30, -5, 1 << 30], torch.int32))
    torch.testing.assert_close(got, by_rows(x, weights, tensor([30, 30, 40])))


def test_any_other_form_has_its_gradient_from_pytorch():
    def function(a, b):
        return torch._grouped_mm(a * 2, b.mT)

    a, b, counts = leaf(3, 16, 32, dtype=BF16), leaf(3, 8, 32, dtype=BF16), Counting()
    compare_gradients(whole(function), lambda a, b: a * 2 @ b.mT, a, b)
    assert counts["direct"] == 1


@pytest.mark.gpu
@needs_hopper
def test_many_groups():
    ends = torch.randint(20000, (32,)).sort().values.to(DEVICE, torch.int32)
    args = leaf(20000, 520, dtype=BF16), leaf(32, 776, 520, dtype=BF16), ends
    compare_gradients(whole(experts(torch._grouped_mm, True)), experts(by_rows, True), *args)


def inverted(order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return inverse


def spoiled(order):
    order[0] = order[1]
    return order


PERMUTATIONS = {
    "sorted": lambda x, keys: x[keys.argsort(stable=True)],
    "inverted": lambda x, keys: x.index_select(0, inverted(keys.argsort(stable=True))),
    "each_thrice": lambda x, keys: x[:8][keys.argsort(stable=True) // 3],
    "numbers_twice": lambda x, keys: x[:12, 0][
        keys.argsort(stable=True).div(2, rounding_mode="trunc")
    ],
}
OTHERS = {
    "uneven": lambda x, keys: x[:5][keys.argsort(stable=True) // 5],
    "negated": lambda x, keys: x[:12][keys.argsort(stable=True) // -2],
    "by_a_tensor": lambda x, keys: x[:12][keys.argsort(stable=True) // (keys + 2)],
    "halved": lambda x, keys: x[keys.argsort(stable=True) // 2],
    "overwritten": lambda x, keys: x[spoiled(keys.argsort(stable=True))],
    "the_top": lambda x, keys: x[(keys + torch.arange(24, device=DEVICE) / 99).topk(9).indices],
}


@pytest.mark.parametrize("name", PERMUTATIONS | OTHERS)
def test_a_permutations_gradient_adds_nothing_up(name, graphs, daemon):
    function, keys = (PERMUTATIONS | OTHERS)[name], torch.randint(5, (24,), device=DEVICE)
    check_gradients(function, leaf(24, 6), keys)
    assert ("add_atomically" in shown(graphs, daemon)) == (name in OTHERS)
    compare(whole(function), function, rand(24, 6), keys)
