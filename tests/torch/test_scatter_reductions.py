"""scatter_reduce and index_reduce, as graph networks use them."""

from itertools import product

import pytest
import torch
from support.checks import DEVICE, check, leaf, rand, sweep, tensor
from support.gradients import check_gradients, each_way, whole
from support.plans import shown

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int8, torch.int64]


def reducing(name, includes):
    def function(x, index, values):
        spread = index[:, None].expand_as(values)
        results = [x.scatter_reduce(0, spread, values, name, include_self=includes)]
        if name != "sum":
            results.append(x.t().index_reduce(1, index, values.t(), name, include_self=includes))
        return results

    return function


def graph(dtype):
    """Small integers, so that there are ties. No edge leads to the last node."""
    x, values = (rand(rows, 5, dtype=torch.int8).remainder(3).to(dtype) - 1 for rows in (7, 20))
    return x, torch.randint(6, (20,), device=DEVICE), values


@pytest.mark.parametrize(
    ("name", "includes", "dtype"),
    list(
        sweep(
            product(["sum", "prod", "mean", "amax", "amin"], [False, True], DTYPES),
            10,
            lambda name, includes, _: (name, includes),
        )
    ),
)
def test_values(name, includes, dtype):
    is_compiled = dtype.is_floating_point or name != "mean"
    check(reducing(name, includes), *graph(dtype), opaque=0 if is_compiled else 2)


@each_way
@pytest.mark.parametrize(
    ("name", "includes"),
    list(sweep(product(["sum", "mean", "amax", "amin"], [False, True]), 99, lambda name, _: name)),
)
def test_gradients_are_shared_as_in_eager(name, includes, how):
    x, index, values = graph(torch.float64)
    args = x.requires_grad_(), index, values.requires_grad_()
    check_gradients(reducing(name, includes), *args, **how)


@pytest.mark.parametrize("name", ["amax", "amin"])
def test_nan_wins_unless_it_is_left_out(name):
    x = tensor([[torch.nan], [0.0], [torch.nan], [1.0]])
    values = tensor([[2.0], [torch.nan], [3.0], [-torch.inf]])
    check(reducing(name, False), x, tensor([0, 1, 1, 3]), values)


def test_an_input_is_changed_in_place():
    def function(x, index, values):
        return x.index_reduce_(0, index, values, "amax") + 1

    check(function, *graph(torch.float32))


def test_many_values_meet_in_few_places():
    index = torch.randint(3, (20000,), device=DEVICE)
    check(reducing("amax", False), rand(3, 2), index, rand(20000, 2))


@pytest.mark.parametrize(("width", "dim", "is_wide"), [(8, 0, True), (6, 0, False), (8, 1, False)])
@pytest.mark.parametrize("in_place", [False, True])
def test_neighbours_in_a_row_are_added_at_once(width, dim, is_wide, in_place, graphs, daemon):
    def function(x, index, values):
        return (x.index_add_ if in_place else x.index_add)(dim, index, values * 2)

    index = torch.randint(5, (width,), device=DEVICE)
    check(function, rand(width, width), index, rand(width, width))
    is_recent = DEVICE.type == "cpu" or torch.cuda.get_device_capability() >= (9, 0)
    assert ("add_pack(" in shown(graphs, daemon)) == (is_wide and is_recent)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.sanitized(False)
def test_a_large_table_is_added_to_in_panels(dynamic, graphs, daemon):
    def function(index, weights, row):
        return row.new_zeros(70_000, 96).index_add_(0, index, weights[:, None] * row)

    index = torch.randint(70_000, (140_000,), device=DEVICE)
    args = index, rand(140_000).round(), rand(96).round()
    torch._dynamo.mark_static(args[2])
    assert torch.equal(whole(function, dynamic=dynamic)(*args), function(*args))
    assert dynamic or "panel" in shown(graphs, daemon)


@pytest.mark.parametrize("padding", [None, 0, 7])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_large_table_of_narrow_floats_is_not_summed_whole(padding, dynamic, graphs, daemon):
    def function(table, ids):
        return torch.nn.functional.embedding(ids, table, padding) * 2

    ids = torch.tensor([[7, 0, 299, 7, 7], [0, 5, 7, 298, 5]], device=DEVICE)
    check_gradients(function, leaf(300, 24, dtype=torch.bfloat16), ids, dynamic=dynamic)
    assert "f32[7200]" not in shown(graphs, daemon)
