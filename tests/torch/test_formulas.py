"""The gradients of opaque steps, which are PyTorch's own formulas, on the direct route."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import DEVICE, Counting, leaf, tensor
from support.gradients import compare_gradients, direct, each_way, whole
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("gcd_test::scaled", mutates_args=())
def scaled(x: torch.Tensor, by: torch.Tensor, shift: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x * by + shift, x.argmax(1)


@scaled.register_fake
def _(x, by, shift):
    return torch.empty_like(x), x.new_empty(x.shape[0], dtype=torch.int64)


def _scaled_backward(ctx, g, _):
    x, by = ctx.saved_tensors
    return scaled(g, by, 1.0)[0], (g * x).sum(0), None


scaled.register_autograd(
    _scaled_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2])
)


@torch.library.custom_op("gcd_test::dead_end", mutates_args=())
def dead_end(x: torch.Tensor) -> torch.Tensor:
    return x + 1


dead_end.register_fake(lambda x: torch.empty_like(x))


def written_later(x, w):
    y = x @ w
    z = y.kthvalue(2, keepdim=True).values
    return z * y.mul_(2)


def in_place(x, w):
    y = x @ w
    y[1:].hypot_(w[:2].sin())
    return y


CASES = {
    "saves_its_indices": lambda x, w: (x @ w).cummin(1).values.sin(),
    "saves_its_result": lambda x, w: torch.linalg.inv(x @ x.t() + 3 * torch.eye(3).to(x)) @ x,
    "two_results_together": lambda x, w: torch.matmul(*torch.linalg.qr(x @ w)).sin(),
    "two_results": lambda x, w: torch.linalg.qr(w.t()),
    "one_result_unused": lambda x, w: torch.linalg.eigh(x @ x.t())[0],
    "no_result_used": lambda x, w: (x @ w).cummin(1).indices * (x @ w),
    "two_sources": lambda x, w: torch.cdist(x, w.t(), p=3),
    "one_source_twice": lambda x, w: torch.linalg.cross(y := x[:, :3], y.flip(0)),
    "custom_op": lambda x, w: scaled(x.exp(), w[:, 0], 0.5),
    "through_complex_numbers": lambda x, w: torch.fft.irfft(torch.fft.rfft(x @ w) ** 2),
    "a_complex_view": lambda x, w: (
        torch.view_as_real(torch.view_as_complex((x * 2).view(-1, 2, 2)) * 1j).flatten(1) @ w
    ),
    "a_complex_tensor_used_twice": lambda x, w: (z := torch.fft.fft(x)).abs() + z.real * w[:, 0],
    "written_later": written_later,
    "in_place": in_place,
    "checkpointed": lambda x, w: checkpoint(
        lambda y: (y @ w).logcumsumexp(1).sin(), x, use_reentrant=False
    ),
}


@each_way
@pytest.mark.parametrize("name", CASES)
def test_an_opaque_step_has_pytorchs_gradient(name, how):
    counts, compiled = Counting(), whole(CASES[name], **how)
    compare_gradients(compiled, CASES[name], leaf(3, 4), leaf(4, 5))
    assert counts["opaque_steps"]


def test_one_plan_serves_other_sizes():
    function, counts = CASES["through_complex_numbers"], Counting()
    compiled = torch.compile(function, backend="gcd", dynamic=True, options={"route": "direct"})
    for rows in (3, 6, 7):
        compare_gradients(compiled, function, leaf(rows, 4), leaf(4, 8))
    assert counts["direct"] == 1


@pytest.mark.parametrize("used", [[0], [1], [2]])
def test_a_step_that_no_gradient_reaches_gives_none(used):
    def several(x, y):
        return x.cummin(0).values, torch.fft.rfft(y).abs(), x.sum()

    compare_gradients(direct(several), several, leaf(3, 4), leaf(3, 4), used=used)


def test_a_custom_op_without_a_gradient_is_named():
    with pytest.raises(Exception, match=r"dead_end\.default but no autograd formula"):
        torch.compile(lambda x: dead_end(x) * 2, backend="gcd")(leaf(3))


def test_an_op_that_op_rules_leaves_to_pytorch_keeps_its_gradient():
    def function(x):
        return F.gelu(x).softmax(1)

    options = {"route": "direct", "op_rules": {"aten.gelu": "pytorch"}}
    compare_gradients(torch.compile(function, backend="gcd", options=options), function, leaf(3, 4))


@pytest.mark.parametrize("route", ["direct", "aot"])
@pytest.mark.parametrize("gather", [F.embedding, lambda rows, x: x.sin()[rows]])
def test_deterministic_mode_has_no_atomic_additions(gather, route):
    counts = Counting()
    torch.use_deterministic_algorithms(True)
    try:
        compiled = torch.compile(gather, backend="gcd", options={"route": route})
        compare_gradients(compiled, gather, tensor([1, 3, 1]), leaf(4, 8))
    finally:
        torch.use_deterministic_algorithms(False)
    assert counts["opaque_steps"] == 1


def values_and_vectors(x):
    values, vectors = torch.linalg.eigh(x * 2)
    return values.sin(), vectors * 2


def vectors_without_gradient(x):
    values, vectors = torch.linalg.eigh(x * 2)
    return values.sin() * vectors.detach().abs().sum() + vectors.argmax(), x.cos()


@pytest.mark.parametrize("function", [values_and_vectors, vectors_without_gradient])
def test_a_result_that_no_gradient_reaches_gets_no_zeros(function):
    """With equal eigenvalues, zeros for the vectors would become NaNs."""
    x = torch.eye(3, dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert compare_gradients(direct(function), function, x, used=[0])[-1].isfinite().all()


@torch.library.custom_op("gcd_test::head", mutates_args=())
def head(x: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    return x * (torch.arange(len(x), device=x.device) < end)


head.register_fake(lambda x, end: torch.empty_like(x))
head.register_autograd(
    lambda ctx, g: (torch.stack([part * (i < ctx.end.item()) for i, part in enumerate(g)]), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "end", inputs[1]),
)


def test_a_gradient_that_reads_values_cuts_the_graph():
    def function(x, end):
        return head(x.sin(), end) + 1

    compiled, counts = torch.compile(function, backend="gcd"), Counting()
    for end in (1, 3):
        compare_gradients(compiled, function, leaf(4), tensor(end))
    assert counts["direct"] == 1 and counts["via_aot"] == 0
