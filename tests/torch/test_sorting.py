"""What routers and samplers use: sorts, the greatest elements, and counts."""

from itertools import product

import pytest
import torch
from support.checks import DEVICE, Counting, check, leaf, rand, sweep, tensor
from support.gradients import check_gradients, whole

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]


def check_exactly(function, *args, expected=None, dynamic=False):
    counts = Counting()
    got = whole(function, dynamic=dynamic)(*args)
    expected = (expected or function)(*args)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert counts["opaque_steps"] == 0


def awkward(rows, length, dtype):
    """With many ties, the ends of the range, and numbers that differ in their last bits alone."""
    if dtype == torch.bool:
        return rand(rows, length, dtype=dtype)
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        ends = [torch.inf, 0.0, info.max, info.tiny, info.tiny / 2, 1, 1 + info.eps]
        ends = [*ends, *(-end for end in ends), torch.nan]
    else:
        info = torch.iinfo(dtype)
        ends = [info.min, info.min + 1, info.max, info.max - 1]
        ends += [end for end in (2**31, 2**32, -(2**31) - 1) if end < info.max and end > info.min]
    pool = torch.cat([tensor(ends, dtype), rand(length, dtype=dtype)])
    return pool[torch.randint(len(pool), (rows, length), device=DEVICE)]


def both_ways(x):
    return [tuple(x.sort(stable=True, descending=descending)) for descending in (False, True)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    check_exactly(both_ways, awkward(9, 37, dtype))


@pytest.mark.parametrize(
    ("length", "dtype"),
    list(
        sweep(
            product([1, 2, 3, 32, 64, 129, 1024, 1025, 5000], [torch.float32, torch.int64]),
            4,
            lambda length, _: min(length // 1025, 2),
        )
    ),
)
def test_every_length(length, dtype):
    check_exactly(both_ways, awkward(3, length, dtype))


@pytest.mark.parametrize(
    ("length", "count", "dtype"),
    list(
        sweep(
            [
                (*case, dtype)
                for case in [(64, 8), (64, 64), (3000, 1), (7000, 256), (3000, 300)]
                for dtype in (torch.bfloat16, torch.float64)
            ],
            4,
            lambda length, count, _: (length > 1024, count > 256),
        )
    ),
)
def test_topk_takes_the_first_among_equals(length, count, dtype):
    check_exactly(
        lambda x: [tuple(x.topk(count, largest=largest)) for largest in (False, True)],
        awkward(2, length, dtype),
        expected=lambda x: [[y[:, :count].contiguous() for y in pair] for pair in both_ways(x)],
    )


@pytest.mark.parametrize("route", ["direct", "aot"])
def test_any_dimension_and_layout(route):
    def function(x):
        turned = x.permute(2, 0, 1)
        return x.sort(0), turned.sort(2, True), x.argsort(1), turned.topk(2, 1), x[..., ::2].topk(3)

    check(function, rand(4, 5, 6), route=route)


def test_the_number_of_rows_may_change():
    def function(x):
        torch._check(x.shape[1] == 20)
        return tuple(x.topk(4))

    for rows in (7, 50):
        check_exactly(function, rand(rows, 20), dynamic=True)


def test_rows_whose_length_may_change_are_left_to_pytorch():
    check(lambda x: x.sort(), rand(3, 20), dynamic=True, opaque=1)


@pytest.mark.parametrize(
    "keys",
    [
        lambda x: x.topk(7).indices.t().flatten(),
        lambda x: x.int().long(),
        lambda x: x.float().long(),
        lambda x: x & 0x7FFFFFFF,
        lambda x: x & 0xFFFFFFFF,
        lambda x: x & -2,
        lambda x: (x >> 8).double(),
    ],
)
@pytest.mark.parametrize("descending", [False, True])
def test_wide_integers_that_may_fit_in_32_bits(keys, descending):
    x = torch.randint(-(2**40), 2**40, (3, 50), device=DEVICE)
    check_exactly(lambda x: keys(x).sort(stable=True, descending=descending), x)


def test_a_router_and_its_gradients():
    def route(x, w):
        weights, experts = (x @ w).softmax(-1).topk(2)
        order = experts.flatten().argsort(stable=True)
        return x[order // 2] * weights.flatten()[order, None], x.sort(0).values

    check_gradients(route, leaf(12, 8), leaf(8, 6))


@pytest.mark.parametrize("bins", [1, 7, 64, 1000])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, pytest.param(torch.int32, marks=pytest.mark.gpu)]
)
def test_histc(bins, dtype):
    edges = torch.linspace(-3, 4, bins + 1, device=DEVICE).to(dtype)
    x = torch.cat([awkward(1, 300, dtype)[0], edges])
    check_exactly(lambda x: x.histc(bins, -3, 4), x)


def test_what_follows_a_bincount_is_compiled():
    def function(x):
        return torch.bincount(x.abs(), minlength=4).cumsum(0)

    x, counts = rand(40, dtype=torch.int64), Counting()
    assert torch.equal(whole(function)(x), function(x))
    assert counts["direct"] >= 1 and counts["via_aot"] == 0
