"""Saved tensors that only backward reads stay in C, and autograd's rules hold all the same."""

import gc
import pickle
import weakref

import pytest
import torch
from support.checks import leaf
from torch_gcd._run.picking import picker


def layers(x, w):
    return ((x @ w).tanh() @ w).tanh().sum()


def compiled_loss():
    x, w = leaf(4, 8), leaf(8, 8)
    return torch.compile(layers, backend="gcd")(x, w), x, w


def test_autograd_holds_only_the_inputs_unless_a_hook_wants_all():
    loss, x, w = compiled_loss()
    saved, packed = loss.grad_fn.saved_tensors, []
    assert {id(t) for t in saved if t is not None} == {id(x), id(w)} and len(saved) > 2
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        loss, x, w = compiled_loss()
    assert len(packed) == len(saved)
    wanted = torch.autograd.grad(layers(x, w), (x, w))
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), wanted)


def test_a_tape_serves_until_the_graph_is_let_go():
    loss, x, w = compiled_loss()
    wanted = torch.autograd.grad(layers(x, w), (x, w))
    for retain in (True, True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, (x, w), retain_graph=retain), wanted)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_write_to_a_saved_input_is_noticed_and_spoils_nothing_else():
    loss, _, w = compiled_loss()
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_graph_that_is_dropped_holds_nothing():
    loss, x, w = compiled_loss()
    known = weakref.ref(x.untyped_storage())
    del loss, x, w
    torch.compiler.reset()
    gc.collect()
    assert known() is None


@pytest.mark.parametrize("positions", [[], [2], [3, 0]], ids=str)
def test_a_picker_survives_pickling(positions):
    assert list(pickle.loads(pickle.dumps(picker(positions)))(range(4))) == positions
