"""Attention for up to 16 queries."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, check, compare, leaf, rand, sweep
from support.decoding import repeat_heads
from support.gradients import check_gradients
from support.plans import applications, largest_buffer

BF16 = torch.bfloat16
attend = F.scaled_dot_product_attention


def operands(batch, heads, shared, queries, length, size, dtype=BF16):
    cached = [rand(batch, shared, length, size, dtype=dtype) for _ in range(2)]
    return rand(batch, heads, queries, size, dtype=dtype), *cached


def grouped(q, k, v, mask=None, **more):
    times = q.shape[1] // k.shape[1]
    return attend(q, repeat_heads(k, times), repeat_heads(v, times), mask, **more)


SHAPES = [
    (1, 4, 1, 1, 1, 8),
    (2, 6, 2, 1, 37, 64),
    (1, 2, 2, 16, 100, 40),
    (1, 5, 1, 7, 33, 80),
    (1, 8, 1, 1, 1111, 128),
    (1, 12, 1, 1, 70, 256),
    (1, 2, 1, 2, 9000, 16),
]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    list(sweep([(s, d) for s in SHAPES for d in (BF16, torch.float16)], 2, lambda s, _: s)),
)
def test_sizes(shape, dtype, graphs, daemon):
    q, k, v = operands(*shape, dtype)
    mask = torch.rand(shape[0], 1, *shape[3:5], device=DEVICE) < 0.7
    mask[..., 0] = True
    check(grouped, q * 2, k, v, mask)
    assert graphs[-1][1]["library"] == 0
    assert largest_buffer(graphs, daemon) <= 24 * q.numel()


WAYS = {
    "causal": lambda q, k, v, bias: grouped(q, k, v, is_causal=True),
    "scaled": lambda q, k, v, bias: grouped(q, k, v, scale=0.3),
    "biased": lambda q, k, v, bias: grouped(q, k, v, bias),
    "enable_gqa": lambda q, k, v, bias: attend(q, k, v, enable_gqa=True),
    "interleaved": lambda q, k, v, bias: attend(q, *(x.repeat_interleave(2, 1) for x in (k, v))),
    "tiled": lambda q, k, v, bias: attend(q, *(x.repeat(1, 2, 1, 1) for x in (k, v))),
    "one head": lambda q, k, v, bias: attend(q, *(x[:, :1].expand(-1, 4, -1, -1) for x in (k, v))),
    "only keys repeated": lambda q, k, v, bias: attend(q, repeat_heads(k, 2), v.repeat(1, 2, 1, 1)),
    "gathered": lambda q, k, v, bias: grouped(
        q, *(x[:, :, bias[0, 0, 0].argsort()] for x in (k, v))
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_ways_to_call_it(way, graphs):
    bias = torch.randperm(48 * 12, device=DEVICE).view(1, 4, 3, 48).to(BF16) / 100
    bias[0, 0, 0] = torch.randperm(48) / 16
    check(WAYS[way], *operands(2, 4, 2, 3, 48, 32), bias, opaque=None)
    assert applications(graphs, "few_queries") == 1


@pytest.mark.parametrize(("length", "fill"), [(96, None), (1024, None), (1024, -65504.0)])
def test_what_is_hidden_is_not_read(length, fill):
    def function(q, k, v, filled):
        seen = (torch.arange(length, device=DEVICE) < filled)[None, None, None]
        return grouped(q, k, v, torch.where(seen, 0, fill).to(BF16) if fill else seen)

    compiled = torch.compile(function, backend="gcd", mode="reduce-overhead")
    q, k, v = operands(1, 4, 2, 1, length, 64)
    for filled in (64, 64, 64, 32):
        k[:, :, filled:] = v[:, :, filled:] = torch.nan
        got = compiled(q, k, v, torch.tensor(filled, device=DEVICE))
        torch.testing.assert_close(
            got, grouped(q, k[:, :, :filled], v[:, :, :filled]), atol=0.01, rtol=0.02
        )


@pytest.mark.parametrize("length", [40, 1030])
def test_rows_that_are_wholly_hidden_or_not_a_number(length):
    q, k, v = operands(1, 2, 1, 4, length, 16)
    bias = torch.zeros(1, 1, 4, length, dtype=BF16, device=DEVICE)
    bias[:, :, 0], bias[:, :, 1], q[:, 0, 2, 5] = -torch.inf, torch.finfo(BF16).min, torch.nan
    got = torch.compile(grouped, backend="gcd")(q, k, v, bias)
    faint = torch.compile(grouped, backend="gcd")(q, k, v, bias.nan_to_num(neginf=0))
    assert torch.equal(faint[:, :, 1], got[:, :, 1]) and (got[:, :, 0] == 0).all()
    torch.testing.assert_close(got[:, :, 1], v.mean(2).expand(1, 2, 16), atol=0.004, rtol=0.01)
    assert got[:, 0, 2].isnan().all() and got.isnan().sum() == 16


def test_a_cache_that_grows(graphs):
    def function(q, cache, new):
        cache = torch.cat([cache, new], 3)
        return grouped(q, *cache), cache

    compiled = torch.compile(function, backend="gcd")
    for length in (5, 9, 70):
        shapes = (1, 4, 1, 16), (2, 1, 2, length, 16), (2, 1, 2, 1, 16)
        compare(compiled, function, *(rand(*shape, dtype=BF16) for shape in shapes))
    assert len(graphs) == 2
    assert applications(graphs, "few_queries") == 1


def test_training_stays_with_the_library(graphs):
    check_gradients(attend, *(leaf(1, 2, 4, 16, dtype=BF16) for _ in range(3)))
    assert graphs[-1][1]["library"] == 2
