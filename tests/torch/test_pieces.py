"""Graphs that are cut into pieces: torch.cond, and numbers that depend on data."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, Counting, compare, leaf, rand, sweep, tensor
from support.gradients import compare_gradients, whole
from torch.utils.checkpoint import checkpoint


def experts(x, w):
    scores, total = (x @ w).softmax(1), torch.zeros_like(x)
    for expert in range(3):
        (rows,) = torch.where(scores.argmax(1) == expert)
        total.index_add_(0, rows, F.silu(x[rows] * w[:, expert]) * scores[rows, expert, None])
    return total


def leading(x, w):
    count = (x[:, 0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return x[:count].sin() @ w, count


def without_gradient(x, w):
    with torch.no_grad():
        level = x[x > 0].square().sum() * w
    return (x @ w)[x[:, 0] > 0].cos(), level


def written_after_a_cut(x, w):
    y = x * 2
    kept = y[y > 0].exp()
    y.t()[0].add_(kept.sum() * w[0, 0])
    return y, y[1:]


def assigned(x, w):
    y, mask = torch.zeros_like(x), x > 0
    y[mask] = x[mask] * w.sum()
    y[~mask] += 1
    return y


def choice(x, w):
    return torch.cond(x.sum() > 0, lambda: (x @ w).sin(), lambda: x[:, :3].cos()) * 2


def inner_choice(x, w):
    def positive(x):
        return torch.cond(x[0, 0] > 1, torch.sin, torch.tanh, (x * 2,)) + x[x > 0].sum()

    return torch.cond(x.sum() > 0, positive, torch.zeros_like, (x @ w,))


CASES = {
    "mask": lambda x, w: x[x > 0].sin() * w.sum(),
    "rows": lambda x, w: F.layer_norm(x[x[:, 0] > 0] @ w, [3]).softmax(0).square().sum(0),
    "nonzero": lambda x, w: (x @ w, (x > 0).nonzero() * 2),
    "integer": lambda x, w: x @ w * (x.sign().sum().long().item() + 1),
    "float": lambda x, w: x @ w * x.detach().max().item(),
    "joined": lambda x, w: torch.cat([x[x > 0], w[w > 0]]).exp().cumsum(0),
    "unique": lambda x, w: (x @ w).sum() * torch.unique((x * 2).long()).double(),
    "checkpoint": lambda x, w: checkpoint(torch.sin, x[x[:, 0] > 0], use_reentrant=False) @ w,
}
CASES |= {
    f.__name__: f
    for f in (
        experts,
        leading,
        without_gradient,
        written_after_a_cut,
        assigned,
        choice,
        inner_choice,
    )
}


def inputs(rows):
    """In the later ones, all, none or one of the elements are positive."""
    x = rand(rows, 4, dtype=torch.float64)
    one = (-x.abs()).index_put((tensor([1]), tensor([0])), x.new_ones(()))
    return [(y.requires_grad_(), leaf(4, 3)) for y in (x.clone(), -x, x.abs(), -x.abs(), one)]


@pytest.mark.parametrize(
    ("name", "how"),
    [*sweep(product(CASES, ["static", "dynamic"]), 99, kind_of=lambda name, _: name)],
)
def test_pieces_agree_with_eager(name, how):
    counts, function, dynamic = Counting(), CASES[name], how == "dynamic"
    compiled = whole(function, dynamic=dynamic)
    for args in inputs(9) + inputs(12) * dynamic:
        compare_gradients(compiled, function, *args, narrowest=torch.float32)
    assert counts["direct"] == 1


@pytest.mark.parametrize("route", ["direct", pytest.param("aot", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["rows", "nonzero", "written_after_a_cut", "choice"])
def test_pieces_in_inference(name, route):
    compiled = torch.compile(CASES[name], backend="gcd", fullgraph=True, options={"route": route})
    with torch.no_grad():
        for args in inputs(9):
            compare(compiled, CASES[name], *args, narrowest=torch.float32, strides=False)


def test_what_follows_a_cut_is_compiled_once_for_all_sizes(graphs):
    counts = Counting()
    compiled = torch.compile(lambda x: x[x > 0].sin().exp(), backend="gcd", fullgraph=True)
    for _ in range(4):
        compiled(rand(64))
    assert [summary["kernels"] for _, summary in graphs] == [1, 1]
    assert "symbol" in graphs[1][0] and counts["opaque_steps"] == 1


def test_a_check_is_made_at_each_call():
    def function(count):
        n = count.item()
        torch._check(n >= 3)
        return torch.ones(n, device=DEVICE) * 2

    compiled = torch.compile(function, backend="gcd", fullgraph=True, options={"route": "direct"})
    assert compiled(tensor(4)).tolist() == [2] * 4
    with pytest.raises(RuntimeError, match=">= 3"):
        compiled(tensor(2))


def test_an_unused_choice_passes_no_gradient():
    def function(x, w):
        return choice(x.sqrt(), w).sum(), w.sum()

    compiled = torch.compile(function, backend="gcd", fullgraph=True, options={"route": "direct"})
    assert compare_gradients(compiled, function, leaf(9, 4).abs(), leaf(4, 3), used=[1])[-2] is None


def test_a_chunk_of_what_an_earlier_piece_wrote_to():
    def function(a, b):
        x = b * 1
        first = a[a > 0].sum()
        part = x.mul_(2).chunk(2, 1)[-1]
        return first + x * (x > 1).nonzero().shape[0], part.unbind(0)[0] + 1

    compare_gradients(whole(function), function, leaf(4, 5), leaf(4, 5))


def test_a_cut_that_is_only_returned_is_eagers_even_if_pytorch_traces_it_wrongly():
    def distinct(x):
        return x.sin(), x.unique(dim=1), x.unique_consecutive(dim=-1, return_counts=True)[0]

    x = rand(4, 5).round()
    for ours, theirs in zip(whole(distinct)(x)[1:], distinct(x)[1:], strict=True):
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()


def residual(x, w):
    hidden = x @ w
    update, chosen = (hidden * 2).sin(), x[:, :3] > 0
    hidden[chosen] += update[chosen]
    return hidden


def counted(x, w):
    total = w.sum(1) * 2
    scaled = x * total.clone()
    return scaled + total.add_((x > 0).sum().item())


def read_by_a_later_piece(x, w):
    hidden = x @ w
    update = (hidden * 2).sin() * (x > 0).sum().item()
    return update + hidden.add_((x < 0).sum().item())


@pytest.mark.parametrize("function", [residual, counted, read_by_a_later_piece])
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_later_piece_may_write_to_what_eager_would_not_save(function, has_hook):
    """Under a hook, autograd would not notice the write."""
    hook = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)
    counts = Counting()
    with hook if has_hook else nullcontext():
        compare_gradients(whole(function), function, *inputs(9)[0])
    assert counts["direct"] == 1


def test_cuts_inside_autocast():
    def routed(x, w):
        wide = x @ w
        with torch.autocast(DEVICE.type, torch.bfloat16):
            (rows,) = torch.where(x[:, 0] > 0)
            narrow = x[rows] @ w
            with torch.autocast(DEVICE.type, enabled=False):
                inner = x[x[:, 1] > 0] @ w
            last = (x @ w)[x[:, 2] > 0]
        return wide, narrow, inner, last, x @ w * 2

    counts, (x, w) = Counting(), (y.detach().float().requires_grad_() for y in inputs(20)[0])
    compare_gradients(whole(routed), routed, x, w, narrowest=torch.bfloat16)
    assert counts["direct"] == 1 and not torch.is_autocast_enabled(DEVICE.type)


def test_a_write_to_the_result_of_a_branch_that_has_cuts():
    def inner(y):
        return torch.cond(y.sum() > 0, lambda z: z.tanh(), lambda z: z.exp(), (y,))

    def function(x, w):
        return torch.cond(x.sum() > 0, inner, inner, (x @ w,)).add_(1)

    def unrolled(x, w):
        hidden = x @ w
        return (hidden.tanh() if hidden.sum() > 0 else hidden.exp()) + 1

    compiled = torch.compile(function, backend="gcd", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        compare_gradients(compiled, unrolled, *inputs(9)[0])
