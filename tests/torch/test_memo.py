"""A node that the recorder repeats from memory gives the graph that running it would."""

import pytest
import torch
import torch.nn.functional as F
from support import suite
from support.checks import DEVICE, rand, sweep
from torch._guards import TracingContext
from torch_gcd import _daemon
from torch_gcd._record.memo import Memo
from torch_gcd._record.results import Results


class Recorded(BaseException):
    pass


def assert_same_text(monkeypatch, function, *args, repeats, dynamic):
    """And the same guards on sizes. `repeats` says whether any node is to come from memory."""

    def stop(source, *_, **__):
        guards = TracingContext.get().fake_mode.shape_env.guards
        raise Recorded(source, {str(guard.expr) for guard in guards})

    def text():
        torch.compiler.reset()
        with pytest.raises(Recorded) as caught:
            options = {"route": "direct"}
            torch.compile(function, backend="gcd", dynamic=dynamic, options=options)(*args)
        return caught.value.args

    found, repeat = [], Memo.repeat
    monkeypatch.setattr(_daemon, "request", stop)
    monkeypatch.setattr(Memo, "repeat", lambda *a: found.append(repeat(*a)) or found[-1])
    remembered = text()
    monkeypatch.setattr(Memo, "visit", lambda *_: None)
    monkeypatch.setattr(Results, "of", lambda _, op, args, kwargs, __: op(*args, **kwargs))
    assert remembered == text()
    assert any(found) == repeats


def numbers_that_compare_equal(x):
    return [x * number for number in (1, 1.0, True, 0.0, -0.0)]


def sharing(x, y):
    a, b = x + 1, y + 1
    return a.add_(a), b.add_(a), a.add_(a[:]), torch.cat([a, b]), torch.cat([b, b])


def views_and_writes(x, y):
    results = []
    for t in (x + 1, y + 1):
        first, second = t.t().chunk(2)
        first.mul_(second)
        t[0] = t[1]
        t[1, 1] = 5
        results += [first.reshape(-1), second.contiguous().contiguous(), t.t_().sin()]
    return results


def modes(x, y):
    with torch.no_grad():
        quiet = x.sin()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        short = x @ y
    return quiet, y.sin(), x.detach().sin(), short, x @ y


def shared_weight(x, w, v):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return F.linear(x.sin(), v), F.linear(x.sin(), w), F.linear(x[:1], w.to(torch.float32))


def weight():
    return torch.nn.Parameter(rand(4, 4))


@pytest.mark.parametrize(
    ("function", "makers", "repeats"),
    [
        (numbers_that_compare_equal, [lambda: rand(4, dtype=torch.int32)], False),
        (sharing, [lambda: rand(4, 4)] * 2, True),
        (views_and_writes, [lambda: rand(4, 4)] * 2, True),
        (modes, [weight] * 2, False),
        (shared_weight, [lambda: rand(4, 4), weight, weight], True),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_nodes_that_look_alike(monkeypatch, function, makers, repeats, dynamic):
    args = [make() for make in makers]
    assert_same_text(monkeypatch, function, *args, repeats=repeats, dynamic=dynamic)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x, y: numbers_that_compare_equal(x) + numbers_that_compare_equal(y), torch.int32),
        (lambda x, y: sharing(x, y) + sharing(y, x), torch.float32),
        (views_and_writes, torch.float32),
        (lambda x, y: [t[1:].slice_scatter(t[:1], 0, 0, 1) for t in (x, y, x.t())], torch.float32),
    ],
)
def test_ops_that_look_alike_in_a_hidden_call(monkeypatch, function, dtype):
    hidden = torch.compiler.allow_in_graph(lambda x, y: function(x, y))
    x, y = rand(4, 4, dtype=dtype), rand(4, 4, dtype=dtype)
    assert_same_text(monkeypatch, lambda: hidden(x, y), repeats=False, dynamic=False)


def test_sizes_that_only_happen_to_be_equal(monkeypatch):
    def function(x, y):
        return [t.sin().reshape(t.size(0), -1).cumsum(0) for t in (x, y, x + 1)]

    x, y = rand(6, 4), rand(8, 4)[2:]
    assert_same_text(monkeypatch, function, x, y, repeats=True, dynamic=True)


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [
        *sweep([(name, False) for name in suite.WORKLOADS], 8),
        # With dynamic=True the actor takes the log of a symbolic float, and so the other route.
        *sweep([(name, True) for name in suite.WORKLOADS if name != "actor-train"], 30),
    ],
)
def test_the_suite(monkeypatch, name, dynamic):
    with suite.miniature(name, DEVICE) as (model, inputs):
        assert_same_text(monkeypatch, model, *inputs, repeats=True, dynamic=dynamic)


def test_a_negated_parameter_keeps_its_sign():
    weight, x = torch.nn.Parameter(torch.complex(rand(4), rand(4)).conj().imag, False), rand(4)
    assert torch.equal(torch.compile(lambda x: x * weight, backend="gcd")(x), x * weight)
