"""Every gradient rule against eager's autograd, and the two routes against each other."""

import pytest
import torch
import torch.nn.functional as F
from support.cases import CASES, narrowest_of
from support.checks import copies, leaf, rand, sweep, tensor
from support.gradients import (
    assert_all_agree,
    check_gradients,
    compare_gradients,
    differentiate,
    same_as_eager,
    whole,
)
from support.plans import launched
from torch.utils._pytree import tree_leaves
from torch_gcd._record.conventions import clamps_are_strict

NO_GRADIENTS = {"tests", "logic", "bits", "shifts", "integer_powers", "fills", "truth", "searches"}
NAMES = [name for name in CASES if name not in NO_GRADIENTS]
STATISTICS = {"batch_norm": (1, 2), "batch_norm_training": (1, 2)}  # these take no gradient


def prepare(name, dtype, make=rand):
    """Each result gets arguments of its own, so that a NaN in one's gradient hides no other's."""
    _, function, *shapes = CASES[name]
    args = [make(*shape, dtype=dtype) for shape in shapes]
    for position, arg in enumerate(args):
        arg.requires_grad_(position not in STATISTICS.get(name, ()))
    results = tree_leaves(function(*copies(args)))
    chosen = [i for i, y in enumerate(results) if y.requires_grad and _has_a_formula(y)]

    def apart(*sets):
        return [tree_leaves(function(*given))[i] for i, given in zip(chosen, sets, strict=True)]

    return apart, *(copies(args) for _ in chosen)


def route_of(name):
    """Later releases of PyTorch have a gradient of their own for bounds that are tensors."""
    return "auto" if name.startswith("clamps") and clamps_are_strict() else "direct"


def _has_a_formula(result):
    return "NotImplemented" not in result.grad_fn.name()


def ties(*shape, dtype):
    """Few values, which include the points at which ops change their formula."""
    values = tensor([-3, -1, -0.5, 0, 0, 0.5, 1, 1, 2, 3, 4, 6], dtype)
    return values[torch.randint(len(values), shape)].clone()


@pytest.mark.parametrize("name", list(sweep([(name,) for name in NAMES], 2)))
def test_in_float64(name):
    """The second call, at ties and zeros, runs the same plan."""
    function, *args = prepare(name, torch.float64)
    route = route_of(name)
    check_gradients(function, *args, route=route, narrowest=narrowest_of(name, torch.float64))
    compiled = torch.compile(function, backend="gcd", dynamic=False, options={"route": route})
    compare_gradients(
        compiled,
        function,
        *prepare(name, torch.float64, ties)[1:],
        narrowest=narrowest_of(name, torch.float64),
    )


LOW = [(n, d) for n in NAMES for d in (torch.bfloat16, torch.float32) if d in CASES[n][0]]


@pytest.mark.parametrize(("name", "dtype"), list(sweep(LOW, 40)))
def test_in_narrower_floats(name, dtype):
    check_gradients(
        *prepare(name, dtype), route=route_of(name), narrowest=narrowest_of(name, dtype)
    )


def traceable_dtype(name):
    """For float64, PyTorch traces one result of its CPU attention with the wrong dtype."""
    return torch.float32 if name == "attention" else torch.float64


@pytest.mark.parametrize("name", list(sweep([(name,) for name in NAMES], 16)))
def test_the_routes_agree(name):
    function, *args = prepare(name, traceable_dtype(name))
    direct, aot = (
        differentiate(
            torch.compile(function, backend="gcd", options={"route": route}), copies(args)
        )
        for route in (route_of(name), "aot")
    )
    assert_all_agree(direct, aot, aot, narrowest_of(name, torch.float64))


@pytest.mark.parametrize("name", list(sweep([(name,) for name in NAMES], 20)))
def test_symbolic_sizes(name):
    check_gradients(
        *prepare(name, traceable_dtype(name)),
        route="auto",
        dynamic=True,
        narrowest=narrowest_of(name, torch.float64),
    )


@pytest.mark.parametrize("order", [torch.inf, -torch.inf])
def test_an_infinite_norm_gives_its_gradient_to_a_nan(order):
    x = tensor([[1, torch.nan, -3], [2, -2, 1], [-torch.inf, 0, 1]], torch.float64)
    check_gradients(lambda x: torch.linalg.vector_norm(x, order, 1), x.requires_grad_())


def test_clamps_at_their_bounds():
    def function(x):
        return x.clamp(-1, 2), x.clamp(max=1) * 2, x.clamp_min(0) * 4, x.clamp(1, 1) * 8

    check_gradients(
        function, tensor([-2, -1, 0, 0.5, 1, 2, torch.nan], torch.float64).requires_grad_()
    )


@pytest.mark.parametrize("dtype", CASES["hardshrink"][0], ids=str)
def test_hardshrink_at_its_bound(dtype):
    """16 bits round 0.3 up. The tensor is short, since eager's CPU vectors give NaN no gradient."""

    def script(function):
        x = tensor([0.3, -0.3, 0.31, 0, torch.inf, -torch.inf, torch.nan], dtype).requires_grad_()
        results = function(x)
        gradients = [
            torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True) for y in results
        ]
        return [(y[:-1], y[-1].isnan()) for y in results], [g[:compared] for (g,) in gradients]

    nan = tensor([torch.nan]).requires_grad_()  # later releases give it no gradient
    compared = None if torch.autograd.grad(F.hardshrink(nan), nan)[0] else -1
    same_as_eager(script, lambda x: (F.hardshrink(x, 0.3), F.hardshrink(x, -1)))


def test_saturated_and_infinite_arguments():
    functions = [torch.sigmoid, F.silu, F.softplus, F.elu, F.relu, torch.tanh, F.hardtanh, F.mish]
    x = tensor([-800.0, -100, 0, 100, 800], torch.float64).requires_grad_()
    masked = tensor(
        [[0.0, -torch.inf, 1], [2, -torch.inf, -torch.inf]], torch.float64
    ).requires_grad_()

    def function(xs, a, b, c):
        rows = a.softmax(1), b.logsumexp(1), F.cross_entropy(c, tensor([2, 0]))
        return [f(x) for f, x in zip(functions, xs, strict=True)], rows

    check_gradients(function, [copies(x) for _ in functions], *(copies(masked) for _ in range(3)))


@pytest.mark.parametrize("shape", [(0,), (), (3, 0, 2)], ids=str)
def test_empty_and_scalar_tensors(shape):
    check_gradients(
        lambda x: (x.exp() + 1, x.sum(), x.softmax(-1), torch.stack([x, x])), leaf(*shape)
    )


@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"]
)
def test_batch_norm_over_long_rows_far_from_zero(layout):
    x = (rand(12, 4, 64, 64) + 100).contiguous(memory_format=layout).requires_grad_()
    weight, mean, variance = leaf(4, dtype=torch.float32), rand(4), rand(4).abs()
    check_gradients(
        lambda x, w, m, v: F.batch_norm(x, m, v, w, training=True), x, weight, mean, variance
    )


def test_products_are_padded(graphs, daemon):
    def function(x, weight, bias, down):
        return F.linear(x, weight, bias).relu() @ down

    shapes = (256, 259), (261, 259), (261,), (261, 256)
    check_gradients(function, *(leaf(*shape, dtype=torch.bfloat16) for shape in shapes))
    plan = daemon.run("gcd-stat", "show", graphs[0][1]["key"])
    products = [line for line in plan.splitlines() if line.startswith("matmul")]
    assert len(products) == 6 and not any("259" in line or "261" in line for line in products)


@pytest.mark.parametrize("first", [0, 1])
def test_attention_whose_mask_hides_whole_rows(first, graphs, daemon):
    def function(q):
        mask = (torch.arange(64, device=q.device)[:, None] >= first).expand(2, 1, 64, 64)
        return F.scaled_dot_product_attention(q, q * 0.5, q, mask)

    q = leaf(2, 4, 64, 32, dtype=torch.bfloat16)
    check_gradients(function, q)
    assert launched(graphs, daemon).count("flash") == 3 and not graphs[0][1]["products"]


def test_a_filled_index_that_repeats_counts_once():
    check_gradients(lambda x, value: x.index_fill(1, tensor([1, 3, 1]), value), leaf(4, 5), leaf())


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("correction", [3, 5])
def test_a_variance_with_no_freedom_left(correction):
    def function(*xs):
        over = [{}, {"dim": 0}] * 2
        ops = [torch.var] * 2 + [torch.std] * 2
        return [op(x, correction=correction, **d) for op, x, d in zip(ops, xs, over, strict=True)]

    values = [tensor([0.0, 2.0, 4.0], torch.float64).requires_grad_() for _ in range(4)]
    check_gradients(function, *values)


@pytest.mark.parametrize(
    "op", [F.conv1d, lambda x, w: x.cummin(0).values * w[0]], ids=["library", "opaque"]
)
def test_each_copy_in_a_broadcast_input_has_its_own_gradient(op):
    def function(x, w):
        return op(x, w)

    x = rand(1, 3, 5, dtype=torch.float64).expand(4, -1, -1).requires_grad_()
    compare_gradients(whole(function), function, x, leaf(2, 3, 5))
