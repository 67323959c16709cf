"""Forward-mode AD, inference_mode, autocast around backward, and watched outputs."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support.checks import DEVICE, compare, leaf, rand, tensor
from support.gradients import compare_gradients, same_as_eager
from torch_gcd import GcdError, GcdWarning

pytestmark = pytest.mark.parametrize("route", ["direct", "aot"])


def compiled(function, route):
    return torch.compile(function, backend="gcd", options={"route": route})


def is_traced(x):
    graphs = []
    torch.compile(lambda x: -x, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    return bool(graphs)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_tangent_is_kept_by_running_uncompiled(route, monkeypatch):
    function, x = compiled(lambda x: x * x, route), tensor([2.0, 5.0])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        if not is_traced(dual):  # later releases of Dynamo keep it from any backend
            assert forward_ad.unpack_dual(function(dual)).tangent.tolist() == [4, 10]
            return
        with pytest.raises(GcdError, match="tangent"):
            function(dual)
        monkeypatch.delenv("GCD_STRICT")
        with pytest.warns(GcdWarning, match="tangent"):
            assert forward_ad.unpack_dual(function(dual)).tangent.tolist() == [4, 10]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_tangent_in_backward_is_refused(route):
    x = leaf(3)
    y = compiled(lambda x: x * x, route)(x)
    with forward_ad.dual_level(), pytest.raises(GcdError, match="tangent"):
        torch.autograd.grad(y, x, forward_ad.make_dual(x.detach(), x.detach()))


def test_backward_does_not_run_under_forwards_autocast(route):
    def function(x, w):
        with torch.autocast(DEVICE.type, enabled=False):
            return x @ w

    def script(callee):
        w = tensor([[1.0], [1.0]]).requires_grad_()
        with torch.autocast(DEVICE.type, torch.float16):
            y = callee(tensor([[500.0, 2.0]]), w)
        return torch.autograd.grad(y.sum() * 400, w)[0]

    assert same_as_eager(script, function, route).tolist() == [[200_000], [800]]


def test_inference_mode_inside_a_graph(route):
    def function(x, w):
        with torch.inference_mode():
            frozen = (x * w)[1:]
        return frozen, frozen.clone() * w, frozen.detach(), torch.dropout(frozen, 0.5, False)

    compare(compiled(function, route), function, rand(3, 4, dtype=torch.float64), leaf(4))
    compare_gradients(compiled(function, route), function, rand(3, 4, dtype=torch.float64), leaf(4))


def test_the_bits_of_an_inference_tensor_are_a_normal_one(route):
    def function(x):
        with torch.inference_mode():
            frozen = x * 2
        return frozen.view(torch.int32)

    compare(compiled(function, route.replace("direct", "auto")), function, rand(3))


def test_inference_mode_turned_off_inside_a_graph(route):
    def function(x):
        with torch.inference_mode(False):
            normal = x * 2
        return normal, normal + 1

    x = rand(3)
    with torch.inference_mode():
        outputs = compiled(function, route)(x)
    assert [y.is_inference() for y in outputs] == [False, True]
    assert torch.equal(outputs[1], x * 2 + 1)


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda y: y.register_hook(print)])
def test_watching_an_output_that_feeds_another_is_reported(route, watch):
    def function(x):
        hidden = x.sin()
        return hidden, hidden.sum()

    hidden, loss = compiled(function, route)(leaf(3))
    loss.backward(retain_graph=True)
    watch(hidden)
    with pytest.raises(GcdError, match="lacks the part"):
        loss.backward()


def test_the_callers_inference_mode_outranks_enable_grad(route):
    def function(x):
        with torch.enable_grad():
            return x * 2

    x = leaf(3)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            got, eager = compiled(function, route)(x), function(x)
        assert (got.requires_grad, got.is_inference()) == (
            eager.requires_grad,
            eager.is_inference(),
        )


def test_a_batched_backward_is_refused_by_name(route):
    x = leaf(3)
    with pytest.raises(GcdError, match="is_grads_batched"):
        torch.autograd.functional.jacobian(compiled(lambda x: x.sin(), route), x, vectorize=True)
