"""Attention with a mask that is data, or spelled out, becomes the kernels that store no scores."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, check, leaf, rand, sweep
from support.decoding import repeat_heads
from support.flex import operands
from support.gradients import check_gradients, compare_gradients, whole
from support.plans import applications, largest_buffer, launched, shown
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.sanitized(False)

BF16, LENGTH = torch.bfloat16, 260
PLACES = torch.arange(LENGTH, device=DEVICE)
QUERY, KEY = PLACES[:, None], PLACES
LOWEST = torch.finfo(BF16).min


def padding():
    return (torch.tensor([[100], [257]], device=DEVICE) > KEY)[:, None, None]


def as_bias(mask, hidden):
    return torch.where(mask, 0, hidden).to(BF16)


MASKS = {
    "padding": padding,
    "documents": lambda: (QUERY // 130 == KEY // 130) & (QUERY >= KEY),
    "left_padding": lambda: (QUERY >= KEY) & (KEY > 135),
    "lowest": lambda: as_bias(padding() & (QUERY >= KEY), LOWEST),
    "a_bias": lambda: rand(1, 2, LENGTH, LENGTH, dtype=BF16),
    "whole_rows": lambda: (QUERY % 7 > 0).expand(1, 1, LENGTH, LENGTH),
    "nothing_hidden": lambda: torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE),
}


@pytest.mark.parametrize("name", list(sweep([(name,) for name in MASKS], 3, lambda _: "any")))
def test_a_mask_that_is_data(name, graphs, daemon):
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeat_heads(k, 2), repeat_heads(v, 2), mask)

    check_gradients(function, *operands(LENGTH, LENGTH, 16, batch=2, heads=(2, 1)), MASKS[name]())
    assert "flash" in launched(graphs, daemon)


def test_layers_share_a_masks_summary_and_skip_what_it_hides(graphs, daemon):
    def function(q, k, v, mask):
        for _ in range(3):
            q = F.scaled_dot_product_attention(q, k, v, mask)
        return q

    q, k, v = (x.detach() for x in operands(LENGTH, LENGTH, 16))
    mask = padding()[:1]
    expected = check(function, q, k, v, mask)[0]
    assert shown(graphs, daemon).count("\nkernel ") <= 3 + 4
    v[:, :, 128:] = math.nan
    torch.testing.assert_close(
        torch.compile(function, backend="gcd")(q, k, v, mask), expected, atol=0.02, rtol=0
    )


@pytest.mark.parametrize("queries", [1, LENGTH])
def test_a_user_who_names_the_kernels_gets_them(queries, graphs):
    q, k, v = (x.detach() for x in operands(queries, LENGTH, 16))
    fused = SDPBackend.EFFICIENT_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION
    with sdpa_kernel([fused, SDPBackend.MATH]):
        check(F.scaled_dot_product_attention, q, k, v, padding()[:1])
    assert applications(graphs, "flash_attention") == applications(graphs, "few_queries") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 3])
def test_pytorchs_kernel_takes_a_mask_for_one_key(queries):
    q, k, v = (leaf(2, 4, length, 16, dtype=torch.float32) for length in (queries, 1, 1))
    mask = rand(2, 1, queries, 1)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        got, eager = (
            (y := attend(q, k, v, mask), torch.autograd.grad(y.square().sum(), (q, k, v)))
            for attend in (whole(F.scaled_dot_product_attention), F.scaled_dot_product_attention)
        )
    torch.testing.assert_close(got, eager)


def test_a_window_is_never_stored(graphs, daemon):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, (KEY <= QUERY) & (QUERY - KEY < 50))

    check(function, *(x.detach() for x in operands(LENGTH, LENGTH, 16)))
    assert largest_buffer(graphs, daemon) < LENGTH * LENGTH


def spelled_out(modify, **softmax):
    def function(q, k, v, *rest):
        return modify(q @ k.mT, *rest).softmax(-1, **softmax).to(v.dtype) @ v

    return function


SPELLINGS = {
    "scaled": (spelled_out(lambda s: s / 4), None),
    "capped": (
        spelled_out(lambda s, m: 5 * (s * 0.25 / 5).tanh() + m, dtype=torch.float32),
        MASKS["lowest"],
    ),
    "filled": (spelled_out(lambda s, m: (s * 0.25).masked_fill(~m, -math.inf)), MASKS["documents"]),
    "filled_with_0": (spelled_out(lambda s, m: torch.where(m, s * 0.25, 0)), MASKS["documents"]),
    "swamped_rows": (
        spelled_out(lambda s, m: s / 4 + m),
        lambda: as_bias(MASKS["left_padding"](), LOWEST),
    ),
    "by_einsum": (
        lambda q, k, v: torch.einsum(
            "bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k / 4).softmax(3), v
        ),
        None,
    ),
    "biased": (spelled_out(lambda s, m: m + s / 4), MASKS["a_bias"]),
}


@pytest.mark.parametrize("name", list(sweep([(name,) for name in SPELLINGS], 3, lambda _: "any")))
def test_attention_that_is_spelled_out(name, graphs, daemon):
    function, mask = SPELLINGS[name]
    check_gradients(function, *operands(LENGTH, LENGTH, 16, batch=2), *([mask()] if mask else []))
    assert largest_buffer(graphs, daemon) < LENGTH * LENGTH


def test_a_softmax_of_nothing_is_still_not_a_number(graphs):
    tensors = (x.detach() for x in operands(LENGTH, LENGTH, 16))
    result, *_ = check(SPELLINGS["filled"][0], *tensors, MASKS["left_padding"]())
    assert result.isnan().any() and applications(graphs, "flash_attention") == 1


def test_a_softmax_of_nothing_spoils_no_gradient_of_a_query_or_a_key():
    function, (q, k, v) = SPELLINGS["filled"][0], operands(LENGTH, LENGTH, 16)
    check_gradients(function, q, k, v.detach(), MASKS["left_padding"]())


def with_weights(q, k, v, _):
    weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v, weights


KEPT = {
    "weights_returned": with_weights,
    "a_learned_bias": spelled_out(lambda s, bias: s / 4 + bias),
    "mixed_heads": spelled_out(lambda s, _: s.flip(1) / 4),
    "transposed": spelled_out(lambda s, _: s.mT / 4),
    "centred": spelled_out(lambda s, _: s / s.amax(-1, keepdim=True)),
    "by_columns": lambda q, k, v, _: (q @ k.mT / 4).softmax(-2) @ v,
}


@pytest.mark.parametrize("name", list(sweep([(name,) for name in KEPT], 2)))
def test_what_only_looks_like_it(name, graphs):
    check_gradients(KEPT[name], *operands(128, 128, 16), leaf(128, 128, dtype=BF16))
    assert applications(graphs, "flash_attention") == 0


def dropping(q, k, v):
    """The other dropout gives the graph a seed."""
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25), F.dropout(q)


def shows_its_weights():
    """With these values, the result is the matrix of weights."""
    q, k, _ = operands(128, 128, 128)
    return q, k, torch.eye(128, dtype=BF16, device=DEVICE).repeat(1, 2, 1, 1).requires_grad_()


@pytest.mark.gpu
def test_backward_drops_the_weights_that_forward_dropped(graphs):
    compiled, tensors = whole(dropping), shows_its_weights()

    def seeded(*given):
        torch.manual_seed(1)
        return compiled(*given)[0]

    kept = seeded(*tensors) != 0
    assert applications(graphs, "flash_attention") == 1
    compare_gradients(
        seeded, lambda q, k, v: (q @ k.mT / 128**0.5).softmax(3) * kept / 0.75 @ v, *tensors
    )
