"""Dropout cannot follow eager's stream, so it is held to what dropout means."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, Counting, leaf, rand
from support.gradients import direct
from torch.utils.checkpoint import checkpoint


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def philox(key, counter):
    """Philox4x32-10, from the paper."""
    (k0, k1), (a, b, c, d), low = key, counter, 2**32 - 1
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ k0, second & low, first >> 32 ^ d ^ k1, first & low
        k0, k1 = (k0 + 0x9E3779B9) & low, (k1 + 0xBB67AE85) & low
    return a, b, c, d


def test_the_bits_are_philox():
    assert philox((0, 0), (0, 0, 0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    compiled = direct(lambda x: F.dropout(x, 0.5))
    torch.manual_seed(3)
    seed = torch.randint(-(2**63), 2**63 - 1, (), device=DEVICE).item() % 2**64
    words = [w for block in range(8) for w in philox((seed % 2**32, seed >> 32), (block, 0, 0, 0))]
    torch.manual_seed(3)
    assert compiled(ones(64)).tolist() == [2.0 * (w >> bit & 1) for w in words for bit in (15, 31)]


@pytest.mark.parametrize(
    ("chance", "dtype"), [(0.1, torch.bfloat16), (0.001, torch.float32)], ids=str
)
def test_rate_scale_and_independence(chance, dtype):
    count = 1 << 18
    compiled = direct(lambda x: (F.dropout(x, chance), F.dropout(x, chance)))
    results = [*compiled(ones(count, dtype=dtype)), *compiled(ones(count, dtype=dtype))]
    for y in results:
        assert y.unique().tolist() == [0, torch.tensor(1 / (1 - chance)).to(dtype).item()]
        assert abs((y == 0).sum().item() - count * chance) < 5 * (count * chance) ** 0.5
    dropped = torch.stack([y == 0 for y in (*results, results[0].roll(1))]).double()
    assert (dropped.corrcoef().fill_diagonal_(0).abs() < 8 / count**0.5).all()


def test_a_seed_decides_the_mask_whatever_the_layout_or_the_kernel():
    def plain(x):
        return F.dropout(x, 0.3)

    def beside_a_reduction(x):
        y = F.dropout(x, 0.3)
        return y.t().contiguous().t() + 0 * y.sum(0)

    masks = []
    for function, x in [
        (plain, ones(40, 24)),
        (plain, ones(24, 40).t()),
        (beside_a_reduction, ones(40, 24)),
    ]:
        torch.manual_seed(1)
        masks.append(torch.compile(function, backend="gcd", dynamic=False)(x))
    assert torch.equal(masks[0], masks[1]) and torch.equal(masks[0], masks[2])


@pytest.mark.parametrize("how", ["direct", "aot", "checkpoint"])
def test_backward_uses_forwards_mask(how):
    def body(x):
        return F.dropout(x.t(), 0.4).square().t()

    function = (lambda x: checkpoint(body, x, use_reentrant=False)) if how == "checkpoint" else body
    x = leaf(33, 20)
    y = torch.compile(
        function, backend="gcd", options={"route": "aot" if how == "aot" else "direct"}
    )(x)
    assert (y == 0).any()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y / x)


def test_dropout_that_does_nothing_draws_nothing():
    compiled, x = direct(lambda x: F.dropout(F.dropout(x, 0.0), 0.5, training=False) + 1), rand(8)
    torch.manual_seed(2)
    expected = rand(4)
    torch.manual_seed(2)
    assert torch.equal(compiled(x), x + 1) and torch.equal(rand(4), expected)


def test_everything_dropped():
    assert direct(lambda x: F.dropout(x, 1.0))(rand(100)).eq(0).all()


def test_layers_share_their_kernels(graphs, daemon):
    def function(x, w):
        for _ in range(3):
            x = F.dropout(x @ w, 0.1)
        return x

    direct(function)(rand(8, 8), rand(8, 8))
    assert daemon.run("gcd-stat", "show", graphs[0][1]["key"]).count("KERNEL(") == 1


KERNELS = [
    pytest.param(name, marks=pytest.mark.gpu)
    for name in ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION")
]


@pytest.mark.parametrize("kernel", ["MATH", *KERNELS])
def test_attention_with_dropout(kernel):
    """The result is linear in the values, so it is their product with their gradient."""
    q, v = rand(2, 2, 64, 32, dtype=torch.bfloat16), leaf(2, 2, 64, 32, dtype=torch.bfloat16)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        compiled = direct(lambda q, v: F.scaled_dot_product_attention(q, q * 0.1, v, dropout_p=0.5))
        y, again = compiled(q, v), compiled(q, v)
    (gradient,) = torch.autograd.grad(y, v, y.detach())
    assert not torch.equal(y, again)
    assert (gradient.float() * v).sum().item() == pytest.approx(
        y.float().square().sum().item(), rel=0.01
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_uniform_and_bernoulli_draws(dtype):
    def function(x):
        return (
            torch.rand_like(x),
            torch.rand(x.shape, dtype=dtype, device=DEVICE),
            x.clone().bernoulli_(0.2),
        )

    counts = Counting()
    first, second, coins = (y.double() for y in direct(function)(ones(1 << 16, dtype=dtype)))
    assert counts["opaque_steps"] == 0 and not torch.equal(first, second)
    for y in (first, second):
        assert 0 <= y.min() < 0.01 and 0.99 < y.max() < 1 and abs(y.mean() - 0.5) < 0.008
    assert coins.unique().tolist() == [0, 1] and abs(coins.mean() - 0.2) < 0.008
