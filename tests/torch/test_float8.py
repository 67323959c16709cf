"""The 8-bit floats. Their results are held to eager's bit for bit, but for which NaN it is."""

import re

import pytest
import torch
import torch_gcd
from support import oracle
from support.checks import DEVICE, Counting, copies, leaf, rand, tensor
from support.exported import TARGET, Model, module
from support.gradients import differentiate, each_way, saved_by, whole
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torchao.float8 import convert_to_float8_training

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
each_float8 = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])


def assert_identical(got, eager):
    for a, b in zip(tree_leaves(got), tree_leaves(eager), strict=True):
        assert (a.dtype, oracle.strides_of(a)) == (b.dtype, oracle.strides_of(b))
        a, b = a.double(), b.double()
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(a.nan_to_num().signbit(), b.nan_to_num().signbit())


def check_exactly(function, *args, opaque=0, **how):
    counts = Counting()
    ours, eagers = copies(args), copies(args)
    assert_identical((whole(function, **how)(*ours), ours), (function(*eagers), eagers))
    assert counts["opaque_steps"] == opaque


def every_value(dtype):
    return torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype)


def hard_to_round(dtype):
    """Each value, each tie, the neighbours of both, and what lies beyond the range."""
    values = every_value(dtype).float()[:128]
    values = values[values.isfinite()]
    values = torch.cat([values, 2 * values[-1:] - values[-2:-1]])
    points = torch.cat([values, (values[1:] + values[:-1]) / 2])
    far = tensor([1e-45, 1e-38, 1e6, 1e30, 3e38, torch.inf, torch.nan])
    points = torch.cat([points, points.nextafter(2 * points), points.nextafter(0 * points), far])
    return torch.cat([points, -points])


@each_float8
def test_every_value_is_read_and_written_back(dtype):
    wider = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool, E4M3, E5M2)
    check_exactly(lambda x: [x.to(other, copy=True) for other in wider], every_value(dtype))


@each_float8
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_rounding(dtype, source):
    check_exactly(lambda x: (x.to(dtype), x.to(dtype).float() * 2), hard_to_round(dtype).to(source))


@each_float8
def test_integers_and_constants_are_rounded(dtype):
    def function(x):
        constants = [x.new_full([3], number, dtype=torch.float32) for number in (0.3, 470, -1e5)]
        return [y.to(dtype).float() for y in (x, x.to(torch.int8), x % 19, *constants)]

    check_exactly(function, torch.arange(-600, 600, device=DEVICE))


@each_float8
def test_rounding_in_packs(dtype):
    """A number that overflows keeps its sign."""
    x = torch.stack([hard_to_round(dtype).nan_to_num(0, torch.inf, -torch.inf)] * 8)
    got = whole(lambda x: x.to(dtype))(x)
    assert torch.equal(got.view(torch.uint8), x.to(dtype).view(torch.uint8))
    check_exactly(lambda x: x.to(dtype), torch.stack([hard_to_round(dtype)] * 8))


@each_float8
@each_way
@pytest.mark.parametrize("sizes", [(96, 160), (1032, 1048)], ids=["small", "tiled"])
def test_scaling_a_matrix_in_both_layouts(dtype, sizes, how):
    def quantize(x):
        scale = torch.finfo(dtype).max / x.abs().max().float()
        y = (x.float() * scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
        return y, y.t().contiguous().t(), scale

    check_exactly(quantize, rand(*sizes, dtype=torch.bfloat16), **how)


@each_way
def test_a_reshape_before_rounding(how):
    def function(x, scales):
        flat, crossed = x.flatten(0, 1), x.transpose(0, 2).flatten(1)
        steps = [flat * scales[1], flat * scales[:5], crossed.abs().clamp(max=scales[0, ...]) * 3]
        single = x[:1, 1:2, 2:3].view(1).double().view([]).half()
        return [y.to(E4M3) for y in steps], single

    check_exactly(function, rand(4, 3, 5), rand(7), **how)


def float8_layer(width):
    return convert_to_float8_training(torch.nn.Linear(width, 32, bias=False, device=DEVICE))


@each_way
@pytest.mark.parametrize(
    "rows", [pytest.param(16, marks=pytest.mark.full), 1040], ids=["small", "tiled"]
)
def test_forward_rounds_for_backward_too(rows, how):
    layer, x = float8_layer(528), leaf(2, rows, 528, dtype=torch.float32)

    def function(x):
        return layer(x * 3)

    compiled = whole(function, **how)
    got, eager = (differentiate(f, [x], [layer.weight]) for f in (compiled, function))
    torch.testing.assert_close(got, eager, rtol=1e-4, atol=1e-4)
    if "route" not in how:
        strides = sorted(y.stride() for y in saved_by(compiled, x) if y.numel() > 1)
        assert strides == [(1, 32), (1, 2 * rows)]


def test_a_checkpoint_saves_nothing_that_it_has_rounded():
    layer, x = float8_layer(48), leaf(2, 16, 48, dtype=torch.float32)
    compiled = whole(lambda x: checkpoint(layer, x, use_reentrant=False))
    got, eager = (differentiate(f, [x], [layer.weight]) for f in (compiled, layer))
    torch.testing.assert_close(got, eager, rtol=1e-4, atol=1e-4)
    assert all(y is layer.weight for y in saved_by(compiled, x))


@each_float8
@each_way
def test_a_cache_is_written_and_read(dtype, how):
    def step(cache, x, positions):
        cache[:, positions] = x.to(dtype)
        cache[0, :2] = x[1].to(dtype)
        return torch.cat([cache, cache.new_zeros(2, 1, 8)], 1)[:, 2:].to(x.dtype), cache[1:].clone()

    check_exactly(step, rand(2, 6, 8, dtype=dtype), rand(2, 2, 8), tensor([4, 3]), **how)


@each_float8
def test_a_thin_product_converts_its_weights(dtype, graphs):
    x, w = rand(3, 72, dtype=torch.int8).bfloat16(), rand(40, 72, dtype=torch.int8).to(dtype)
    check_exactly(lambda x, w: x @ w.to(x.dtype).t(), x, w)
    assert (graphs[-1][1]["kernels"], graphs[-1][1]["products"]) == (1, 0)


def test_arithmetic_is_left_to_pytorch():
    check_exactly(lambda x: x.isnan(), every_value(E4M3), opaque=1)


@each_float8
def test_a_gradient_is_rounded_on_its_way_through(dtype):
    def function(x):
        return (x * 2).to(dtype).float() * 3

    x = leaf(40, dtype=torch.float32)
    assert_identical(differentiate(whole(function), [x]), differentiate(function, [x]))


@each_way
@pytest.mark.parametrize("by_rows", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
def test_a_scaled_product_is_no_opaque_step(by_rows, biased, how):
    def function(a, b, scale_a, scale_b, bias):
        a, b = a.to(E4M3), b.to(E4M3).t()
        bias = bias if biased else None
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=torch.bfloat16).relu()

    scales = (rand(48, 1), rand(1, 32)) if by_rows else (rand(), rand())
    bias = rand(32, dtype=torch.bfloat16)
    check_exactly(function, rand(48, 64), rand(32, 64), *scales, bias, **how)


def test_a_scaled_product_that_pytorch_refuses_raises_its_error():
    def function(a, scale):
        return torch._scaled_mm(a, a.t(), scale, scale.t(), out_dtype=torch.bfloat16)

    # The CPU has no scales by rows, and a GPU no product of two e5m2.
    args = rand(32, 32, dtype=E5M2), rand(32, 1)
    with pytest.raises((RuntimeError, ValueError)) as eager:
        function(*args)
        pytest.skip("this release of PyTorch takes the product")
    with pytest.raises(eager.type, match=re.escape(str(eager.value)[:40])):
        whole(function)(*args)


def test_an_exported_model_has_float8_weights(tmp_path):
    def forward(self, x, scale):
        return torch._scaled_mm(x.to(E4M3), self.buffer.t(), scale, scale, out_dtype=torch.float32)

    model = module(forward, buffer=rand(16, 32).mul(4).round().to(E4M3))
    args = rand(16, 32).mul(4).round(), tensor(0.5)
    torch_gcd.export(model, args, tmp_path, targets=[TARGET])
    with Model(tmp_path) as exported:
        assert torch.equal(exported(*args)[0], model(*args))
