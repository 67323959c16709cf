"""Checkpoints, their policies and the memory budget: what forward saves."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.checks import Counting, leaf, rand
from support.gradients import check_gradients, direct, same_as_eager, saved_by
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

aten = torch.ops.aten


def block(x, w):
    heads = F.layer_norm(x @ w, (16,)).view(2, 2, 8, 16)
    return x + F.gelu(F.scaled_dot_product_attention(heads, heads, heads).reshape(32, 16)) @ w


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_regions_save_only_their_inputs(reentrant):
    def function(x, w):
        for _ in range(3):
            x = checkpoint(block, x, w, use_reentrant=reentrant)
        return x

    def script(callee):
        x, w = leaf(32, 16), leaf(16, 16)
        callee(x, w).sum().backward()
        return x.grad, w.grad

    same_as_eager(script, function)
    saved = saved_by(direct(function), leaf(32, 16), leaf(16, 16))
    assert [t.numel() for t in saved if t.numel() > 64] == [32 * 16] * 2


def test_a_compiled_function_under_eager_checkpointing():
    x, compiled = leaf(64, 16), direct(lambda x: F.dropout(x, 0.5))
    y = checkpoint(lambda x: compiled(x).square(), x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y / x)


def mlp(x, up, down):
    return F.linear(F.linear(F.layer_norm(x, x.shape[1:]), up).tanh(), down).sin()


def under(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda *args: checkpoint(mlp, *args, use_reentrant=False, context_fn=contexts) * 2


def wide_products(ctx, op, *args, **kwargs):
    is_wide = op is aten.mm.default and args[1].shape[1] > 30
    return CheckpointPolicy.MUST_SAVE if is_wide else CheckpointPolicy.PREFER_RECOMPUTE


POLICIES = {
    "nothing": ([], []),
    "products": ([aten.mm.default], [20, 40]),
    "by_its_arguments": (wide_products, [40]),
    "an_activation": ([aten.tanh.default], [40]),
}


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_decides_what_is_saved(name):
    policy, widths = POLICIES[name]
    args = leaf(32, 16), leaf(40, 16), leaf(20, 40)
    check_gradients(under(policy), *args)
    saved = saved_by(direct(under(policy)), *args)
    assert sorted(t.numel() // 32 for t in saved) == widths


@pytest.mark.parametrize("how", [{"dynamic": True}, {"route": "aot"}], ids=str)
def test_a_policy_with_symbolic_sizes_and_via_aot(how):
    check_gradients(under([aten.mm.default]), leaf(32, 16), leaf(40, 16), leaf(20, 40), **how)


def test_forward_keeps_within_the_memory_budget():
    def function(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = x + mlp(x, up, down)
        return x.sum()

    weights = [
        (rand(*sizes, dtype=torch.float64) / 4).requires_grad_()
        for sizes in [(48, 16), (16, 48)] * 4
    ]
    args = leaf(64, 16), *weights
    saved = {}
    for budget in (1, 0.7, 0.3, 0):
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=budget):
            check_gradients(function, *args)
            saved[budget] = sum(t.nbytes for t in saved_by(direct(function), *args))
    assert saved[0] == 0
    assert all(budget - 0.2 < saved[budget] / saved[1] <= budget for budget in saved)


@pytest.mark.parametrize("how", [{}, {"dynamic": True}, {"route": "aot"}], ids=str)
def test_a_nested_region_is_part_of_its_graph(how):
    region = torch.compiler.nested_compile_region(mlp)

    def function(x, up, down):
        return region(region(x, up, down) + x, up, down)

    counts = Counting()
    check_gradients(function, leaf(8, 16), leaf(24, 16), leaf(16, 24), **how)
    assert counts["direct"] == ("route" not in how)


@pytest.mark.parametrize("is_joined", [False, True], ids=["apart", "joined"])
def test_a_gated_result_is_not_saved(is_joined):
    def function(x, up, down):
        gate, value = (x @ up).chunk(2, 1) if is_joined else (x @ w for w in up.chunk(2, 1))
        return (F.silu(gate) * value) @ down

    args = leaf(40, 8), leaf(8, 128), leaf(64, 8)
    check_gradients(function, *args)
    saved = saved_by(direct(function), *args)
    assert sum(t.numel() for t in saved if t.numel() > 1024) == 40 * 128
