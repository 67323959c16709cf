"""Views, writes and no-ops that PyTorch traces otherwise than it runs them, on both routes."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import compare, leaf, rand, tensor
from support.gradients import compare_gradients
from torch_gcd import GcdError

ROUTES = ["auto", "aot"]


def compiled(function, route, dynamic=False):
    return torch.compile(function, backend="gcd", dynamic=dynamic, options={"route": route})


def beside_their_base(x):
    y = x * 3
    return *y.split(y.shape[0] // 2), y


def written_piece(x):
    y = x * 3
    y.narrow(0, 2, y.shape[0] // 3).neg_()
    return y


PIECES = {
    "chunk": lambda x: x.chunk(2),
    "tensor_split": lambda x: (x + 1).tensor_split(3),
    "beside_their_base": beside_their_base,
    "written_piece": written_piece,
    "windows": lambda x: x[1:].unfold(0, 2, 3),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", PIECES)
def test_pieces_of_a_length_that_changes(name, route):
    function = compiled(PIECES[name], route, dynamic=True)
    for length in (12, 18):
        compare(function, PIECES[name], leaf(length))
        compare_gradients(function, PIECES[name], leaf(length))


def test_a_piece_that_is_empty_at_the_only_size_that_its_guards_allow():
    def function(x):
        last = (x * 2).chunk(3)[-1]
        return last.split([1, last.shape[0] - 1])[0] + 1

    compare_gradients(compiled(function, "aot", dynamic=True), function, leaf(3))


def negate_windows(x):
    y = x * 2
    y.unfold(1, 2, 3).neg_()
    return y


def negate_one_copy(x):
    y = x * 2
    y.expand(3, 4, 4)[1].neg_()
    return y


def add_to_a_transpose(x):
    y = x.t() * 2
    return y.index_add_(0, torch.zeros(1, dtype=torch.int64, device=x.device), y[1:2] * 3)


def assign_by_mask(x):
    y = x * 2
    y[torch.arange(4, device=x.device) % 2 == 1] = x[:2] * 3
    return y


def write_after(idle):
    def function(x):
        y = x * 2
        return idle(y).relu_() + y

    return function


def upsample(x):
    volume = x.view(1, 2, 2, 2, 2).contiguous(memory_format=torch.channels_last_3d)
    return F.interpolate(volume, scale_factor=2)


PROGRAMS = {
    "select_scatter": lambda x: x[0].expand(3, 4).select_scatter(x[1], 0, 2),
    "slice_scatter": lambda x: x[:, :1].expand(4, 4).slice_scatter(x[:, :2], 1, 1, 3),
    "diagonal_scatter": lambda x: x[0].expand(4, 4).diagonal_scatter(x[1]),
    "as_strided_scatter": lambda x: (x * 2)[1:].as_strided_scatter(x[0, :2], [2], [1], 5),
    "negate_windows": negate_windows,
    "negate_one_copy": negate_one_copy,
    "add_to_a_transpose": add_to_a_transpose,
    "assign_by_mask": assign_by_mask,
    "dropout_in_eval": write_after(lambda y: F.dropout(y, 0.3, training=False)),
    "dropout_of_none": write_after(lambda y: torch.dropout(y, 0.0, True)),
    "upsample": upsample,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_strides_and_gradients(name, route):
    function = compiled(PROGRAMS[name], route)
    compare(function, PROGRAMS[name], leaf(4, 4))
    compare_gradients(function, PROGRAMS[name], leaf(4, 4))


@pytest.mark.parametrize("route", ROUTES)
def test_a_scatter_whose_incoming_gradient_is_expanded(route):
    def function(x, column):
        return x.select_scatter(column, 1, 2).sum()

    compare_gradients(compiled(function, route), function, leaf(3, 4), leaf(3))


def read_bits_then_write(x):
    bits = x.view(torch.int64).flip(0) + 1
    x.add_(1)
    return bits


ON_INPUTS = {
    "windows": lambda x: x.unfold(0, 2, 2).mul_(3),
    "filled_expansion": lambda x: x[1].expand(4, 3).fill_(5),
    "zeroed_transpose": lambda x: x.zero_() + 1,
    "copy_of_bits": lambda x: x.view(torch.int64).clone(),
    "read_bits_then_write": read_bits_then_write,
    "idle_dropout": lambda x: F.dropout(x, 0.3, training=False),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ON_INPUTS)
def test_what_becomes_of_an_input(name, route):
    compare(compiled(ON_INPUTS[name], route), ON_INPUTS[name], rand(3, 5, dtype=torch.float64).t())


@pytest.mark.parametrize("route", ROUTES)
def test_a_write_to_overlapping_windows_is_refused(route):
    with pytest.raises(RuntimeError, match="elements share memory"):
        compiled(lambda x: x.unfold(0, 3, 1).add_(1), route)(rand(6))


def test_a_reach_into_the_storage_of_a_written_input_is_refused():
    x = tensor([1.0, 2.0, 3.0, 4.0])
    with pytest.raises(RuntimeError, match="reaches into the storage") as raised:
        compiled(lambda x: x.as_strided([2], [1], 0).neg_(), "auto")(x[2:])
    assert isinstance(raised.value.inner_exception, GcdError) and x.tolist() == [1, 2, 3, 4]


def test_arithmetic_on_sizes_and_integers():
    def function(x, k):
        n = x.shape[0]
        return F.pad(x, (-n % 3, 0)), x * float(k % 4) + (k - n) // 2 + round(n / 4)

    dynamic = compiled(function, "auto", dynamic=True)
    for n, k in ((7, 3), (10, -5), (5, 12)):
        compare(dynamic, function, rand(n), k)


def test_an_expanded_input_that_is_only_read_is_compiled():
    compare(compiled(torch.sin, "auto"), torch.sin, rand(9)[2:].expand(3, 7).detach())


@pytest.mark.filterwarnings("ignore:.*lies elsewhere")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", [(3, 3), (2, 2, 2)])
def test_the_diagonals_of_inputs_at_several_offsets(shape, route, monkeypatch):
    def function(x):
        return x.fill_diagonal_(7) * 2

    if len(shape) > 2:
        monkeypatch.delenv("GCD_STRICT")
    stack, filling = rand(3, *shape), compiled(function, route)
    for layer in (0, 2, 1):
        compare(filling, function, stack[layer])


@pytest.mark.parametrize("route", ["direct", "aot"])
def test_as_strided_may_transpose_a_result_that_has_gaps(route):
    def function(x):
        y = (x.t() + 1)[1:].as_strided_scatter(x[0, :2], [2], [1], 3)
        return y.as_strided(y.shape[::-1], y.stride()[::-1]) + 1

    x = rand(3, 6)
    assert torch.equal(compiled(function, route)(x), function(x))
