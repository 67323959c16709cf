"""A node that the recorder repeats from memory gives the graph that running it would."""

import pytest
import torch
import torch.nn.functional as F
from support import suite
from support.checks import DEVICE, rand, sweep
from torch_gcd import _daemon, _memo


class Recorded(BaseException):
    pass


def assert_same_text(monkeypatch, function, *args, repeats):
    """`repeats` says whether any node is to come from memory."""

    def stop(source, *_):
        raise Recorded(source)

    def text():
        torch.compiler.reset()
        with pytest.raises(Recorded) as caught:
            torch.compile(function, backend="gcd", options={"route": "direct"})(*args)
        return str(caught.value)

    found, repeat = [], _memo.Memo.repeat
    monkeypatch.setattr(_daemon, "compile_graph", stop)
    monkeypatch.setattr(_memo.Memo, "repeat", lambda *a: found.append(repeat(*a)) or found[-1])
    remembered = text()
    monkeypatch.setattr(_memo.Memo, "visit", lambda *_: None)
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
def test_nodes_that_look_alike(monkeypatch, function, makers, repeats):
    assert_same_text(monkeypatch, function, *(make() for make in makers), repeats=repeats)


@pytest.mark.parametrize("name", list(sweep([(name,) for name in suite.WORKLOADS], 8)))
def test_the_suite(monkeypatch, name):
    with suite.miniature(name, DEVICE) as (model, inputs):
        assert_same_text(monkeypatch, model, *inputs, repeats=True)


def test_a_negated_parameter_keeps_its_sign():
    weight, x = torch.nn.Parameter(torch.complex(rand(4), rand(4)).conj().imag, False), rand(4)
    assert torch.equal(torch.compile(lambda x: x * weight, backend="gcd")(x), x * weight)
