"""Products that are kernels of gcd's own: with an epilogue, or as a sum of several."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, check, compare, leaf, rand, sweep
from support.gradients import check_gradients, compare_gradients, direct
from support.plans import applications, largest_buffer, launched, shown
from support.tuning import rig, tuned

pytestmark = [
    pytest.mark.sanitized(False),
    pytest.mark.skipif(
        DEVICE.type == "cuda" and torch.cuda.get_device_capability() != (9, 0),
        reason="only Hopper has these kernels",
    ),
]

BF16, F16 = torch.bfloat16, torch.float16
ALTERNATIVES = 8  # cuBLASLt's four, and then the tilings
OWN = range(4, ALTERNATIVES)

# They get the left and right operands, a bias, and a tensor like the result.
EPILOGUES = {
    "gelu": lambda a, b, bias, z: F.gelu(torch.addmm(bias, a, b), approximate="tanh"),
    "gated": lambda a, b, bias, z: F.silu(z) * (a @ b),
    "kept": lambda a, b, bias, z: ((y := a @ b).relu() + z, y),
    "broadcast": lambda a, b, bias, z: ((a @ b) * bias + z[:, :1]).float(),
    "two_results": lambda a, b, bias, z: ((y := a @ b) > z, (y * 8).float()),
    "strided": lambda a, b, bias, z: a @ b - z.flip(1),
    "two_halves": lambda a, b, bias, z: torch.cat([(y := a @ b).relu(), y * z], 1),
    "twice_read": lambda a, b, bias, z: ((y := (a @ b).repeat(1, 2).exp() + z.repeat(1, 2)), y * y),
}


def gate(y):
    gates, values = y.chunk(2, -1)
    return F.silu(gates) * values


# These read both halves of a row. Tiles of 192 columns cannot, so they have one way fewer.
GATES = {
    "biased": lambda a, b, bias, z: gate(torch.addmm(bias, a, b)),
    "both_kept": lambda a, b, bias, z: (gate(y := a @ b) + z[:, ::2], y),
    "second_half": lambda a, b, bias, z: (a @ b).chunk(2, 1)[1].exp(),
}


def operands(rows, columns, depth, dtype=BF16, layout="nn"):
    a, b = (
        rand(*sizes[::-1], dtype=dtype).T if way == "t" else rand(*sizes, dtype=dtype)
        for sizes, way in zip([(rows, depth), (depth, columns)], layout, strict=True)
    )
    return a, b / depth**0.5, rand(columns, dtype=dtype), rand(rows, columns, dtype=dtype)


def cases(names, ways, one_in):
    every = product(names, ways, ["nn", "nt", "tn", "tt"], [BF16, F16])
    return list(sweep(every, one_in, lambda name, way, *_: way))


@pytest.mark.parametrize(
    ("name", "way", "layout", "dtype"), cases(EPILOGUES, OWN, 40) + cases(GATES, OWN[:-1], 24)
)
def test_an_epilogue(name, way, layout, dtype, graphs, daemon, monkeypatch):
    """No size fills its last tile. Each way has rows of its own, and so a choice of its own."""
    rig(monkeypatch, daemon, way)
    function, columns = (GATES[name], 272) if name in GATES else (EPILOGUES[name], 264)
    compare(tuned(function), function, *operands(128 + 8 * way, columns, 200, dtype, layout))
    assert launched(graphs, daemon) == ["gemm"]


def test_dropout_in_an_epilogue_draws_what_it_does_apart(graphs, daemon, monkeypatch):
    def function(a, b, _, z):
        return F.dropout(a @ b, 0.3) + z

    rig(monkeypatch, daemon, OWN[-1])
    args, results = operands(128, 136, 72), []
    for compiled, step in ((direct(function), "pointwise"), (tuned(function), "gemm")):
        torch.manual_seed(1)
        results.append(compiled(*args))
        assert launched(graphs, daemon)[-1] == step
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("way", range(ALTERNATIVES))
def test_many_tiles_with_gradients(way, daemon, monkeypatch):
    def function(x, gate, up, down, bias):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up, bias), down)

    rig(monkeypatch, daemon, way)
    shapes = (4000 + 8 * way, 520), (2056, 520), (2056, 520), (520, 2056), (2056,)
    args = [(rand(*sizes, dtype=BF16) / 4).requires_grad_() for sizes in shapes]
    compare_gradients(tuned(function), function, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("way", OWN[:-1])
def test_many_tiles_of_halves_with_gradients(way, daemon, monkeypatch):
    def function(x, both, down, bias):
        return F.linear(gate(F.linear(x, both, bias)), down)

    rig(monkeypatch, daemon, way)
    shapes = (4000 + 8 * way, 520), (4112, 520), (520, 2056), (4112,)
    args = [(rand(*sizes, dtype=BF16) / 4).requires_grad_() for sizes in shapes]
    compare_gradients(tuned(function), function, *args)


@pytest.mark.gpu
def test_the_cost_model_fuses_a_large_product(graphs, daemon):
    check(EPILOGUES["gated"], *operands(8192, 4096, 2048))
    assert launched(graphs, daemon) == ["gemm"]


def test_the_cost_model_leaves_a_small_product_to_the_library(graphs, daemon):
    check(EPILOGUES["gelu"], *operands(128, 64, 64))
    assert launched(graphs, daemon) == ["pointwise"]


def overwriting(a, b, bias, z):
    y = a @ b
    a.zero_()
    return y * z


NO_EPILOGUES = {
    "transposed": lambda a, b, bias, z: z.T.contiguous() + (a @ b).T,
    "shifted": lambda a, b, bias, z: (y := a @ b) + y.roll(1, 1),
    "halves_of_rows": lambda a, b, bias, z: gate((a @ b).T),
    "alternating": lambda a, b, bias, z: (y := a @ b)[:, ::2] * y[:, 1::2],
    "halves_swapped": lambda a, b, bias, z: torch.cat([(y := a @ b).flip(1), y], 1) * 2,
    "indexed": lambda a, b, bias, z: a @ b + z[bias[: len(z)].long().abs().clamp(max=3)],
    "unaligned": lambda a, b, bias, z: a[:, 1:57] @ b[:56] + z,
    "overwriting": overwriting,
}


@pytest.mark.parametrize("name", NO_EPILOGUES)
def test_what_cannot_be_an_epilogue(name, graphs):
    check(NO_EPILOGUES[name], *operands(128, 128, 64))
    assert applications(graphs, "epilogues") == 0


def adapted(x, weight, bias, down, up):
    return F.linear(x, weight, bias) + F.linear(F.linear(x, down), up) * 0.3


def adapter(rows=136, dtype=BF16):
    shapes = (2, rows // 2, 136), (264, 136), (264,), (16, 136), (264, 16)
    return [leaf(*sizes, dtype=dtype) for sizes in shapes]


def test_an_adapter_joins_its_layer_both_ways(graphs, daemon):
    check_gradients(adapted, *adapter())
    assert applications(graphs, "scale_products") == 1
    assert applications(graphs, "sum_products") == 2 and "gemm" in launched(graphs, daemon)


def test_the_terms_of_a_sum_are_never_stored(graphs, daemon):
    check(adapted, *(x.detach() for x in adapter()))
    assert shown(graphs, daemon).count(f"[{136 * 264}]") == 1
    assert largest_buffer(graphs, daemon) == 136 * 264


@pytest.mark.full
def test_a_sum_copies_an_operand_that_is_not_aligned():
    x, weight, *rest = (x.detach() for x in adapter())
    shifted = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view_as(weight)
    check(adapted, x, shifted, *rest)


@pytest.mark.full
def test_a_sum_of_which_only_some_terms_get_a_gradient():
    def function(x, weight, bias, down, up):
        return F.linear(x, weight, bias), F.linear(F.linear(x, down), up)

    check_gradients(function, *adapter(), used=[1])


def test_a_term_that_is_used_elsewhere_stays_apart(graphs):
    def function(x, weight, bias, down, up):
        base = F.linear(x, weight, bias)
        return base + F.linear(F.linear(x, down), up), base

    check(function, *(x.detach() for x in adapter()))
    assert applications(graphs, "sum_products") == 0
