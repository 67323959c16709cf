"""Sizes and Python floats that change between calls."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import oracle, suite
from support.checks import DEVICE, Counting, compare, leaf, rand
from support.gradients import compare_gradients


def assert_direct(counts, graphs):
    assert (counts["direct"], counts["via_aot"], counts["opaque_steps"]) == (graphs, 0, 0)


def attend(x, w):
    heads = F.layer_norm(x @ w, (16,)).view(2, -1, 2, 8).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return (mixed @ heads.mT / x.shape[1] ** 0.5).softmax(-1).square().mean()


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.full)])
def test_twenty_lengths_cost_at_most_four_variants(trains, own_daemon):
    compiled = torch.compile(attend, backend="gcd", dynamic=True)
    check = compare_gradients if trains else compare
    for length in [*range(3, 19), 32, 64, 100, 129]:
        with torch.set_grad_enabled(trains):
            check(compiled, attend, leaf(2, length, 16), leaf(16, 16))
    assert 1 <= own_daemon.stats()["requests"] <= 4


@pytest.mark.parametrize("how", ["dynamic", "marked", "automatic"])
def test_twenty_lengths_in_training(how):
    counts = Counting()
    compiled = torch.compile(attend, backend="gcd", dynamic=True if how == "dynamic" else None)

    def marked(x, w):
        if how == "marked":
            torch._dynamo.mark_dynamic(x, 1)
        return compiled(x, w)

    for length in range(3, 43, 2):
        compare_gradients(marked, attend, leaf(2, length, 16), leaf(16, 16))
    assert_direct(counts, 2 if how == "automatic" else 1)


def test_changing_floats_compile_nothing_more():
    def function(x, y, rate, limit):
        scaled = torch.add(x * rate, y, alpha=1 - rate * rate) / limit
        return F.leaky_relu(scaled, limit).clamp(-limit, limit), x > rate

    counts, compiled = Counting(), torch.compile(function, backend="gcd", dynamic=True)
    for rate, limit in [(0.1, 0.5), (0.03, 2.5), (-7.0, 1e-3), (1e-30, 9.25)]:
        compare_gradients(compiled, function, leaf(5, 8), leaf(5, 8), rate, limit)
    assert_direct(counts, 1)


def test_a_changing_float_reaches_an_opaque_step():
    def function(x, scale):
        return torch.special.xlog1py(scale, x.abs()), scale * 2

    compiled = torch.compile(function, backend="gcd", dynamic=True)
    for scale in (0.5, 1.5):
        compare(compiled, function, rand(8), scale)


def test_a_learning_rate_schedule():
    def train(compiles):
        torch.manual_seed(0)
        parameters = [leaf(8, 4), leaf(5)]
        optimizer = torch.optim.SGD(parameters, 0.1, foreach=True)
        step = torch.compile(optimizer.step, backend="gcd") if compiles else optimizer.step
        for turn in range(6):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + turn)
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        return parameters

    counts = Counting()
    torch.testing.assert_close(train(True), train(False))
    assert counts["direct"] <= 2 and counts["via_aot"] == counts["opaque_steps"] == 0


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_tokens(cache):
    model = oracle.perturb(suite.build("llama-infer", DEVICE, torch.float32, small=True)[0].model)
    prompt = torch.randint(3, 100, (2, 5), device=DEVICE)
    settings = transformers.GenerationConfig(
        max_new_tokens=12,
        min_new_tokens=12,
        do_sample=False,
        use_cache=True,
        pad_token_id=0,
        cache_implementation=cache,
        disable_compile=True,
    )
    expected, counts = model.generate(prompt, settings), Counting()
    model.forward = torch.compile(model.forward, backend="gcd")
    assert torch.equal(model.generate(prompt, settings), expected)
    assert 0 < counts["direct"] <= 4 and counts["via_aot"] == 0
