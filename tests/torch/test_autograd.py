"""A compiled graph among the rest of autograd."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, Counting, leaf, rand, tensor
from support.gradients import check_gradients, compare_gradients, direct, same_as_eager, saved_by
from torch.multiprocessing.reductions import StorageWeakRef


def layer(x, w):
    return (x @ w).tanh() @ w.t()


def test_one_request_brings_forward_and_backward():
    counts = Counting()
    direct(lambda x, w: (layer(x, w).sum(), x * 2))(leaf(4, 8), leaf(8, 8))[0].backward()
    direct(layer)(leaf(4, 8), leaf(8, 8)).sum().backward()
    assert counts["hits"] + counts["misses"] + counts["joined"] == 2


@pytest.mark.parametrize("route", ["direct", "aot"])
def test_accumulation_and_a_retained_graph(route):
    def script(function):
        w = leaf(8, 8)
        first, second = (function(rand(4, 8, dtype=w.dtype), w).square().sum() for _ in range(2))
        first.backward(retain_graph=True)
        (first + second).backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            second.backward()
        return w.grad

    same_as_eager(script, layer, route)


def test_hooks_and_frozen_and_tied_parameters():
    def script(function):
        x, w, frozen, seen = leaf(4, 8), leaf(8, 8), rand(8, 8, dtype=torch.float64), []
        w.register_hook(lambda g: g * 2)
        w.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))
        y = function(x, w, w, frozen)
        y.register_hook(lambda g: g + 1)
        y.retain_grad()
        y.sum().backward(inputs=[w, y])
        assert x.grad is None and frozen.grad is None
        return w.grad, y.grad, seen

    same_as_eager(script, lambda x, a, b, c: layer(layer(x, a), b) @ c)


@pytest.mark.parametrize("used", [[0], [1], [2], [0, 2], [3]], ids=str)
def test_unused_outputs_leave_gradients_none(used, graphs):
    def function(a, b, c, unused):
        shared = (a * b).sin()
        return shared.sum(), shared.log() * c, c.floor() + 0 * a.sign(), b.cos()

    check_gradients(function, *(leaf(5, 8) for _ in range(4)), used=used)
    assert len(graphs) == 1


def test_no_zeros_are_built_for_an_unused_output(graphs, daemon):
    direct(lambda x, w: (x.sum(), x @ w))(leaf(4, 8), leaf(8, 8))[0].backward()
    assert (
        "matmul" not in daemon.run("gcd-stat", "show", graphs[0][1]["key"]).split("\nbackward\n")[1]
    )


def test_incoming_gradients_of_any_layout():
    def script(function):
        x, whole = leaf(8, 8), rand(8, 17, dtype=torch.float64)
        shifted = whole.flatten()[1:65].view(8, 8)
        layouts = [
            whole[:, :8].t(),
            whole[0, :8].expand(8, 8),
            whole[:, 1::2],
            shifted,
            shifted.to_sparse(),
        ]
        return [torch.autograd.grad(function(x), x, g)[0].to_dense() for g in layouts]

    same_as_eager(script, lambda x: x * 3)


def test_unaligned_saved_input():
    def script(function):
        whole = leaf(65, dtype=torch.float32)
        return [torch.autograd.grad(function(x).sum(), whole) for x in (whole[:64], whole[1:])]

    same_as_eager(script, torch.sin)


def test_saved_tensor_hooks_may_change_strides():
    def script(function):
        x, w = leaf(8), leaf(8, 8)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: torch.stack([t, t], -1), lambda t: t[..., 1]
        ):
            y = function(x.expand(4, 8), w.t())
        return torch.autograd.grad(y.sum(), (x, w))

    same_as_eager(script, layer)


def test_graph_break():
    def function(x, w):
        y = layer(x, w)
        torch._dynamo.graph_break()
        return layer(y.relu_(), w)

    counts = Counting()
    compare_gradients(direct(function), function, leaf(4, 8), leaf(8, 8))
    assert counts["direct"] == 2


@pytest.mark.parametrize("route", ["direct", "aot"])
@pytest.mark.parametrize(
    "function", [torch.sin, lambda x: (x @ x).exp() * 2], ids=["input", "inner"]
)
def test_double_backward_raises(route, function):
    x = leaf(3, 3)
    y = torch.compile(function, backend="gcd", options={"route": route})(x)
    with pytest.raises(RuntimeError, match=r"differentiated twice|double backward"):
        (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (gradient.sum() + x.sum()).backward()


@pytest.mark.parametrize("which", ["input", "output"])
def test_a_write_to_what_was_saved_raises(which):
    x = leaf(4, 8) * 1
    y = direct(lambda x: (x * x).sigmoid())(x)
    (x if which == "input" else y).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_nothing_outlives_backward_or_a_dropped_graph():
    compiled, w = direct(lambda x, w: layer(x, w).sigmoid()), leaf(8, 8)
    gc.disable()
    try:
        for runs_backward in (True, False):
            storages = []

            def note(x, storages=storages):
                storages += [] if x is w else [StorageWeakRef(x.untyped_storage())]
                return x

            compiled(leaf(4, 8), w)
            with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
                loss = compiled(leaf(4, 8) * 1, w).sum()
            assert storages and not any(storage.expired() for storage in storages)
            if runs_backward:
                loss.backward()
            else:
                del loss
            assert all(storage.expired() for storage in storages)
    finally:
        gc.enable()


# What is saved


def test_cheap_work_is_repeated_and_not_saved():
    x, w = leaf(64, 32), leaf(32, 32)
    saved = saved_by(direct(lambda x, w: F.dropout(F.gelu(x @ w).sin() * 2, 0.1).sum()), x, w)
    assert sorted(t.numel() for t in saved) == [1, 64 * 32]  # the seed and the product


def test_cross_entropy_saves_the_logits_and_a_few_numbers_a_row():
    logits = leaf(16, 300, dtype=torch.bfloat16)
    saved = saved_by(
        direct(lambda x, y: F.cross_entropy(x.float(), y)), logits, tensor(list(range(16)))
    )
    assert max(t.numel() for t in saved) == 16


# Mixed precision


def test_autocast_regions():
    def function(x, w):
        low = x @ w
        with torch.autocast(DEVICE.type, enabled=False):
            high = x @ w
            with torch.autocast(DEVICE.type, torch.float16, cache_enabled=False):
                return low @ w, high, (x @ w).softmax(-1)

    with torch.autocast(DEVICE.type, torch.bfloat16):
        check_gradients(
            function,
            *(leaf(16, 16, dtype=torch.float32) for _ in range(2)),
            narrowest=torch.bfloat16,
        )


def test_a_grad_scaler_skips_the_steps_that_eager_does():
    def script(function):
        w, x = leaf(16, 16, dtype=torch.float32), rand(32, 16)
        scaler, optimizer, scales = (
            torch.amp.GradScaler(DEVICE.type, 2.0**20),
            torch.optim.SGD([w], 1e-3),
            [],
        )
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.float16):
                loss = function(x, w)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales[0] > scales[-2] == scales[-1]
        return scales, w.half()

    same_as_eager(script, lambda x, w: (x @ w).relu().float().square().mean())


def test_a_backward_inside_a_compiled_step_is_not_traced():
    @torch.compile(backend="gcd")
    def step(x):
        x.sin().sum().backward()

    x, counts = leaf(4), Counting()
    step(x)
    torch.testing.assert_close(x.grad, x.detach().cos())
    assert counts["frames_traced"] <= 2 and counts["via_aot"] == 0
