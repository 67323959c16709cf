"""Every lowering rule against eager. None of these may need an opaque step."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.cases import CASES, INDEXED, narrowest_of
from support.checks import DEVICE, check, copies, rand, sweep, tensor
from torch._subclasses import FakeTensorMode

DEGENERATE = {
    "no_rows": lambda shape: (0, *shape[1:]),
    "no_columns": lambda shape: (*shape[:-1], 0),
    "scalar": lambda shape: (),
}


def run(name, dtype, **how):
    _, function, *shapes = CASES[name]
    narrowest = narrowest_of(name, dtype)
    check(function, *(rand(*shape, dtype=dtype) for shape in shapes), narrowest=narrowest, **how)


@pytest.mark.parametrize("name", list(sweep([(name,) for name in CASES], 2)))
def test_first_dtype(name):
    run(name, CASES[name][0][0])


@pytest.mark.parametrize(
    ("name", "dtype"), list(sweep([(n, d) for n, case in CASES.items() for d in case[0][1:]], 12))
)
def test_other_dtypes(name, dtype):
    run(name, dtype)


@pytest.mark.parametrize("name", list(sweep([(name,) for name in CASES], 10)))
def test_through_aot(name):
    run(name, CASES[name][0][0], route="aot", opaque=None)


@pytest.mark.parametrize("name", list(sweep([(name,) for name in CASES], 8)))
def test_symbolic_sizes(name):
    run(name, CASES[name][0][0], route="auto", opaque=None, dynamic=True)


@pytest.mark.parametrize("shape", [(0,), (), (3, 0, 2)], ids=str)
def test_empty_and_scalar_tensors(shape):
    def function(x):
        return x.exp() + 1, x.sum(), x.softmax(-1), x.cumsum(0), torch.stack([x, x]), x.mean()

    check(function, rand(*shape))


@pytest.mark.parametrize(("name", "kind"), list(sweep(product(CASES, DEGENERATE), 30)))
def test_every_case_on_empty_and_scalar_tensors(name, kind):
    if DEVICE.type == "cuda" and name in INDEXED:
        pytest.skip("eager's device-side assertion would end the process")
    (dtype, *_), function, *shapes = CASES[name]
    args = [rand(*DEGENERATE[kind](shape), dtype=dtype) for shape in shapes]
    try:
        function(*copies(args))
        function(*map(FakeTensorMode(allow_non_fake_inputs=True).from_tensor, args))
    except (AssertionError, IndexError, RuntimeError, ValueError, ZeroDivisionError):
        pytest.skip("eager or its tracing rejects these shapes")
    check(function, *args, route="auto", opaque=None, narrowest=narrowest_of(name, dtype))


def test_special_values():
    inf, nan = torch.inf, torch.nan
    x = tensor([[nan, 1.0, -inf, inf, 0.0, 1e-42, 88.85, -3e38] * 2, [-inf] * 16, [2.0] * 16])

    def function(x):
        choices = x.clamp(-1, 1), x.maximum(x.flip(1)), x.relu(), x.argmax(1), x.argmin(1)
        return *choices, x.amax(1), x.softmax(1), x * 0, x // 1, x + inf

    check(function, x)
    # CPU eager overflows here, and CUDA does not.
    near_overflow = torch.compile(torch.sinh, backend="gcd")(tensor([88.85]))
    assert near_overflow.item() == pytest.approx(1.9321e38, rel=1e-4)


def test_python_division():
    a, b = tensor([1.0, -1.0, 7.5, 1e10, torch.inf]), tensor([0.1, 0.1, -2.0, 1e-20, 1.0])
    quotient = torch.compile(torch.floor_divide, backend="gcd")(a, b)
    assert quotient[:3].tolist() == [9, -10, -4] and quotient[4].isnan()


def test_integer_corners_do_not_trap():
    smallest = torch.iinfo(torch.int32).min
    a, b = tensor([smallest, 5, -5], torch.int32), tensor([-1, 0, 0], torch.int32)
    compiled = torch.compile(lambda a, b: (a // b, a % b, a.long() << 64, -a), backend="gcd")
    assert [x.tolist() for x in compiled(a, b)] == [
        [smallest, 0, 0],
        [0, 0, 0],
        [0, 0, 0],
        [smallest, -5, 5],
    ]


def test_each_op_rounds_as_in_eager():
    x, y = rand(64, 64, dtype=torch.bfloat16), rand(64, 64, dtype=torch.bfloat16)

    def function(x, y):
        return (x * y + x) * y - x.float().bfloat16(), x.float() * y.float() - x.float() * y.float()

    for got, eager in zip(
        torch.compile(function, backend="gcd")(x, y), function(x, y), strict=True
    ):
        assert torch.equal(got, eager)


def test_statistics_far_from_zero():
    check(lambda x: (x.var(-1), F.layer_norm(x, (512,))), rand(8, 512) + 1e5)
    huge = torch.full((2, 64), 8.5e37, device=DEVICE)
    assert torch.compile(F.layer_norm, backend="gcd")(huge, (64,)).eq(0).all()


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(765, torch.float32), (40000, torch.float32), (765, torch.bfloat16), (16385, torch.float16)],
)
def test_equal_numbers_have_no_spread(length, dtype):
    def function(x):
        by_channel = F.batch_norm(x.t(), None, None, training=True).t()
        return F.layer_norm(x, (length,)), F.group_norm(x[None], 4), by_channel, x.var(-1)

    values = tensor([100.1, -12345.678, 0.3, min(1e34, torch.finfo(dtype).max)])
    rows = values.to(dtype)[:, None].repeat(1, length)
    for result in torch.compile(function, backend="gcd")(rows):
        assert result.eq(0).all()


def test_a_variance_too_large_to_hold_is_infinite():
    masked = tensor([torch.finfo(torch.float32).min] * 2 + [1.0] * 6)
    assert torch.compile(torch.var, backend="gcd")(masked).item() == torch.inf
