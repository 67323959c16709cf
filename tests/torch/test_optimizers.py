"""A compiled optimizer step."""

import pytest
import torch
from support.checks import Counting, check, rand

OPTIMIZERS = {
    "sgd": lambda p, **how: torch.optim.SGD(
        p, 0.1, momentum=0.9, weight_decay=0.01, nesterov=True, **how
    ),
    "adamw": lambda p, **how: torch.optim.AdamW(p, 0.1, **how),
}


def trained(name, count, foreach, compiles):
    torch.manual_seed(0)
    shapes = [(8 + 4 * (i % 37), 3 + i % 2) if i % 3 else (5 + i,) for i in range(count)]
    parameters = [rand(*shape).requires_grad_() for shape in shapes]
    optimizer = OPTIMIZERS[name](parameters, foreach=foreach)
    step = torch.compile(optimizer.step, backend="gcd") if compiles else optimizer.step
    for _ in range(3):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        step()
    return parameters


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("count", "foreach"),
    [
        (24, True),
        pytest.param(24, False, marks=pytest.mark.full),
        pytest.param(200, True, marks=pytest.mark.full),
    ],
)
def test_step_is_a_few_launches(name, count, foreach, graphs):
    counts = Counting()
    torch.testing.assert_close(
        *(trained(name, count, foreach, compiles) for compiles in (True, False))
    )
    assert counts["via_aot"] == counts["opaque_steps"] == 0
    assert 0 < graphs[-1][1]["kernels"] <= 6


def test_more_tensors_than_one_launch_takes(daemon):
    count = 1500
    lines = [f"%{i} = input f32[{8 + 4 * i}]" for i in range(count)]
    listed = ", ".join(f"%{i}" for i in range(count))
    lines += [
        f"aten._foreach_zero_([{listed}])",
        f"aten._foreach_add_.Scalar([{listed}], 1.0)",
        "output",
    ]
    printed = daemon.emulate("\n".join(lines))
    assert [line.rpartition("sum ")[2] for line in printed.splitlines()[1:]] == [
        f"{8 + 4 * i})" for i in range(count)
    ]


def test_parts_of_one_launch_never_depend_on_each_other():
    def function(a, b, c):
        torch._foreach_copy_([a, b], [b.flip(0), c.flip(0)])
        torch._foreach_mul_([c], [a.flip(0)])

    check(function, rand(4096), rand(4096), rand(4096))


def swapped(x, y):
    return torch._foreach_add_([x, y], [y, x], alpha=2)


def shifted(x, y):
    torch._foreach_addcmul_([x[1:], x[:-1], y], [y[1:], y[1:], x], [y[:-1], y[1:], x], [1, 2, 3])


IN_TURN = {
    "repeated": lambda x, y: (torch._foreach_add_([x, y, x], 1.0), x * 2)[1],
    "swapped": swapped,
    "shifted": shifted,
    "by an entry": lambda x, y: (s := x.sum(), torch._foreach_mul_([s, y], s), s)[2],
}


@pytest.mark.parametrize("route", ["direct", "aot"])
@pytest.mark.parametrize("name", IN_TURN)
def test_an_entry_of_a_list_sees_the_writes_to_earlier_ones(name, route):
    """So it does in eager on the CPU. On a GPU, eager's entries race."""
    args = rand(8), rand(8)
    on_cpu = [x.cpu().clone() for x in args]
    compiled = torch.compile(IN_TURN[name], backend="gcd", fullgraph=True, options={"route": route})
    got, expected = (compiled(*args), args), (IN_TURN[name](*on_cpu), on_cpu)
    torch.testing.assert_close(got, expected, check_device=False)
