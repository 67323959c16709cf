"""flex_attention takes the direct route, stores no scores, and agrees with its spelled-out form."""

import math
import random
from itertools import product

import pytest
import torch
from support.checks import DEVICE, Counting, compare, leaf, rand, sweep
from support.flex import Attention, each_kind_of_gpu, gradients_on_the_cpu, operands
from support.gradients import assert_all_agree, compare_gradients, three_runs, whole
from support.plans import applications, largest_buffer, launched, shown
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.utils.checkpoint import checkpoint

__all__ = ["each_kind_of_gpu", "gradients_on_the_cpu"]

pytestmark = pytest.mark.sanitized(False)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
LONGEST = 520


def causal(b, h, q, k):
    return q >= k


def capped(score, *_):
    return 3 * torch.tanh(score / 3)


def random_mask(draw):
    reach, prefixes = draw.randint(1, 200), torch.randint(300, (2,), device=DEVICE)
    documents = (torch.rand(2, LONGEST, device=DEVICE) < 0.01).cumsum(1)
    table = torch.rand(LONGEST // 40, LONGEST // 40, device=DEVICE) < 0.3
    return draw.choice(
        [
            None,
            causal,
            lambda b, h, q, k: (q - k).abs() <= reach * (h + 1),
            lambda b, h, q, k: (q >= k) | (k < prefixes[b]),
            lambda b, h, q, k: (documents[b, q] == documents[b, k]) & (q >= k),
            lambda b, h, q, k: table[q // 40, k // 40],
            lambda b, h, q, k: k > q + reach,
            lambda b, h, q, k: (q * 1103515245 + k * 12345) % 7 < 3,
        ]
    )


def random_score_mod(draw):
    slopes, table = rand(4).abs() / 20, rand(2 * LONGEST, dtype=BF16)
    return draw.choice(
        [
            None,
            capped,
            lambda s, b, h, q, k: s - slopes[h] * (q - k).abs(),
            lambda s, b, h, q, k: s + table[q - k],
            lambda s, b, h, q, k: torch.where(q % 3 == k % 3, s * (b + 1), s.sin()),
            lambda s, b, h, q, k: torch.where(k % 5 > 0, s.relu(), -math.inf),
            lambda s, b, h, q, k: s * s.sigmoid(),
        ]
    )


@pytest.mark.parametrize("seed", list(sweep([(seed,) for seed in range(120)], 70)))
def test_random_masks_scores_and_sizes(seed, each_kind_of_gpu, graphs):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    attention = Attention(
        random_score_mod(draw),
        random_mask(draw),
        block=draw.choice([128, 128, 256, 64, (128, 32)]),
        scale=draw.choice([None, None, 0.3, -0.1]),
        with_log_sum=draw.random() < 0.3,
    )
    lengths = [draw.choice([draw.randint(17, 300), 128, 256]) for _ in range(2)]
    size = draw.choice([16, 24, 32, 64, 72, 128])
    tensors = operands(
        *lengths,
        size,
        draw.choice([BF16, BF16, F16, F32]),
        batch=draw.randint(1, 2),
        heads=draw.choice([(1, 1), (2, 2), (2, 1), (4, 2)]),
        value_size=draw.choice([size, size, 48]),
    )
    if draw.random() < 0.3:
        tensors = [x.detach().transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    attention.check(*(x.requires_grad_() for x in tensors), dynamic=draw.random() < 0.2)
    assert applications(graphs, "flash_attention") == 1


HEADS = product([(20, 20), (96, 96), (128, 128), (192, 128), (256, 256), (64, 256)], [BF16, F32])


@pytest.mark.parametrize(
    ("size", "value_size", "dtype"),
    list(sweep([(*a, b) for a, b in HEADS], 99, lambda *x: x[2] == F32 or None)),
)
def test_each_size_of_head(size, value_size, dtype, each_kind_of_gpu, graphs):
    tensors = operands(150, 140, size, dtype, heads=(1, 1), value_size=value_size)
    Attention(mask_mod=causal).check(*tensors)
    assert applications(graphs, "flash_attention") == 1


@pytest.mark.full
def test_a_long_row_passes_through_every_stage_and_stores_no_scores(graphs, daemon):
    Attention(capped).check(*operands(650, 650, 16, heads=(1, 1)))
    assert largest_buffer(graphs, daemon) <= 650 * 16


def test_each_key_is_counted_once_where_it_belongs(each_kind_of_gpu):
    """With equal scores a query gets the mean of its values, here whole numbers."""

    def window(b, h, q, k):
        return (k >= q) & (k < q + 64)

    q, k, _ = operands(193, 257, 64, F16)
    keys, elements = torch.arange(257, device=DEVICE)[:, None], torch.arange(64, device=DEVICE)
    v = (64 * (keys % 64 == elements) * (1 + keys // 64)).to(k).expand_as(k).contiguous()
    attention = Attention(mask_mod=window)
    with torch.no_grad():
        got = whole(attention.fused(attention.block_mask(q, k)))(q * 0, k, v)
        assert torch.equal(
            got.double(), attention.spelled_out(q.double() * 0, k.double(), v.double()).round()
        )


@pytest.mark.parametrize(
    ("score_mod", "schedule"), [(lambda s, b, h, q, k: s - k / 64, "attention"), (capped, "flash")]
)
def test_a_few_queries(score_mod, schedule, graphs, daemon):
    attention = Attention(score_mod, lambda b, h, q, k: (k > 130) & (k < 290 + q))
    attention.check(*(x.detach() for x in operands(2, 400, heads=(4, 2))), trains=False)
    assert schedule in launched(graphs, daemon)


@pytest.mark.sanitized(True)
def test_queries_that_see_nothing():
    attention = Attention(capped, lambda b, h, q, k: (q > 140) & (k < q - 150), with_log_sum=True)
    attention.check(*operands(260, 200, 16))


def test_a_hidden_score_may_have_any_slope():
    Attention(lambda s, b, h, q, k: s / (q - k + 1), causal).check(*operands(130, 130, 16))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a device-side assertion would end the process")
def test_an_index_out_of_range_fails():
    table = rand(100)
    attention = Attention(lambda s, b, h, q, k: s + table[q + k])
    with pytest.raises(RuntimeError, match="index out of bounds"), torch.no_grad():
        whole(attention.fused(None))(*operands(40, 70, 16))


def test_scores_that_a_bias_swamps():
    Attention(lambda s, b, h, q, k: s + (q % 2) * -3e38).check(*operands(40, 140, 16))


def test_results_are_those_of_pytorchs_own():
    mask = create_block_mask(causal, None, None, 130, 130, DEVICE)

    def function(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        wanted = AuxRequest(lse=True, max_scores=q.is_cuda)
        out, more = flex_attention(q, k, v, capped, mask, return_aux=wanted)
        return out, more.lse, more.max_scores

    tensors = [rand(2, 130, 3, 16) for _ in range(3)]
    with torch.no_grad():
        got = whole(function)(*tensors)
        expected = torch.compile(function, backend="eager")(*tensors)
    torch.testing.assert_close(got, expected, check_stride=True)


def test_one_graph_serves_every_length(graphs):
    attention, counts = Attention(capped, causal), Counting()

    def function(q, k, v, mask):
        return flex_attention(q, k, v, capped, mask)

    compiled = whole(function, dynamic=True)
    for length in (300, 385):
        tensors = operands(length, length, 16)
        mask = attention.block_mask(*tensors[:2])
        compare_gradients(lambda *x, m=mask: compiled(*x, m), attention.spelled_out, *tensors)
    assert counts["direct"] == 1 and counts["opaque_steps"] == 0


@pytest.mark.full
def test_a_block_mask_that_the_graph_makes(graphs, daemon):
    documents = torch.arange(300, device=DEVICE) // 110
    attention = Attention(mask_mod=lambda b, h, q, k: documents[q] == documents[k])

    def function(q, k, v):
        mask = create_block_mask(attention.mask_mod, None, None, 300, 300, DEVICE)
        return flex_attention(q, k, v, block_mask=mask)

    compare_gradients(whole(function), attention.spelled_out, *operands(300, 300, 16))
    assert "flash" in launched(graphs, daemon)


WAYS = {
    "compiled": {},
    "by_pytorch": {"op_rules": {"gcd.attend": "pytorch"}},
    "via_aot": {"route": "aot"},
    "uncompiled": {"wait": False},
}


@pytest.mark.parametrize("way", WAYS)
def test_the_lists_of_blocks_have_the_first_say(way):
    """A block that is not listed is hidden, and a full one is not masked."""

    def ints(*rows):
        return torch.tensor([[rows]], dtype=torch.int32, device=DEVICE)

    lists = ints(1, 0), ints([1, 0], [0, 1]), ints(0, 1), ints([0, 1], [0, 1])
    mask = BlockMask.from_kv_blocks(*lists, mask_mod=lambda b, h, q, k: k % 2 == 0)
    meant = Attention(
        mask_mod=lambda b, h, q, k: torch.where(q < 128, (k > 127) & (k % 2 == 0), k < 128)
    )
    compiled = torch.compile(meant.fused(mask), backend="gcd", options=WAYS[way])
    size = 24 if way == "uncompiled" else 16  # it must miss
    compare_gradients(compiled, meant.spelled_out, *operands(256, 256, size))


def test_float64_has_its_statistics_in_float64():
    attention = Attention(capped, causal, with_log_sum=True)
    q, k, v = operands(20, 20, 16, torch.float64)
    compiled = torch.compile(attention.fused(attention.block_mask(q, k)), backend="gcd")
    compare_gradients(compiled, attention.spelled_out, q, k, v)


def test_a_symbolic_size_in_score_mod_via_aot():
    def attention(q):
        return Attention(lambda score, b, h, i, j: score * math.log(q.shape[2]) + j / q.shape[2])

    def function(q, k, v):
        return flex_attention(q, k, v, attention(q).score_mod)

    compiled = torch.compile(function, backend="gcd", dynamic=True, options={"route": "aot"})
    q, k, v = operands(20, 20, 16, F32)
    compare_gradients(compiled, attention(q).spelled_out, q, k, v)


LEARNED = {
    "a_table": (lambda t, s, b, h, q, k: s + t[h, q - k], (2, 300)),
    "slopes": (lambda t, s, b, h, q, k: s - t[h].exp() / 20 * (q - k), (2,)),
    "a_cap": (lambda t, s, b, h, q, k: (t + 4) * torch.tanh(s / (t + 4)), ()),
    "both_ends": (lambda t, s, b, h, q, k: s * (t[b, q] * t[b, k]).sigmoid(), (2, 150)),
    "twice": (lambda t, s, b, h, q, k: s * t[k] + t[k].relu(), (150,)),
    "one_for_each_score": (lambda t, s, b, h, q, k: s + t[h, q, k], (2, 150, 150)),
    "only_compared": (lambda t, s, b, h, q, k: torch.where(t[k] > 0, s, -s), (150,)),
}


@pytest.mark.parametrize(
    ("name", "dtype", "how"),
    list(
        sweep(
            product(LEARNED, [BF16, F32], ["static", "dynamic", "deterministic"]),
            99,
            lambda name, *rest: (name, *rest) == ("a_table", BF16, "static") or None,
        )
    ),
)
def test_a_captured_tensor_gets_its_gradient(name, dtype, how, graphs, daemon):
    score_mod, shape = LEARNED[name]
    tensors = [*operands(150, 150, 16, dtype, batch=2), leaf(*shape, dtype=F32)]

    def attention(learned):
        return Attention(lambda *given: score_mod(learned, *given), causal)

    mask = attention(None).block_mask(*tensors[:2])
    compiled = torch.compile(
        lambda q, k, v, t: attention(t).fused(mask)(q, k, v),
        backend="gcd",
        dynamic=how == "dynamic",
    )
    torch.use_deterministic_algorithms(how == "deterministic")
    try:
        runs = three_runs(compiled, lambda q, k, v, t: attention(t).spelled_out(q, k, v), tensors)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_all_agree(*runs, dtype)
    assert how != "static" or largest_buffer(graphs, daemon) < 4 * 150 * 150
    assert ("by_learned" in shown(graphs, daemon)) == (
        how != "deterministic" and name != "only_compared"
    )


@pytest.mark.parametrize("wanted", list(sweep([(0,), (1,), (2,)], 3, lambda _: "any")))
def test_only_one_operand_needs_a_gradient(wanted):
    tensors = [x.requires_grad_(i == wanted) for i, x in enumerate(operands(70, 140, 16))]
    Attention(mask_mod=causal).check(*tensors)


@pytest.mark.full
def test_operands_that_lie_badly_and_a_checkpoint():
    attention = Attention(capped)

    def arrange(call):
        def function(q, k, v):
            given = q[..., 1:17], k.mT, v.expand(2, 2, 70, 16)
            return checkpoint(call, *given, use_reentrant=False).sum(3)

        return function

    tensors = (
        leaf(2, 2, 40, 17, dtype=BF16),
        leaf(2, 2, 16, 70, dtype=BF16),
        leaf(70, 16, dtype=BF16),
    )
    compare_gradients(
        whole(arrange(attention.fused(None))), arrange(attention.spelled_out), *tensors
    )


@pytest.mark.full
def test_an_input_at_an_odd_address():
    attention, (q, k, v) = Attention(), operands(40, 70, 16)
    compiled = whole(attention.fused(None))
    with torch.no_grad():
        for start in (0, 1):
            k = rand(k.numel() + 1, dtype=BF16)[start:][: k.numel()].view_as(k)
            compare(compiled, attention.spelled_out, q, k, v)


@pytest.mark.full
def test_autocast_narrows_the_operands():
    attention = Attention(capped)
    with torch.autocast(DEVICE.type, BF16):
        compare_gradients(
            whole(attention.fused(None)),
            lambda *x: attention.spelled_out(*(y if y.dtype != F32 else y.to(BF16) for y in x)),
            *operands(40, 70, 16, F32),
            narrowest=BF16,
        )
