"""Mutation, views and layouts. check() compares strides, aliasing and the inputs' final values."""

import pytest
import torch
import torch_gcd
from support.checks import DEVICE, Counting, check, compare, rand, sweep


def shift_rows(x, y):
    x[1:] = x[:-1].clone()


def copy_own_flip(x, y):
    x.copy_(x.flip(0, 1))


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def read_before_write(x, y):
    before = x.t() * 2
    x.add_(y)
    return before, x.sum(0)


def write_through_views(x, y):
    z = x * 2
    z[1::2, 3].zero_()
    z.t()[5].add_(y[0])
    z.view(-1)[7:20:3] = 4
    return z, z[2]


def write_after_product(x, y):
    product = x @ y
    x.view(-1)[::3].mul_(2)
    return product, x @ y


def reshape_in_place(x, y):
    z = x + y
    return z.t_().unsqueeze_(0).mul_(2), z + 1


def write_to_constant(x, y):
    constant = torch.tensor([1.0, 2.0], device=x.device)
    return constant.add_(x[0, :2].float())


PROGRAMS = [
    shift_rows,
    copy_own_flip,
    swap,
    read_before_write,
    write_through_views,
    write_after_product,
    reshape_in_place,
    write_to_constant,
]
RESULTS = {
    "identities": lambda x, y: (x * 1, x + 0, x.clone(), x.clone()),
    "inputs": lambda x, y: (x, y.t(), x[2:, 1], y.detach(), x.exp()),
    "shared": lambda x, y: [(z := x + y)[1:], z.t(), z, z],
    "gaps": lambda x, y: ((x + y)[::2, 1:], (x * y).sum(0).expand(3, -1)),
    "twins": lambda x, y: (x @ y, x @ y, torch.zeros_like(x), torch.zeros_like(x)),
}
FUNCTIONS = {function.__name__: function for function in PROGRAMS} | RESULTS


@pytest.mark.parametrize("name", FUNCTIONS)
def test_program(name):
    check(FUNCTIONS[name], rand(12, 12), rand(12, 12))


@pytest.mark.parametrize("name", list(sweep([(name,) for name in FUNCTIONS], 3)))
def test_program_through_aot(name):
    check(FUNCTIONS[name], rand(12, 12), rand(12, 12), route="aot", opaque=None)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [shift_rows, copy_own_flip, swap, read_before_write])
def test_at_a_size_where_races_show(function):
    check(function, rand(2048, 2048), rand(2048, 2048))


def test_constants_start_afresh_in_each_call():
    compiled = torch.compile(write_to_constant, backend="gcd")
    x = torch.ones(2, 2, device=DEVICE)
    assert [compiled(x, x).tolist() for _ in range(2)] == [[2, 3]] * 2


LAYOUTS = {
    "offset": lambda: rand(4 * 8 * 6 * 6 + 1)[1:].view(4, 8, 6, 6),
    "broadcast": lambda: rand(4, 1, 6, 1).expand(4, 8, 6, 6),
    "channels_last": lambda: rand(4, 8, 6, 6).contiguous(memory_format=torch.channels_last),
    "padded": lambda: rand(4, 8, 6, 9)[..., :6],
    "permuted": lambda: rand(6, 8, 4, 6).permute(2, 1, 3, 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layout(layout):
    check(lambda x: (x * 2, x.sum(1), x.softmax(-1), x @ x, x.flatten(1) + 1), LAYOUTS[layout]())


def test_unaligned_call_after_an_aligned_one():
    def function(x, y):
        return x * y + 41

    counts = Counting()
    compiled = torch.compile(function, backend="gcd")
    for start in (0, 1, 0, 1):
        compare(compiled, function, rand(1025)[start : start + 1024], rand(1024))
    assert counts["direct"] == 1


@pytest.mark.parametrize("route", ["direct", "aot"])
def test_overlap_with_a_mutated_input_is_never_run_compiled(route, monkeypatch):
    def function(a, b):
        a.add_(1)
        return b * 2

    compiled = torch.compile(function, backend="gcd", options={"route": route})
    compare(compiled, function, rand(8), rand(8))
    both = rand(12)
    with pytest.raises(torch_gcd.GcdError, match="overlap"):
        compiled(both[:8], both[4:])
    monkeypatch.delenv("GCD_STRICT")
    counts = Counting()
    with pytest.warns(torch_gcd.GcdWarning, match="overlap"):
        compare(compiled, function, both[:8], both[4:])
    assert counts["fallbacks"] == 1


@pytest.mark.parametrize("later", ["moved", "apart"])
def test_inputs_that_aotautograd_has_merged_must_stay_where_they_were(later, monkeypatch):
    def function(a, b):
        a.neg_()
        return b * 2

    compiled, both = torch.compile(function, backend="gcd", options={"route": "aot"}), rand(12)
    compare(compiled, function, both[:8], both[4:])
    monkeypatch.delenv("GCD_STRICT")
    with pytest.warns(torch_gcd.GcdWarning, match="lie elsewhere"):
        compare(compiled, function, both[:8], both[2:10] if later == "moved" else rand(12)[4:])


def test_mutation_is_visible_to_autograd():
    weight, x = rand(4).requires_grad_(), rand(4)
    loss = (weight * x).sum()
    torch.compile(lambda x: x.add_(1), backend="gcd")(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_write_through_a_view_without_a_rule():
    def function(x):
        y = x + 1
        y.diagonal().mul_(3)
        return y, x.view(torch.int32) + 1

    counts = Counting()
    compiled = torch.compile(function, backend="gcd")
    x = rand(6, 6)
    for got, eager in zip(compiled(x), function(x), strict=True):
        assert torch.equal(got, eager)
    assert counts["direct"] == 1


def test_write_through_a_view_as_another_dtype():
    def function(x):
        y = x + 1
        y.view(torch.int32).bitwise_and_(0x7FFF0000)
        x.view(torch.int32).bitwise_xor_(1 << 22)
        return y * x

    ours = rand(6, 6)
    eagers = ours.clone()
    assert torch.equal(torch.compile(function, backend="gcd")(ours), function(eagers))
    assert torch.equal(ours, eagers)


def test_one_tensor_passed_twice_and_mutated():
    def function(a, b):
        a.add_(1)
        return b * 2

    compiled, x = torch.compile(function, backend="gcd"), torch.ones(8, device=DEVICE)
    assert compiled(x, x).tolist() == [4] * 8 and x.tolist() == [2] * 8
    compare(compiled, function, rand(8), rand(8))


@pytest.mark.parametrize(
    ("function", "kernels"), [(lambda x, y: x.add_(y), 1), (copy_own_flip, 2), (shift_rows, 2)]
)
def test_no_kernel_writes_what_its_other_threads_read(function, kernels, graphs):
    check(function, rand(12, 12), rand(12, 12))
    assert graphs[0][1]["kernels"] == kernels


def test_numbers_are_assigned_with_no_opaque_step():
    """On a GPU, PyTorch passes each in a CPU tensor."""

    def function(x):
        x[0, -1], x[1], x[[2, 3], 0] = 4, 5.5, 6
        return x * 2

    check(function, rand(4, 4))
