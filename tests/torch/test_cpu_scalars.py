"""A GPU's arithmetic with 0-dimensional CPU tensors is compiled.

Without a GPU, `meta` plays its part while a graph is recorded, and the plan runs on the emulator.
"""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
from support.checks import DEVICE, Counting, check, rand
from torch_gcd._graph.rules import Rules
from torch_gcd._pipeline import Compilation
from torch_gcd._record.recorder import record
from torch_gcd._run.compiled import StandIn
from torch_gcd._run.cudagraphs import open_recordings
from torch_gcd._watcher import Watcher

META = torch.device("meta")
TICKETS = itertools.count()


@torch.library.custom_op("test::next_ticket", mutates_args=())
def next_ticket(x: torch.Tensor) -> torch.Tensor:
    return x + next(TICKETS)


next_ticket.register_fake(torch.empty_like)


def record_on_meta(function, x, scalar):
    """Gives the graph, and which of the two arguments each of its inputs is."""
    found = []

    def backend(module, inputs):
        order = [int(given.device != META) for given in inputs]
        with mock.patch("torch.is_autocast_enabled", return_value=False):  # it refuses `meta`
            found.append((record(module, inputs, META, Rules()), order))
        return module.forward

    twin = torch.empty_like(x, device=META).requires_grad_(x.requires_grad)
    torch.compile(function, backend=backend, fullgraph=True)(twin, scalar.clone())
    return found[0]


def compile_for(function, x, scalar):
    if DEVICE.type == "cuda":
        return torch.compile(lambda *a: [function(*a)], backend="gcd", mode="reduce-overhead")
    graph, order = record_on_meta(function, x, scalar)
    recordings = open_recordings(DEVICE, [], True, 0)
    graph.device = DEVICE
    compiled = Compilation(DEVICE, Rules(), Watcher(), recordings, None).compile_graph(graph)
    stand_in = dataclasses.replace(StandIn.of(graph, compiled), device=DEVICE)
    return lambda *args: stand_in(*(args[i] for i in order))


CASES = {
    "constant": lambda x, s: x * torch.tensor(1.3),
    "made of constants": lambda x, s: x / torch.tensor(7.0).sqrt() + torch.tensor(2),
    "input": lambda x, s: s - x * s,
    "made of an input": lambda x, s: x / (s**2 + torch.tensor(1.0)).sqrt().double(),
    "alpha": lambda x, s: torch.add(x, s, alpha=2),
    "in place": lambda x, s: x.clone().mul_(s),
    "compared": lambda x, s: torch.where(x > s, x, s),
    "sent": lambda x, s: x + (s * 2).to(x.device),
    "constant sent": lambda x, s: x + torch.tensor(2.7).to(x.device, torch.int32),
    "put": lambda x, s: x.clone().index_put_((x[:, 0].argmax()[None],), torch.tensor(4.0)),
    "copied": lambda x, s: x.clone().copy_(torch.tensor(4)) + x,
    "in each layer": lambda x, s: ((x * s).sin() * s).sin() * s,
    "assigned": lambda x, s: x.clone().fill_(s) + x,
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_dtypes_are_eagers_and_one_recording_serves_all_values(case):
    dtype = torch.float64 if case == "input" else torch.float32
    x, counts = rand(4, 8), Counting()
    compiled = compile_for(CASES[case], x, torch.tensor(0.5, dtype=dtype))
    for value in range(1, 7):
        scalar = torch.tensor(value / 7, dtype=dtype)
        torch.testing.assert_close(compiled(x, scalar)[0], CASES[case](x, scalar))
    assert counts["opaque_steps"] == 0 and counts["cudagraph_replays"] > 0


@pytest.mark.parametrize("op", [torch.add, torch.sub, torch.mul])
@pytest.mark.parametrize("is_input", [False, True])
def test_the_scalar_is_not_rounded_to_16_bits_first(op, is_input):
    def function(x, s):
        return op(x, s if is_input else torch.tensor(1.003))

    x, scalar = rand(1024, dtype=torch.bfloat16), torch.tensor(1.003)
    wanted = op(x.float(), scalar).bfloat16()
    assert not torch.equal(wanted, op(x, scalar.bfloat16()))
    assert DEVICE.type == "cpu" or torch.equal(wanted, function(x, scalar))
    torch.testing.assert_close(
        compile_for(function, x, scalar)(x, scalar)[0], wanted, rtol=0, atol=0
    )


@pytest.mark.gpu
def test_a_constant_made_on_the_gpu_is_compiled_and_can_be_asked_for():
    def function(x):
        return x[torch.tensor(1, device=x.device)] * torch.tensor(2.7, device=x.device)

    check(function, rand(4, 8))


def test_integers_are_promoted_as_in_eager():
    def function(x, s):
        return (x * s + torch.tensor(3)) * (x < s)

    x, scalar = rand(16, dtype=torch.int8), torch.tensor(2.5, dtype=torch.float64)
    torch.testing.assert_close(compile_for(function, x, scalar)(x, scalar)[0], function(x, scalar))


def test_a_gradient_passes_the_other_operand():
    def function(x, s):
        return (x * s).sin() / torch.tensor(3.0)

    x, scalar, counts = rand(8).requires_grad_(), torch.tensor(0.3), Counting()
    results = compile_for(function, x, scalar)(x, scalar)[0], function(x, scalar)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))
    assert counts["opaque_steps"] == counts["via_aot"] == 0


@pytest.mark.parametrize(
    ("function", "on_the_cpu"),
    [
        pytest.param(lambda x, s: x * s.add_(1), ["add_", "mul"], id="written"),
        pytest.param(lambda x, s: (x * (t := s + 1), t), ["add"], id="returned"),
        pytest.param(lambda x, s: x * (1 // s.long()), None, id="may raise"),
        pytest.param(lambda x, s: x * torch.rand(()), None, id="random"),
        pytest.param(lambda x, s: x * next_ticket(torch.tensor(1.0)), None, id="custom op"),
    ],
)
def test_what_must_happen_on_the_cpu_stays_there(function, on_the_cpu):
    graph, _ = record_on_meta(function, rand(4), torch.tensor(2.0))
    touched = [
        call.op.overloadpacket.__name__
        for call in graph.calls
        if not all(getattr(value, "native", True) for value in (*call.args, *call.results))
    ]
    assert touched == on_the_cpu if on_the_cpu else touched[-1] == "mul"
