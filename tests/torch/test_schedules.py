"""Each schedule on both sides of its thresholds, and how many kernels common patterns become."""

import re
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, check, compare, leaf, rand, sweep
from support.decoding import rms_norm
from support.gradients import check_gradients
from support.plans import launched, shown
from support.programs import ROOT

ROWS = [(5, 10), (33, 31), (4, 64), (7, 264), (3, 768), (2, 1024), (3, 1032), (2, 2050)]
LONG_ROWS = [(2, 4096), (1, 16385), (1, 32768), (1, 32776), (2, 70001), (1, 1 << 20)]
COLUMNS = [(10, 1), (12, 3), (49, 64), (100, 257), (1024, 8), (1025, 40), (5000, 24), (40000, 2)]
DTYPES = [torch.float32, torch.bfloat16]


def cases(shapes, one_in):
    """The default slice has every shape."""
    every = [(*shape, dtype) for shape in shapes for dtype in DTYPES]
    return list(sweep(every, one_in, lambda *case: case[:-1]))


@pytest.mark.parametrize(("rows", "length", "dtype"), cases(ROWS + LONG_ROWS, 2))
def test_rows(rows, length, dtype):
    def function(x, y):
        z = x + y
        return z, z.softmax(-1), z.sum(-1) * 2, z.argmax(-1)

    check(function, rand(rows, length, dtype=dtype), rand(length, dtype=dtype))


# A function of two tensors, their shape, and how many of them it stages.
STAGED = {
    "packs of 4 bytes": (lambda x, y: x.softmax(-1), (133, 16386), 1),
    "packs of 8 bytes": (lambda x, y: x.log_softmax(-1), (3, 16388), 1),
    "two dtypes": (lambda x, y: F.layer_norm(x + y, x.shape[1:], y[0]), (3, 16386), 2),
    "only most fits": (lambda x, y: (x * y.float()).softmax(-1), (3, 30000), 2),
    "first read in a later phase": (lambda x, y: (x.softmax(-1) + y).softmax(-1), (3, 16392), 2),
    "rows picked by a tensor": (lambda x, y: x[y[:, 0].argsort()].softmax(-1), (3, 16392), 1),
    "in place": (lambda x, y: x.div_(x.abs().amax(-1, keepdim=True)), (3, 16392), 1),
    "read once": (lambda x, y: x.sum(-1), (3, 16392), 0),
}


@pytest.mark.parametrize("name", STAGED)
def test_long_rows_in_shared_memory(name, graphs, daemon):
    function, shape, staged = STAGED[name]
    check(function, rand(*shape, dtype=torch.bfloat16), rand(*shape, dtype=torch.float64))
    assert shown(graphs, daemon).count("stage_pack(") == staged


@pytest.mark.parametrize(("length", "columns", "dtype"), cases(COLUMNS, 2))
def test_columns(length, columns, dtype):
    check(lambda x: (x.sum(0) + 1, x.softmax(0), x.argmin(0)), rand(length, columns, dtype=dtype))


@pytest.mark.parametrize("length", [2, 31, 32, 33, 1000])
def test_scans(length):
    check(lambda x: ((x * 2).cumsum(1) + 1, x.cumsum(0)), rand(5, length, dtype=torch.int64))


def test_long_sum_is_exact():
    ones = torch.ones((), device=rand().device).expand(1 << 25)
    assert torch.compile(lambda x: (x * 1).sum(), backend="gcd")(ones).item() == 1 << 25


def rotary(x, cos):
    x = x.view(2, 8, 4, 32).transpose(1, 2)
    return x * cos + torch.cat([-x[..., 16:], x[..., :16]], -1) * cos


def residual_norm(x, y):
    z = x + y
    return z, F.layer_norm(z, (128,))


PATTERNS = {
    "bias_gelu": (1, lambda x, b: F.gelu(x + b), (16, 128), (128,)),
    "swiglu": (1, lambda x: F.silu(x[:, :64]) * x[:, 64:], (16, 128)),
    "rotary": (1, rotary, (2, 8, 128), (8, 32)),
    "rms_norm": (1, rms_norm, (16, 128), (128,)),
    "residual_norm": (1, residual_norm, (16, 128), (16, 128)),
    "siblings": (1, lambda x: (x.exp(), x + 1, x.sum(1), x.amax(1)), (16, 128)),
    "norm_relu_pool": (
        1,
        lambda x, m: F.max_pool2d(F.batch_norm(x, m, m * m).relu(), 3, 2, 1),
        (2, 8, 12, 12),
        (8,),
    ),
    "rows_then_columns": (2, lambda x: x.softmax(1).sum(0), (16, 128)),
    "views_into_product": (0, lambda x, w: x.view(4, 16, 128)[1:3] @ w.t(), (64, 128), (8, 128)),
    "update_in_place": (1, lambda p, g: p.mul_(0.9).add_(g, alpha=-0.1), (16, 128), (16, 128)),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_kernel_count(name, graphs):
    kernels, function, *shapes = PATTERNS[name]
    check(function, *(rand(*shape, dtype=torch.bfloat16) for shape in shapes))
    assert [summary["kernels"] for _, summary in graphs] == [kernels]


@pytest.mark.gpu
def test_indices_past_32_bits():
    x = torch.zeros(2**31 + 8, dtype=torch.uint8, device="cuda")
    x[-3] = 7
    result, total = torch.compile(lambda x: (x + 1, x.sum()), backend="gcd", dynamic=False)(x)
    assert result[-4:].tolist() == [1, 8, 1, 1] and total.item() == 7


@pytest.mark.gpu
def test_symbolic_size_grows_past_32_bits():
    compiled = torch.compile(lambda x: x.flip(0) + 1, backend="gcd", dynamic=True)
    for size in (100, 2**31 + 8):
        x = torch.zeros(size, dtype=torch.uint8, device="cuda")
        x[1] = 7
        assert compiled(x)[-3:].tolist() == [1, 8, 1]


def by_channel(x, a, b):
    return torch.addcmul(a.float(), x.float(), b.float()).to(x.dtype) + b


TILED = {
    "flat": (lambda x: F.gelu(x) * 2, (1031, 1024)),
    "flat_odd": (lambda x: x * 2, (1031, 1021)),
    "transposed": (lambda a, b: a + b.t(), (1033, 1048), (1048, 1033)),
    "transposed_squares": (lambda a, b: a + b.t(), (1032, 1048), (1048, 1032)),
    "transposed_wide": (lambda a, b: a + b.t(), (8, 131080), (131080, 8)),
    "transposed_tall": (lambda a, b: a + b.t(), (26216, 40), (40, 26216)),
    "transposed_odd": (lambda a, b: a + b.t(), (1031, 1021), (1021, 1031)),
    "transposed_batches": (lambda x: x.mT.contiguous(), (5, 40, 5304)),
    "channels": (by_channel, (5501, 192), (192,), (192,)),
    "many_channels": (by_channel, (5, 64 * 3281), (64 * 3281,), (64 * 3281,)),
    "odd_rows": (
        lambda x, s: x * s + torch.arange(x.shape[1], device=x.device) % 7,
        (513, 2051),
        (513, 1),
    ),
}


TILED_CASES = sweep(
    product(TILED, DTYPES, (False, True)), 4, lambda name, _, dynamic: None if dynamic else name
)


@pytest.mark.parametrize(("name", "dtype", "dynamic"), list(TILED_CASES))
def test_tiles(name, dtype, dynamic, graphs, daemon):
    function, *shapes = TILED[name]
    check(function, *(rand(*shape, dtype=dtype) for shape in shapes), dynamic=dynamic)
    assert dynamic or "tile" in launched(graphs, daemon)


def interleaved(x, angle):
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([-second, first], -1).flatten(-2)
    return turned * angle.repeat_interleave(2, -1) + x


def table_of_pieces(x, a):
    table = torch.cat([a[:, :8].double().cos().float(), a[:, 8:].double().sin().float()], 1)
    return x * table[:, None]


SHUFFLED = {
    "interleaved": (interleaved, (3, 5, 32), (5, 16)),
    "after_cat": (
        lambda x, a: interleaved(torch.cat([x, x[:2] * 2]), a),
        (3, 32),
        (16,),
    ),
    "flipped": (lambda x, y: x.flip(1) + y, (5, 64), (5, 64)),
    "transposed_table": (lambda x, a: x * torch.cat([a.mT, a.mT], 2).cos(), (3, 8, 32), (1, 16, 8)),
    "table_of_pieces": (table_of_pieces, (1024, 8, 64), (1024, 64)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SHUFFLED)
def test_lanes_that_read_a_pack_in_another_order(name, dtype, graphs, daemon):
    function, *shapes = SHUFFLED[name]
    check(function, *(rand(*shape, dtype=dtype) for shape in shapes))
    last = shown(graphs, daemon).rpartition("KERNEL(")[2]
    assert "load_pack" in last and "double" not in last and not re.search(r"unpack\(p\d+\[", last)


@pytest.mark.parametrize("length", [7, 9, 11, 13])
def test_a_shuffled_pack_never_passes_the_end(length):
    def function(x, y):
        return x[: length // 4 * 8] * y[1:][: length // 4 * 4].repeat_interleave(2)

    check(function, rand(32, dtype=torch.bfloat16), rand(length + 1, dtype=torch.bfloat16))


# Each result is positive and has many rows, so that one row is a small part of its norm.
BY_SCHEDULE = {
    "product": (lambda x: (x[:16] @ x.t()).t(), (256, 40)),
    "attention": (lambda x: F.scaled_dot_product_attention(x[:, :, :1], x, x), (64, 1, 8, 40)),
    "flash": (lambda x: (x @ x.t() / 64).softmax(1) @ x.abs(), (512, 16)),
    "gemm": (lambda x: (x @ x[:64].t() + x.relu() @ x[64:128].t()).abs(), (2048, 40)),
    "pointwise": (lambda x: x.abs() + 1, (2048, 40)),
    "tile": (lambda x: x.t().contiguous().abs() + 1, (1048, 1032)),
    "row": (lambda x: x.softmax(1), (2048, 40)),
    "column": (lambda x: x.abs().sum(0).view(-1, 2), (200, 4096)),
    "scan": (lambda x: x.abs().cumsum(1), (2048, 40)),
    "sort": (lambda x: x.abs().sort(1).values, (2048, 40)),
}


def test_every_schedule_has_a_case():
    header = (ROOT / "daemon/compiler/schedule/schedule.h").read_text()
    assert {name.lower() for name in re.findall(r"SCHEDULE_(\w+),", header)} == set(BY_SCHEDULE)


@pytest.mark.parametrize("schedule", BY_SCHEDULE)
def test_a_row_of_zeros_is_noticed(schedule, graphs, daemon):
    function, shape = BY_SCHEDULE[schedule]
    x, compiled = rand(*shape, dtype=torch.bfloat16), torch.compile(function, backend="gcd")
    compare(compiled, function, x)
    assert schedule in launched(graphs, daemon)
    result = compiled(x)
    for row in torch.tensor([[0], [len(result) // 2], [len(result) - 1]], device=DEVICE):
        with pytest.raises(AssertionError, match="against float64"):
            compare(lambda _, row=row: result.index_fill(0, row, 0), function, x)


def test_a_kernel_that_changes_its_input_never_repeats_an_element():
    check(lambda x: x.add_(1), rand(1031, 1021))


@pytest.mark.parametrize(
    ("rows", "length", "dtype"), cases([(2128, 128), (4224, 264), (2128, 131), (2128, 1032)], 4)
)
def test_a_norms_backward_reads_its_inputs_once(rows, length, dtype, graphs, daemon):
    def function(x, weight, bias):
        return F.layer_norm(x, (length,), weight, bias)

    check_gradients(
        function, *(leaf(*shape, dtype=dtype) for shape in [(rows, length), [length], [length]])
    )
    assert launched(graphs, daemon) == ["column", "row", "row"]
    assert "store_columns<" in daemon.run("gcd-stat", "show", graphs[-1][1]["key"])


def test_rows_that_need_the_sums_of_columns():
    check(lambda x: (x.sum(1), (x - x.sum(0)).amax(1), x.amax(0)), rand(2128, 128))


def test_quick_functions_on_every_16_bit_number():
    """Their own errors must vanish in the rounding."""
    for dtype in (torch.bfloat16, torch.float16):
        x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype)
        pairs = torch.stack([x, torch.zeros_like(x)], 1)
        got = torch.compile(lambda x, y: (F.gelu(x), y.softmax(1)), backend="gcd")(x, pairs)
        exact = F.gelu(x.double()), pairs.double().softmax(1)
        info = torch.finfo(dtype)
        for a, b, least in zip(got, exact, (4e-6, info.tiny * info.eps), strict=True):
            torch.testing.assert_close(a.double(), b, rtol=info.eps, atol=least, equal_nan=True)


def test_a_transpose_does_not_join_a_reduction_of_its_operand(graphs, daemon):
    check(lambda x: (x.T.contiguous(), (x * 2).amax(1)), rand(1024, 1024))
    assert launched(graphs, daemon) == ["row", "tile"]


def test_a_greatest_magnitude_is_sought_once_for_two_shapes(graphs, daemon):
    def function(x):
        return x.abs().max() + x.view(1, -1, 8).abs().amax((1, 2))

    check(function, rand(4, 6, 8, dtype=torch.bfloat16))
    assert shown(graphs, daemon).count("reduce_threads<") == 1
    check_gradients(function, leaf(4, 6, 8))


def both_ways(x):
    y = x.sin()
    return y, y.mT.contiguous()


def both_ways_and_more(x):
    y, turned = both_ways(x)
    return y.flatten()[1:], turned * 2, turned, y + 1, y.amax(-1)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1032, 1048), torch.bfloat16), ((5, 40, 5304), torch.float32)]
)
def test_one_kernel_stores_a_result_in_both_layouts(shape, dtype, graphs, daemon):
    check(both_ways, rand(*shape, dtype=dtype))
    assert launched(graphs, daemon) == ["tile"]
    check(both_ways_and_more, rand(*shape, dtype=dtype))


def test_a_transpose_shares_no_kernel_with_another_reader(graphs, daemon):
    check(lambda x: (x.T.contiguous(), x * 2), rand(1024, 1024))
    assert len(launched(graphs, daemon)) == 2


def rotated_heads(x, weight):
    heads = F.rms_norm(F.linear(x, weight).unflatten(2, (4, 16)), [16]).transpose(1, 2)
    return heads + torch.cat([-heads[..., 8:], heads[..., :8]], 3)


def swapped_rows(x, weight):
    return F.linear(x, weight).transpose(0, 1).contiguous().sin()


@pytest.mark.parametrize("function", [rotated_heads, swapped_rows])
def test_a_gradient_is_made_once_in_the_layout_of_its_products(function, graphs, daemon):
    check_gradients(function, leaf(2, 24, 8), leaf(64, 8))
    assert len(launched(graphs, daemon)) == 2
