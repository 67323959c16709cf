"""F.interpolate against eager: which elements it reads, its weights, and its gradients."""

import functools
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, Counting, check, leaf, rand, sweep
from support.gradients import check_gradients, compare_gradients, whole
from support.plans import largest_buffer

aten = torch.ops.aten
MODES = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "trilinear": (3,),
    "bicubic": (2,),
}
WAYS = [
    (mode, rank, aligned)
    for mode, ranks in MODES.items()
    for rank in ranks
    for aligned in ([None] if "nearest" in mode else [False, True])
]
IMAGES = [(mode, aligned) for mode, rank, aligned in WAYS if rank == 2]
TARGETS = [
    {"scale_factor": (2, 2, 2)},
    {"scale_factor": (3, 1.7, 0.6)},
    {"scale_factor": (1.7, 1, 4), "recompute_scale_factor": True},
    {"size": (23, 3, 1)},
    {"size": (1, 6, 7)},
]


def resizing(mode, rank, aligned, targets=TARGETS):
    """Each result has an argument of its own, and so a gradient of its own."""
    resize = functools.partial(F.interpolate, mode=mode, align_corners=aligned)
    cut = [{k: v if v is True else v[:rank] for k, v in target.items()} for target in targets]
    return lambda *xs: [resize(x, **target) for x, target in zip(xs, cut, strict=True)]


def inputs(rank, dtype, sizes=(5, 6, 7), count=None):
    return [leaf(2, 3, *sizes[:rank], dtype=dtype) for _ in range(count or len(TARGETS))]


@pytest.mark.parametrize(
    ("mode", "rank", "aligned", "dtype"),
    list(
        sweep(
            [(*way, d) for way, d in product(WAYS, (torch.float64, torch.float32, torch.bfloat16))],
            12,
            lambda mode, *_: mode,
        )
    ),
)
def test_values_and_gradients(mode, rank, aligned, dtype):
    check_gradients(resizing(mode, rank, aligned), *inputs(rank, dtype))


@pytest.mark.parametrize(("mode", "rank", "aligned"), list(sweep(WAYS, 6)))
def test_symbolic_sizes(mode, rank, aligned):
    def function(x, y, z):
        by_factors = resizing(mode, rank, aligned, TARGETS[:2])(x, y)
        sizes = [size + 3 for size in z.shape[2:]]
        return *by_factors, F.interpolate(z, sizes, mode=mode, align_corners=aligned)

    compiled, counts = whole(function, dynamic=True), Counting()
    for sizes in ((5, 6, 7), (11, 4, 9)):
        compare_gradients(compiled, function, *inputs(rank, torch.float64, sizes, 3))
    assert (counts["direct"], counts["opaque_steps"]) == (1, 0)


@pytest.mark.parametrize(("mode", "rank", "aligned"), list(sweep(WAYS, 8)))
def test_through_aot(mode, rank, aligned):
    counts = Counting()
    check_gradients(resizing(mode, rank, aligned), *inputs(rank, torch.float64), route="aot")
    assert counts["opaque_steps"] == 0


@pytest.mark.parametrize(("mode", "aligned"), list(sweep(IMAGES, 3)))
def test_channels_last_and_one_row(mode, aligned):
    function = resizing(mode, 2, aligned, [TARGETS[0], TARGETS[3]])
    x = rand(2, 8, 5, 6).contiguous(memory_format=torch.channels_last)
    check(function, x, x)
    check_gradients(function, x.double().requires_grad_(), leaf(2, 3, 1, 4))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_rounds_its_coordinates_as_eager_does(mode):
    """At these sizes a coordinate in float32 falls just short of a whole number."""

    def function(x, size):
        return F.interpolate(x, (size, 3), mode=mode)

    compiled = whole(function, dynamic=True)
    for rows, size in ((2, 82), (14, 46), (26, 22), (6, 74), (2, 41), (62, 14)):
        x = rand(2, 4, rows, 5).contiguous(memory_format=torch.channels_last)
        assert torch.equal(compiled(x, size), function(x, size))


def test_nearest_takes_bytes():
    check(resizing("nearest", 2, None, TARGETS[:2]), *[rand(2, 3, 5, 6, dtype=torch.uint8)] * 2)


@pytest.mark.parametrize(("mode", "aligned"), list(sweep(IMAGES, 3)))
def test_a_nan_spreads_no_further_than_in_eager(mode, aligned):
    """No coordinate near it is whole: eager's CPU and CUDA kernels would round that apart."""
    function, x = resizing(mode, 2, aligned, [{"scale_factor": (1.6, 2)}]), leaf(1, 1, 9, 10)
    x.detach()[0, 0, 4, 4] = torch.nan
    check_gradients(lambda x: function(x)[0].square(), x)


@pytest.mark.parametrize(("mode", "factor"), [("nearest", 2.1), ("bilinear", 1.1)])
def test_a_factor_that_eagers_kernels_differ_on_is_left_to_them(mode, factor):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    check(function, rand(2, 3, 5, 16), opaque=1)
    compare_gradients(whole(function), function, leaf(2, 3, 5, 16))


def test_under_autocast_it_stays_on_the_direct_route():
    def function(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    x = rand(2, 3, 5, 6).bfloat16()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got, eager = whole(function, dynamic=True)(x), function(x)
    torch.testing.assert_close(got, eager.bfloat16(), rtol=2**-7, atol=2**-6)


def test_antialiasing_is_left_to_pytorch():
    check(
        lambda x: F.interpolate(x, 3, mode="bilinear", antialias=True), rand(2, 3, 8, 9), opaque=1
    )


BACKWARDS = [
    (aten.upsample_nearest1d_backward, 1, ()),
    (aten._upsample_nearest_exact2d_backward, 2, (1.8, 0.5)),
    (aten.upsample_linear1d_backward, 1, (True,)),
    (aten.upsample_bicubic2d_backward, 2, (False, 1.9, 0.55)),
    (aten.upsample_trilinear3d_backward, 3, (False,)),
]


def test_the_ops_of_autograds_formulas():
    def function(*gradients):
        return [
            op(g, g.shape[2:], (2, 3, 5, 6, 7)[: 2 + rank], *rest)
            for g, (op, rank, rest) in zip(gradients, BACKWARDS, strict=True)
        ]

    gradients = [leaf(2, 3, *(9, 3, 8)[:rank]) for _, rank, _ in BACKWARDS]
    check_gradients(function, *gradients)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_the_gradient_needs_no_atomic_additions(mode, deterministic):
    op, corners = getattr(aten, f"upsample_{mode}2d"), () if mode == "nearest" else (False,)
    counts = Counting()
    whole(lambda x: op(x, (12, 9), *corners))(leaf(2, 3, 5, 6)).sum().backward()
    assert (counts["direct"], counts["opaque_steps"]) == (1, 0)


def test_determinism_with_symbolic_sizes_stays_on_the_direct_route(deterministic):
    def function(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    compare_gradients(whole(function, dynamic=True), function, leaf(2, 3, 5, 6))


@pytest.mark.parametrize(("mode", "rank"), [("bilinear", 2), ("bicubic", 2), ("trilinear", 3)])
def test_the_taps_are_not_stored(mode, rank, graphs, daemon):
    x = rand(2, 8, *[6] * rank)
    result, _ = check(lambda x: F.interpolate(x, 15, mode=mode), x)
    assert largest_buffer(graphs, daemon) == result.numel()
