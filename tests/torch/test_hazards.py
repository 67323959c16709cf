"""Ways in which other compilers and their caches have given wrong answers."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, check, leaf, rand, tensor
from support.gradients import check_gradients

INF, NAN = torch.inf, torch.nan
U8, BF16 = torch.uint8, torch.bfloat16

# Each must give eager's very values. A name: the function, and its arguments' values and dtypes.
EXACT = {
    "negated_bytes": (lambda x: (-x > 3, -x + 0.5, (-x).long()), ([0, 1, 200], U8)),
    "signs_of_division": (
        lambda a, b: (a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc")),
        ([7, -7, 7, -7, 0], None),
        ([2, 2, -2, -2, -3], None),
    ),
    "remainder_of_a_huge_quotient": (torch.remainder, ([1e10, -1e10], None), ([1e-20, 3.0], None)),
    "nan_times_integer_zero": (
        lambda x: (x * 0, x * torch.zeros_like(x, dtype=torch.int64)),
        ([NAN, INF, 1.0], None),
    ),
    "cancelled_products": (
        lambda a, b: (a * b - a * b).argmax(),
        ([0.1, 1e7, 3.3], None),
        ([0.7, 1.1, 9.9], None),
    ),
    "cast_and_back": (lambda x: x.to(BF16).float().sum(), ([1.001, 257.0, -3.003], None)),
    "bf16_against_numbers": (
        lambda x: (x == 3.14, x > 3.14, x < 3.14),
        ([3.14, 3.15, 3.13], BF16),
    ),
    "extreme_literals": (
        lambda x: (
            x.masked_fill(x > 0, torch.finfo(x.dtype).min),
            x + NAN,
            x.clamp(-INF, INF),
            torch.full_like(x, -(2**63), dtype=torch.int64) + 1,
        ),
        ([1.0, -1.0], None),
    ),
    "subnormals": (lambda x: (x * 2, x + x, x > 0, x.abs().amax()), ([1e-42, -1e-45], None)),
    "signed_zeros": (
        lambda x: [torch.copysign(torch.ones_like(x), y) for y in (x + 0, x * 1, -x, 0 - x, x - 0)],
        ([0.0, -0.0], None),
    ),
    "sign_bits": (
        lambda x: (x.signbit(), (-x).signbit(), torch.minimum(x, x.flip(0))),
        ([0.0, -0.0, -1.0, 2.0, 0.0, -0.0], None),
    ),
    "sum_into_one_row": (
        lambda x: x[:1].scatter_add(0, torch.zeros_like(x, dtype=torch.int64), x) * 2,
        ([[1.0, 2], [3, 4]], None),
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact(name):
    function, *given = EXACT[name]
    args = [tensor(*each) for each in given]
    got = torch.compile(function, backend="gcd", options={"route": "direct"})(*args)
    torch.testing.assert_close(got, function(*args), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_a_threshold_is_rounded_as_on_cuda():
    """Eager on the CPU does not round it."""
    x = tensor([0.1, 0.11], BF16)
    assert torch.equal(
        torch.compile(F.threshold, backend="gcd")(x, 0.1, 7.0), F.threshold(x, 0.1, 7.0)
    )


def test_softmax_sees_one_value_for_maximum_and_exponent():
    check(lambda x: ((x / 1e-6).softmax(-1), (x * 3 + 1e14).softmax(-1)), rand(4, 40))


def test_the_first_nan_wins_across_blocks():
    x = rand(3, 70000)
    x[0, [69000, 40000]], x[1, [123, 60000]] = NAN, 9
    check(lambda x: (x.argmax(1), x.argmin(1), *x.max(1), x.argmax()), x)


def test_a_long_sum_of_ones():
    count = 2**25 if DEVICE.type == "cuda" else 2**20
    assert torch.compile(torch.sum, backend="gcd")(torch.ones(count, device=DEVICE)) == count


def test_maximum_over_mixed_layouts():
    check(lambda a, b: (a.t() + b).max(1), rand(33, 70).round(), rand(70, 33).round())


def test_index_arithmetic_over_symbols():
    check(lambda x: x.flatten().repeat(2).flip(0), rand(2, 4)[:, ::2], dynamic=True)


def test_rows_written_by_index_and_then_flipped():
    def function(x, rows, values):
        x[rows] = values
        return x.add_(x.flip(0))

    size = 1024 if DEVICE.type == "cuda" else 24
    check(function, rand(size, size), tensor([5, 0, -1]), rand(3, size))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a device-side assertion would end the process")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.index_select(0, i - 5),
        lambda x, i: x.index_copy(0, i, x[:1]),
        lambda x, i: x.scatter_add(0, i.expand(1, 8), x),
        lambda x, i: F.cross_entropy(x[:1], i * 2),
    ],
    ids=["select", "copy", "add", "loss"],
)
def test_an_index_out_of_bounds_is_an_error(function):
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.compile(function, backend="gcd")(rand(4, 8), tensor([4]))


PAST_THE_TABLE = """
import torch
lookup = torch.compile(torch.nn.functional.embedding, backend="gcd")
lookup(torch.tensor([1, 4], device="cuda"), torch.ones(4, 8, device="cuda")).cpu()
"""


@pytest.mark.gpu
def test_an_index_out_of_bounds_is_a_device_side_assertion():
    ended = subprocess.run([sys.executable, "-c", PAST_THE_TABLE], capture_output=True, text=True)
    assert ended.returncode and "device-side assert" in ended.stderr
    assert "a gcd kernel" in ended.stderr and "index out of bounds" in ended.stderr


def test_constant_integer_corners_do_not_trap():
    def function(x):
        smallest, zero = torch.full_like(x, -(2**31)), torch.zeros_like(x)
        return smallest // (zero - 1), smallest % (zero - 1), smallest // zero, smallest % zero

    got = torch.compile(function, backend="gcd")(tensor([0], torch.int32))
    assert [x.item() for x in got] == [-(2**31), 0, 0, 0]


def test_many_intermediates_that_all_use_each_other():
    def function(x):
        values = [x]
        for _ in range(32):
            values.append((sum(values) / len(values)).sin())
        return values[-1]

    check_gradients(function, leaf(16))


@pytest.mark.full
def test_a_thousand_pieces():
    check(lambda pieces: torch.cat(pieces) + 1, [rand(1 + i % 3) for i in range(1000)])


@pytest.mark.gpu
@pytest.mark.full
def test_indices_past_32_bits():
    compiled = torch.compile(lambda x: (x + 1)[-9:].clone(), backend="gcd", dynamic=True)
    lookup = torch.compile(lambda x, i: x.view(-1, 8)[i], backend="gcd")
    for count in (64, 2**31 + 8):
        x = torch.zeros(count, dtype=U8, device=DEVICE)
        x[-1] = 7
        assert compiled(x).tolist() == [1] * 8 + [8]
        assert lookup(x, tensor([count // 8 - 1], torch.int32))[0, -1] == 7


@pytest.mark.full
def test_a_chain_of_fifty_thousand_nodes(daemon):
    lines = [f"%{i + 1} = aten.add.Scalar(%{i}, 1)" for i in range(50000)]
    text = "\n".join(["%0 = aten.arange(4)", *lines, "output %50000"])
    assert "= 50000 50001 50002 50003 " in daemon.emulate(text)
