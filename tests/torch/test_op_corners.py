"""What the random inputs of support/cases.py do not reach: special values, other sizes for one
plan, and the arguments that a rule leaves to PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from support.cases import narrowest_of
from support.checks import DEVICE, Counting, check, leaf, rand, tensor
from support.gradients import check_gradients, compare_gradients, whole

inf, nan = torch.inf, torch.nan
SPECIAL = [1.0, -inf, 0.0, 1.0, -2.0, inf, nan, 3.0, nan, inf]


def test_cummax_of_special_values():
    check_gradients(lambda x: x.cummax(0), tensor(SPECIAL, torch.float64).requires_grad_())


def test_xlogy_of_special_values():
    x, y = (t.clone() for t in torch.meshgrid([tensor(SPECIAL, torch.float64)] * 2, indexing="ij"))
    check_gradients(torch.xlogy, x.requires_grad_(), y.requires_grad_())


@pytest.mark.parametrize("length", [0, 1, 2, 7, 10])
def test_searches_among_special_values(length):
    def function(x, row):
        sides = [torch.searchsorted(row, x, side=side) for side in ("left", "right")]
        return *sides, torch.isin(x, row)

    x = tensor(SPECIAL)
    check(function, x, x.sort().values[10 - length :].clone())


def test_a_long_search_of_mixed_dtypes():
    check(torch.bucketize, rand(500) * 600, torch.arange(-1024, 1024, device=DEVICE) // 3)


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_grid_sample_far_outside_and_on_the_edges(padding):
    def function(x, grid):
        return F.grid_sample(x, grid, padding_mode=padding, align_corners=True)

    line = tensor([-1e9, -1.5, -1.25, -1, 0, 1, 1.25, 1.5, 1e9], torch.float64)
    grid = torch.cartesian_prod(line, line).view(1, 9, 9, 2)
    check_gradients(function, leaf(1, 3, 5, 9), grid.requires_grad_())


def test_masked_scatter_of_nothing_from_a_short_source():
    check_gradients(lambda x, y: x.masked_scatter(x[:, :1] > 99, y), leaf(4, 6), leaf(2))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a device-side assertion would end the process")
def test_masked_scatter_from_too_short_a_source():
    with pytest.raises(RuntimeError, match="index"):
        whole(lambda x, y: x.masked_scatter(x > -99, y))(rand(4, 6), rand(23))


def test_linspace_has_exact_ends():
    line = whole(lambda: torch.linspace(0.1, 0.7, 1001, device=DEVICE))()
    assert torch.equal(line[::1000], tensor([0.1, 0.7]))


ANY_SIZE = {
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x, (3, 7)),
    "cummax": lambda x: x.cummax(2).values,
    "fold": lambda x: F.fold(F.unfold(x, 3, padding=1).sin(), x.shape[2:], 3, padding=1),
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False),
    "masked_scatter": lambda x: x.masked_scatter((x[..., :1] > 0).expand_as(x), x.sin()),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x[:, :, :4, :4], 2),
    "weight_norm": lambda x: torch._weight_norm(x, x[:, :1, :1, :1].clone(), 0),
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_one_plan_serves_other_sizes(name):
    compiled, counts = whole(ANY_SIZE[name], dynamic=True), Counting()
    for shape in ((2, 8, 6, 10), (3, 8, 13, 5)):
        narrowest = narrowest_of(name, torch.float64)
        compare_gradients(compiled, ANY_SIZE[name], leaf(*shape), narrowest=narrowest)
    assert (counts["direct"], counts["opaque_steps"]) == (1, 0)


REFUSED = {
    "bicubic_grid": lambda x: F.grid_sample(x, x[..., :2], "bicubic", align_corners=False),
    "reflected_grid": lambda x: F.grid_sample(x, x[..., :2], "bilinear", "reflection", True),
    "integer_linspace": lambda x: x * torch.linspace(0, 9, 8, dtype=torch.int64, device=x.device),
    "long_mask": lambda x: (y := x.repeat(99, 1, 1, 1)).masked_scatter(y > 0, y * 2),
    "many_candidates": lambda x: x * torch.isin(x.round(), x.round() + 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_rule_refuses_is_left_to_pytorch(name):
    counts = Counting()
    compare_gradients(whole(REFUSED[name]), REFUSED[name], leaf(2, 6, 7, 8))
    assert counts["opaque_steps"]
