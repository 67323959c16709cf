"""Tensor subclasses that wrap plain tensors."""

import copy

import pytest
import torch
from support.checks import DEVICE, Counting, leaf, rand
from support.gradients import direct, same_as_eager, whole
from torch._higher_order_ops.out_dtype import out_dtype
from torch.testing._internal.two_tensor import TwoTensor
from torch_gcd import GcdWarning
from torchao import float8, quantization


def two(*shape):
    return TwoTensor(rand(*shape), rand(*shape))


def opened(x):
    return [opened(x.a), opened(x.b), x.shape, x.stride()] if isinstance(x, TwoTensor) else x


CASES = {
    "pointwise": lambda x, y: [x.sin() * y],
    "views": lambda x, y: [x.t()[1:], y + 1, (x @ y.t()).t()],
    "writes_to_a_result": lambda x, y: [(x * 2).add_(y)],
    "made_inside": lambda x, y: [TwoTensor(y * 2, y + 1).exp(), x.a * y],
    "nested": lambda x, y: [TwoTensor(x, x * y).cos()],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_wrapper_is_taken_apart_and_put_together(name, dynamic):
    counts, compiled = Counting(), whole(CASES[name], dynamic=dynamic)
    for rows in (3, 6):
        args = two(rows, 4), rand(rows, 4)
        got, eager = (list(map(opened, callee(*args))) for callee in (compiled, CASES[name]))
        torch.testing.assert_close(got, eager)
    assert (counts["direct"], counts["opaque_steps"]) == (2 - dynamic, 0)


def test_a_write_to_a_wrapper_leaves_the_route():
    counts, x = Counting(), two(3, 4)
    expected = opened(x + 1)
    torch.compile(lambda x: x.add_(1) * 2, backend="gcd")(x)
    torch.testing.assert_close(opened(x), expected)
    assert counts["via_aot"] == 1


@pytest.mark.parametrize("owner", ["wrapper", "plain"])
def test_a_gradient_through_a_wrapper_leaves_the_route(owner):
    def script(callee):
        x, y = two(4, 8).requires_grad_(owner == "wrapper"), rand(4, 8)
        source = x if owner == "wrapper" else y.requires_grad_()
        return opened(torch.autograd.grad(callee(x, y), source)[0])

    counts = Counting()
    same_as_eager(script, lambda x, y: (x.sin() * y).sum(), route="auto")
    assert counts["via_aot"] == 1


def network():
    layers = torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32, bias=False)
    return torch.nn.Sequential(*layers).to(DEVICE)


CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig(),
    "int8_activations": quantization.Int8DynamicActivationInt8WeightConfig(),
    "int4": quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4),
    "float8": quantization.Float8WeightOnlyConfig(),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_torchaos_quantized_weights(name):
    """A row's most negative activation would be scaled to a tie, -127.5. So none is negative."""
    model, x = network(), rand(32, 64).abs()
    quantization.quantize_(model, CONFIGS[name])
    with torch.no_grad():
        torch.testing.assert_close(direct(model)(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_gradient_passes_a_frozen_quantized_weight():
    def script(callee):
        x = leaf(32, 64, dtype=torch.float32)
        return torch.autograd.grad(callee(x).sum(), x)

    model = network()
    quantization.quantize_(model, CONFIGS["int8"])
    same_as_eager(script, model)


def test_torchaos_float8_training():
    model = float8.convert_to_float8_training(torch.nn.Sequential(network()[0]))
    twin, x, incoming = copy.deepcopy(model), leaf(32, 64, dtype=torch.float32), rand(32, 32)
    counts = Counting()
    got, eager = (
        (y := callee(x), torch.autograd.grad(y, (x, *owner.parameters()), incoming))
        for callee, owner in ((direct(model), model), (twin, twin))
    )
    torch.testing.assert_close(got, eager, rtol=1e-4, atol=1e-4)
    assert counts["opaque_steps"] == 0


def test_a_wrapper_after_a_cut():
    def function(x, w):
        return x[x[:, 0] > 0] @ w

    compiled = torch.compile(function, backend="gcd", fullgraph=True, dynamic=True)
    args = rand(9, 4), two(4, 3)
    torch.testing.assert_close(opened(compiled(*args)), opened(function(*args)))


def test_replacing_a_tensor_inside_an_input_runs_uncompiled(monkeypatch):
    @torch.compiler.allow_in_graph
    def replace(x):
        x.a = x.a * 2
        return x + 1

    monkeypatch.delenv("GCD_STRICT")
    a, b = rand(3), rand(3)
    x = TwoTensor(a, b)
    with pytest.warns(GcdWarning, match="replaces a tensor inside"):
        y = whole(lambda x: replace(x), "auto")(x)
    torch.testing.assert_close([x.a, y.a, y.b], [a * 2, a * 2 + 1, b + 1])


def test_integers_are_multiplied_as_quantized_tensors_do_it():
    @torch.compiler.allow_in_graph
    def multiply(a, b):
        return out_dtype(torch.ops.aten.mm.default, torch.int32, a, b)

    a, b = rand(32, 16, dtype=torch.int8), rand(16, 16, dtype=torch.int8).T
    assert torch.equal(direct(lambda a, b: multiply(a, b) + 1)(a, b), multiply(a, b) + 1)
