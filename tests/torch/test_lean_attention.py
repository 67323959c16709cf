"""Attention is told that a mask is causal, or that heads are shared, only where that is so."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.checks import DEVICE, check, leaf, rand, sweep
from support.decoding import repeat_heads
from support.gradients import check_gradients, compare_gradients, whole
from support.plans import applications, largest_buffer

attend = F.scaled_dot_product_attention
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
LENGTH = 40


def operands(shared=4, make=rand):
    return [make(3, heads, LENGTH, 16, dtype=DTYPE) for heads in (4, shared, shared)]


def masked(make_mask):
    """`make_mask` gets the positions of the queries as a column, and of the keys as a row."""

    def function(q, k, v):
        positions = torch.arange(q.shape[2], device=q.device)
        mask = make_mask(positions[:, None], positions[None])
        return attend(q, k, v, mask.to(q.dtype) if mask.is_floating_point() else mask)

    return function


def square(q, value):
    return torch.full((len(q), len(q)), value, device=q.device)


def documents(positions):
    """Numbers them as transformers does: a position that follows no other begins one."""
    return (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)


def same_document(q, k, positions):
    return (k <= q) & (documents(positions)[0, q] == documents(positions)[0, k])


PROVED = {
    "compared": lambda q, k: k <= q,
    "shifted": lambda q, k: q + 8 > k + 7,
    "negated": lambda q, k: ~(k > q),
    "tril": lambda q, k: square(q, True).tril(),
    "triu": lambda q, k: square(q, -torch.inf).triu(1),
    "filled": lambda q, k: square(q, 0.0).masked_fill(k > q, -3e38),
    "as_for_cudnn": lambda q, k: torch.where(k <= q, 0.0, -65504.0),
    "multiplied": lambda q, k: (1 - (k <= q).float()) * -3e38,
    "a_wide_window": lambda q, k: (k <= q) & (q - k < LENGTH),
    "one_document": lambda q, k: same_document(q, k, k),
    "counted": lambda q, k: torch.ones_like(k).cumsum(1) - 1 <= q,
    "nothing_hidden": lambda q, k: square(q, True),
}
KEPT = {
    "one_more": lambda q, k: k <= q + 1,
    "the_future": lambda q, k: k >= q,
    "a_window": lambda q, k: (k <= q) & (q - k < LENGTH - 1),
    "a_prefix": lambda q, k: (k <= q) | (k < 2),
    "two_documents": lambda q, k: same_document(q, k, k % 30),
    "a_mild_bias": lambda q, k: square(q, -4.0).triu(1),
    "wrapped": lambda q, k: (k + 100).to(torch.int8) <= (q + 100).to(torch.int8),
    "rounded": lambda q, k: (k + 300).bfloat16() <= (q + 300).bfloat16(),
    "flipped": lambda q, k: (k <= q).flip(0),
}


@pytest.mark.parametrize("name", list(sweep([(name,) for name in PROVED], 3)))
def test_a_mask_that_is_proved_is_never_made(name, graphs):
    check(masked(PROVED[name]), *operands())
    assert applications(graphs, "lean_attention") == 1 and graphs[-1][1]["kernels"] == 0


@pytest.mark.parametrize("name", KEPT)
def test_any_other_mask_stays(name, graphs):
    check(masked(KEPT[name]), *operands())
    assert applications(graphs, "lean_attention") == 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients(dynamic, graphs):
    check_gradients(masked(PROVED["one_document"]), *operands(make=leaf), dynamic=dynamic)
    assert applications(graphs, "lean_attention") == 1


def test_more_keys_than_queries_keep_their_mask(graphs):
    def function(q, k, v):
        return attend(q[:, :, :30], k, v, q.new_ones(30, LENGTH, dtype=torch.bool).tril(10))

    check(function, *operands())
    assert applications(graphs, "lean_attention") == 0


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_a_scale_that_is_not_positive_keeps_its_mask(scale):
    def function(q, k, v):
        return attend(q, k, v, q.new_ones(LENGTH, LENGTH, dtype=torch.bool).tril(), scale=scale)

    check(function, *operands())


@pytest.mark.parametrize("seed", list(sweep([(seed,) for seed in range(60)], 15)))
def test_random_masks(seed):
    draw = random.Random(seed)

    def condition(depth):
        if depth and draw.random() < 0.7:
            a, b = condition(depth - 1), condition(depth - 1)
            return f"{draw.choice(['', '~'])}({a} {draw.choice('&|^')} {b})"
        offset = draw.choice([0, 0, 1, -1, LENGTH - 1, LENGTH, -LENGTH])
        return f"(k {draw.choice(['<=', '<', '>', '>=', '!='])} q + {offset})"

    check(masked(eval(f"lambda q, k: (k <= q) & {condition(2)}")), *operands())


@pytest.mark.parametrize("shared", [1, 2])
def test_shared_heads_are_not_repeated(shared, graphs, daemon):
    def function(q, k, v):
        k, v = (repeat_heads(x, 4 // shared) for x in (k, v))
        return attend(q, k, v, is_causal=True)

    check_gradients(function, *operands(shared, leaf))
    assert applications(graphs, "lean_attention") == 1
    assert largest_buffer(graphs, daemon) <= 3 * 4 * LENGTH * 16


def test_each_copy_in_a_broadcast_input_has_its_own_gradient(graphs):
    q, *shared = operands(1)
    k, v = (x.expand_as(q).requires_grad_() for x in shared)
    check_gradients(lambda q, k, v: attend(q, k, v), q, k, v)
    assert applications(graphs, "lean_attention") == 0


def test_a_model_of_transformers(graphs):
    class Logits(transformers.LlamaForCausalLM):
        def forward(self, ids):
            return super().forward(ids, use_cache=False).logits

    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, ids = Logits(config).to(DEVICE, DTYPE), torch.randint(32, (3, LENGTH), device=DEVICE)
    compare_gradients(whole(model), model, ids, narrowest=DTYPE)
    assert applications(graphs, "lean_attention") == 2 * 2
