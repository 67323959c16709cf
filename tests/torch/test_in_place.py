"""A write to part of an input costs only that part, and keeps its order with the reads."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import check, leaf, rand, tensor
from support.gradients import check_gradients
from support.plans import applications, largest_buffer, launched, shown

AT = [5, 2]


def by_index_copy(cache, new, at):
    return cache.index_copy_(2, at, new)[:, :, :8].sum(2)


def by_index_put(cache, new, at):
    cache[:, :, at] = new
    return cache[1, 2, 5] + 1


def by_scatter(cache, new, at):
    cache.scatter_(2, at.view(1, 1, 2, 1).expand_as(new), new)


def by_adding(cache, new, at):
    cache.index_add_(2, at * 0 + 3, new)


def by_adding_what_is_there(cache, new, at):
    cache[:, :, at] += new


def by_a_slice(cache, new, at):
    cache[:, :, 7:9] = new


def by_two_slices(cache, new, at):
    cache[:1][:, :, 7:9] *= new[:1]


def by_layers(cache, new, at):
    seen = []
    for layer in range(2):
        cache[layer][:, at] = new[layer]
        seen.append(cache[:, :, 5].sum(-1))
    return seen


def by_pages(cache, new, at):
    cache[1].view(-1, 16)[at * 20] = new[0, 0]


def by_a_transpose(cache, new, at):
    cache.transpose(1, 2)[:, at] = new.transpose(1, 2)


def after_a_read(cache, new, at):
    old = cache[:, :, 2:6] * 2
    cache[:, :, at] = new
    return old + cache[:, :, 2:6], old.flip(-1)


def between_reads(cache, new, at):
    first = cache[:, :, 5].clone()
    cache[:, :, at] = new
    second = cache[:, :, 5].clone()
    cache[:, :, at] = new * 3
    return first @ second.transpose(1, 2), second, cache[:, :, 5] - first


def by_a_shift(cache, new, at):
    cache[:, :, 1:4] = cache[:, :, :3].clone()


def by_a_swap(cache, new, at):
    cache[:, :, 0], cache[:, :, 1] = cache[:, :, 1].clone(), cache[:, :, 0].clone()


def by_index_fill(cache, new, at):
    cache.index_fill_(2, at, 7)


def into_another_input(cache, new, at):
    new.copy_(cache[:, :, 4:6] + 1)
    cache[:, :, at] = 7


def by_indices_that_it_holds(cache, new, at):
    cache[0, 0, (cache[0, 0, :1, 0] > 0).long()] = new[0, 0, :1]


def by_indices_in_another_order(cache, new, at):
    places = (torch.arange(32, device=at.device).view(16, 2) * 7).remainder(32)
    cache[0, 0].index_put_((places // 16, places % 16), new[0, 0].t())


def by_indices_from_a_reduction(cache, new, at):
    rows = new[0].flatten(0, 1)
    cache[1, 1, torch.arange(6, device=at.device), rows.gt(0).sum(1) % 16] = rows.amax(1)


WRITES = [by_indices_from_a_reduction, by_indices_in_another_order,
    by_index_copy, by_index_put, by_scatter, by_adding, by_adding_what_is_there, by_a_slice,
    by_two_slices, by_layers, by_pages, by_a_transpose, after_a_read, between_reads, by_a_shift,
    by_a_swap, by_index_fill, into_another_input, by_indices_that_it_holds,
]  # fmt: skip


@pytest.mark.parametrize("function", WRITES)
def test_nothing_of_the_caches_size_is_allocated(function, graphs, daemon):
    cache = rand(2, 3, 64, 16)
    check(function, cache, rand(2, 3, 2, 16), tensor(AT))
    assert applications(graphs, "in_place") == 1
    assert largest_buffer(graphs, daemon) <= cache.numel() // 8


@pytest.mark.parametrize("function", [by_index_copy, by_layers, after_a_read])
def test_a_cache_of_any_size_and_strides(function, graphs):
    cache = rand(2, 70, 3, 24, dtype=torch.bfloat16)[:, 3:, :, 4:20].transpose(1, 2)
    check(function, cache, rand(2, 3, 2, 16, dtype=torch.bfloat16), tensor(AT), dynamic=True)
    assert applications(graphs, "in_place") == 1


def test_a_copy_that_is_changed_leaves_the_input_alone():
    def function(x, new, at):
        stale = x[0].clone()
        x[0, 1] = 5
        x[0] = stale.index_copy(0, at, new)
        return x.index_copy(1, at, new.expand(2, 2, 8) * 2)

    check(function, rand(2, 8, 8), rand(2, 8), tensor(AT))


def test_backward_sees_the_cache_as_it_was():
    def writing(w, cache):
        before = w * cache[:4].clone()
        cache[1:3] = 9
        return before + w * cache[:4]

    check_gradients(writing, leaf(4, 8), rand(64, 8, dtype=torch.float64))


addresses = []


@torch.library.custom_op("gcd_in_place::append", mutates_args=["keys", "values"])
def append(keys: torch.Tensor, values: torch.Tensor, new: torch.Tensor) -> None:
    addresses.append((keys.data_ptr(), values.data_ptr()))
    keys[3], values[3] = new, -new


def test_a_custom_op_gets_the_tensor_itself(graphs, daemon):
    def function(keys, values, new):
        before = keys[1, 3] * 1
        append(keys[1], values, new + values[3])
        return before + keys[1, 3], values[3] * 2

    keys, values, new = rand(2, 64, 16), rand(64, 16), rand(16)
    check(function, keys, values, new, opaque=1)
    assert largest_buffer(graphs, daemon) <= 16
    version = values._version
    torch.compile(function, backend="gcd")(keys, values, new)
    assert addresses[-1] == (keys[1].data_ptr(), values.data_ptr())
    assert values._version > version


AFTER_A_PRODUCT = {
    "an activation": (lambda y, z: y.relu(), 1),
    "a bias": (lambda y, z: (y + z[0]).tanh(), 1),
    "a softmax": (lambda y, z: y.softmax(-1), 1),
    "a norm of columns": (lambda y, z: y / y.abs().amax(0), None),
    "two results": (lambda y, z: (a := y.sin()) @ z.t() @ z + (y.cos() * a).exp(), None),
    "a reversal": (lambda y, z: y.flip(-1) + 1, 0),
    "a neighbour": (lambda y, z: y + y.roll(1, 0), 0),
    "a later use": (lambda y, z: y.relu() @ z.t() @ z + y, None),
}


@pytest.mark.parametrize("work", AFTER_A_PRODUCT)
def test_a_result_takes_the_memory_of_an_operand_that_dies(work, graphs):
    after, donations = AFTER_A_PRODUCT[work]
    check(lambda x, z: after(x @ z, z) @ z.t(), rand(131, 20), rand(20, 136))
    assert donations in (None, applications(graphs, "donate_operands"))


@pytest.mark.parametrize(("rows", "schedule"), [(16384, "tile"), (16391, "pointwise")])
def test_a_tile_takes_it_only_if_it_repeats_no_element(rows, schedule, graphs, daemon):
    def function(x, w, a, b):
        return torch.addcmul(a.float(), (x @ w).float(), b.float()).to(x.dtype) + b

    shapes = (rows, 2), (2, 64), (64,), (64,)
    check(function, *(rand(*shape, dtype=torch.bfloat16) for shape in shapes))
    assert applications(graphs, "donate_operands") == 1 and launched(graphs, daemon) == [schedule]


def test_what_a_pool_reads_is_stored_no_wider_than_it_is(graphs, daemon):
    def function(x):
        return F.max_pool2d(x.sin(), 3, 2, 1)

    check(function, rand(2, 4, 40, 40, dtype=torch.bfloat16))
    assert "bf16[14112]" in shown(graphs, daemon) and " f32[" not in shown(graphs, daemon)
