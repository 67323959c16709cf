"""Users' Triton kernels. Without a GPU, Triton's interpreter runs them."""

import inspect
import itertools
import re
import threading

import pytest
import torch
import torch_gcd
from support.checks import DEVICE, Counting, check, compare, leaf, rand
from support.cudagraphs import WARNINGS_FAIL, graphed
from support.fresh import write_program
from support.gradients import compare_gradients, whole
from torch.utils.checkpoint import checkpoint
from torch_gcd import GcdError, GcdWarning
from torch_gcd._private.cuda import delaying_synchronize

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from support import triton_kernels  # noqa: E402
from support.triton_kernels import Gate, Triple, add_rows_, axpy, axpy_op, double_op_  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

either_sizes = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    triton_kernels.interpret(monkeypatch.setattr)


def matrix(rows=6, columns=8):
    return rand(rows, columns, dtype=torch.float64)


def launches_in(graphs):
    return sum(source.count("opaque gcd.triton(") for source, _ in graphs)


def in_a_view(x, y):
    z = x.exp()
    before = z.sum(0)
    add_rows_(z[1:, 1::2], y[1:, ::2])
    return before, z, z[2]


def in_two_views(x, y):
    z = x * y
    return add_rows_(z[:, :3], z[:, 3:6]).sin(), z


def past_the_view(x, y):
    """The kernel is given one element, and goes on through the storage."""
    z = x * 3
    triton_kernels.axpy_kernel[(1,)](y[0, 1:2], y, z[1, 1:2], 2, 11, BLOCK=16)
    return z


def in_a_product(x, y):
    z = x @ y.t()
    return add_rows_(z, x[:, :6]).cos()


def in_a_product_that_is_read(x, y):
    z = x @ y.t()
    old = z * 2
    return add_rows_(z, x[:, :6]) + old


def in_halves(x, y):
    out = torch.empty_like(x)
    axpy(2, x[:3], y[:3], out[:3])
    axpy(3, x[3:], y[3:], out[3:])
    return out


def between_writes(x, y):
    out = axpy(2, x, y)
    first = out + 1
    return first, axpy(3, out, out, out).mul_(2), axpy(4, out, y)


def in_part_of_a_filled_tensor(x, y):
    out = torch.empty_like(x).zero_()
    axpy(2, x[1], y[1], out[1])
    return out


CASES = {
    "fresh": lambda x, y: axpy(2, x.sin(), y).cos(),
    "twice": lambda x, y: (axpy(2, x, y), axpy(2, x, y)),
    "input": lambda x, y: (x + 1, add_rows_(x, y), x * 2),
    "part of an input": lambda x, y: add_rows_(x[::2, 1:], y[:3, 1:]).sum(),
    "a clone of the input": lambda x, y: add_rows_(x[1:], x.clone()[:-1]),
    "a clone of a product": lambda x, y: add_rows_((z := x @ y.t())[1:], z.clone()[:-1]),
    "transposed": lambda x, y: add_rows_(x.t().sin(), y.t()),
    "expanded": lambda x, y: add_rows_(x + 1, y[0].exp().expand_as(x)),
    "unaligned": lambda x, y: axpy(2, x.view(-1)[1:], y.view(-1)[:-1]),
    "custom op": lambda x, y: axpy_op(2.0, x, y) + 1,
    "custom op in place": lambda x, y: (x + 1, double_op_(x), x + y),
    **{
        f.__name__: f
        for f in (
            in_a_view,
            in_two_views,
            past_the_view,
            in_a_product,
            in_a_product_that_is_read,
            in_halves,
            between_writes,
            in_part_of_a_filled_tensor,
        )
    },
}


@either_sizes
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_sees_and_changes_what_it_does_in_eager(name, dynamic, graphs):
    counts = Counting()
    check(CASES[name], matrix(), matrix(), opaque=None, dynamic=dynamic)
    assert counts["opaque_steps"] == launches_in(graphs) > 0


@pytest.mark.parametrize("then", [lambda x: x, lambda x: x.mul_(2)], ids=["last", "not last"])
def test_an_input_with_gaps_keeps_its_strides(then):
    check(lambda x, y: then(add_rows_(x.add_(1), y)), matrix(6, 20)[:, 1:17:2], matrix(), opaque=1)


@pytest.mark.parametrize(
    ("function", "kernels"),
    [(lambda x, y: axpy(2, x, y), 0), (add_rows_, 0), (in_halves, 0), (in_a_product, 1)],
)
def test_a_kernel_writes_in_place(function, kernels, graphs):
    check(function, matrix(), matrix(), opaque=None)
    assert graphs[0][1]["kernels"] == kernels


@torch.no_grad()
def test_one_compile_serves_all_sizes():
    def f(x, y):
        return add_rows_(axpy(x.shape[0] + 1, x, y)[1:], y[1:])

    counts, compiled = Counting(), whole(f, dynamic=True)
    for shape in [(6, 8), (3, 5), (9, 31)]:
        compare(compiled, f, matrix(*shape), matrix(*shape))
    assert counts["direct"] == 1


def test_a_write_to_elements_that_share_memory_is_refused():
    with pytest.raises(Exception, match="elements share memory"):
        whole(add_rows_)(matrix(1, 8).expand(6, 8), matrix())


def test_inputs_that_overlap_are_refused():
    x = matrix()
    with pytest.raises(GcdError, match="overlap"):
        whole(add_rows_)(x[:, :4], x[:, 2:6])


def test_a_kernel_after_a_cut():
    def f(x, y):
        rows = x[y[:, 0] > y[0, 0] - 9].exp()
        return axpy(2, rows, rows).sum(0)

    check(f, matrix(), matrix(), opaque=None)


@triton.jit
def copy_block_kernel(source, target):
    target.store([0, 0], source.load([0, 0]) * 2)


def test_tensor_descriptors():
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("descriptors need sm_90")

    def f(x):
        out = torch.zeros_like(x)
        copy_block_kernel[(1,)](*[TensorDescriptor.from_tensor(t, [8, 16]) for t in (x + 1, out)])
        return out

    with torch.no_grad():
        x = rand(16, 32)
        torch.testing.assert_close(whole(f)(x), f(x))


# Gradients


def gated(x, y):
    return Gate.apply(x * 2, x + y).sin()


class Skewed(torch.autograd.Function):
    """Backward tells its kernel the strides of the incoming gradient."""

    forward = staticmethod(lambda ctx, x: (2 * x).t())
    backward = staticmethod(lambda ctx, g: add_rows_(g.new_zeros(g.shape), g).t())


def with_a_hidden_write(x, y):
    """Autograd knows nothing of the kernel, so y gets no gradient through it."""
    return add_rows_(x * 2, y) * y


GRADIENTS = {
    "saved tensors as scratch": gated,
    "twice": lambda x, y: gated(gated(x, y), y),
    "in place": lambda x, y: Triple.apply(x * y).sin(),
    "in a product": lambda x, y: Triple.apply(x @ y.t()).sin(),
    "a transposed result": lambda x, y: Skewed.apply(x * y).exp(),
    "hidden write": with_a_hidden_write,
    "custom op": lambda x, y: axpy_op(2.0, x.cos(), y) * x,
    "checkpoint": lambda x, y: checkpoint(gated, x, y, use_reentrant=False).exp(),
}


@either_sizes
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name, dynamic, graphs):
    counts, f = Counting(), GRADIENTS[name]
    compare_gradients(whole(f, dynamic=dynamic), f, leaf(6, 8), leaf(6, 8))
    assert counts["direct"] == 1 and counts["opaque_steps"] == launches_in(graphs) > 0


def test_backward_spoils_neither_the_tape_nor_the_callers_gradient():
    x, y, incoming = leaf(6, 8), leaf(6, 8), matrix()
    kept, out = incoming.clone(), whole(lambda x, y: Triple.apply(gated(x, y)))(x, y)
    first, second = (torch.autograd.grad(out, (x, y), incoming, retain_graph=True) for _ in "12")
    torch.testing.assert_close((second, incoming), (first, kept), rtol=0, atol=0)


def sharing_scratch(x, y):
    z = x + y
    return Gate.apply(z, y * 2) + Gate.apply(x * 2, z)


@pytest.mark.parametrize("function", [lambda x, y: Gate.apply(x, y * 2), sharing_scratch])
def test_a_write_in_backward_that_others_would_see_leaves_the_route(function):
    with pytest.raises(Exception, match=r"aliasing: .* that others read"):
        whole(function)(leaf(6, 8), leaf(6, 8))


def test_a_write_in_backward_to_an_output_is_warned_of():
    with pytest.warns(GcdWarning, match="may write to an output"):
        whole(lambda x, y: (z := x + y, Gate.apply(z, x * 2)))(leaf(6, 8), leaf(6, 8))


def test_the_debugging_tools_run_kernels(monkeypatch, capsys):
    recorded = torch.compile(gated, backend="gcd_pre_dispatch_eager", fullgraph=True)
    compare_gradients(recorded, gated, leaf(6, 8), leaf(6, 8))
    monkeypatch.setenv("GCD_VERIFY", "1")
    compare_gradients(whole(gated), gated, leaf(6, 8), leaf(6, 8))
    torch_gcd.explain(gated, leaf(6, 8), leaf(6, 8))
    assert "Triton kernel gate_kernel" in capsys.readouterr().out


# Autotuning


def accumulator(trials):
    """out += x. Dynamo makes a new autotuner for one that prunes, without its `restore_value`."""

    def time(run, quantiles):
        trials.append(run())
        return [-len(trials)] * 3

    configs = [triton.Config({"BLOCK": block}) for block in (64, 8)]

    @triton.autotune(configs, key=["n"], do_bench=time)
    @triton.jit
    def kernel(x, out, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(out + at, at < n) + tl.load(x + at, at < n), at < n)

    def f(x, y):
        out, n = y * 2, x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
        return out + 1

    return f


@WARNINGS_FAIL
@either_sizes
@torch.no_grad()
def test_autotuning_leaves_no_trace_and_comes_before_the_capture(dynamic):
    trials, counts = [], Counting()
    compiled = graphed(accumulator(trials), dynamic)
    for shape in [(6, 8), (5, 7)]:
        for _ in range(8):
            x, y = matrix(*shape), matrix(*shape)
            torch.testing.assert_close(compiled(x, y), x + y * 2 + 1)
    assert len(trials) == 4 and counts["cudagraph_replays"] >= 2 and counts["via_aot"] == 0


# CUDA graphs


@WARNINGS_FAIL
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_kernel_is_part_of_the_cuda_graph(name):
    f, counts = CASES[name], Counting()
    compiled = graphed(f)
    for _ in range(5):
        compare(compiled, f, matrix(), matrix())
    assert counts["cudagraph_records"] + counts["cudagraph_replays"] == 4
    assert counts["direct"] == 1


@WARNINGS_FAIL
@pytest.mark.parametrize("name", GRADIENTS)
def test_forward_and_backward_are_a_cuda_graph_each(name):
    f, counts = GRADIENTS[name], Counting()
    compiled = graphed(f)
    for _ in range(6):
        compare_gradients(compiled, f, leaf(6, 8), leaf(6, 8))
    assert counts["cudagraph_records"] + counts["cudagraph_replays"] == 2 * 5
    assert counts["direct"] == 1


@WARNINGS_FAIL
@pytest.mark.parametrize("numbers", [(0.5, 0.25, 2.0), (2, 3, 5)], ids=["float", "int"])
@torch.no_grad()
def test_a_replay_has_no_stale_number(numbers):
    def f(a, x, y):
        return axpy(a, x.sin(), y).cos()

    counts, compiled = Counting(), graphed(f, dynamic=True)
    for a in itertools.islice(itertools.cycle(numbers), 12):
        compare(compiled, f, a, matrix(), matrix())
    assert counts["cudagraph_replays"]


@torch.no_grad()
def test_a_launch_that_fails_raises_its_own_error(monkeypatch):
    def fail(*args, **kwargs):
        raise ZeroDivisionError

    f, x = CASES["fresh"], matrix()
    compiled = graphed(f)
    compiled(x, x + 1)
    with monkeypatch.context() as patch, pytest.raises((ZeroDivisionError, GcdError)):
        patch.setattr(triton.JITFunction, "run", fail)
        compiled(x, x + 1)
    compare(compiled, f, x, x + 1)


def test_a_synchronize_waits_for_the_end_of_a_capture(monkeypatch):
    events = []
    monkeypatch.setattr(torch._C, "_cuda_synchronize", wait := lambda: events.append("waited"))
    with delaying_synchronize():
        (thread := threading.Thread(target=lambda: torch._C._cuda_synchronize())).start()
        thread.join(0.2)
        events.append("captured")
    thread.join()
    assert events == ["captured", "waited"] and torch._C._cuda_synchronize is wait


@pytest.mark.gpu
@WARNINGS_FAIL
@torch.no_grad()
def test_other_threads_may_synchronize_while_kernels_are_captured():
    def chore():
        while not done.wait(0.002):
            torch.cuda.synchronize()
        finished.append(True)

    f, done, finished, counts = CASES["between_writes"], threading.Event(), [], Counting()
    compiled = graphed(f, dynamic=True)
    (thread := threading.Thread(target=chore)).start()
    try:
        for rows, _ in itertools.product(range(9, 40), range(3)):
            compare(compiled, f, matrix(rows), matrix(rows))
    finally:
        done.set()
        thread.join()
    assert finished and counts["cudagraph_records"] and not counts["cudagraph_skips"]


@pytest.mark.gpu
@torch.no_grad()
def test_a_kernel_inside_the_users_own_capture():
    f, x, y, graph = CASES["fresh"], matrix(), matrix(), torch.cuda.CUDAGraph()
    compiled = whole(f)
    compiled(x, y)
    with torch.cuda.graph(graph):
        out = compiled(x, y)
    x.add_(1)
    graph.replay()
    torch.testing.assert_close(out, f(x, y))


# Elsewhere than on the direct route


@either_sizes
@pytest.mark.parametrize("name", ["fresh", "input", "in_a_view", "in_halves", "custom op"])
def test_via_aot(name, dynamic):
    check(CASES[name], matrix(), matrix(), route="aot", opaque=None, dynamic=dynamic)


@pytest.mark.parametrize("name", ["saved tensors as scratch", "custom op"])
def test_gradients_via_aot(name):
    counts, f = Counting(), GRADIENTS[name]
    compare_gradients(whole(f, "aot"), f, leaf(6, 8), leaf(6, 8))
    assert counts["via_aot"] == 1


def test_arguments_that_share_memory_are_refused_via_aot():
    with pytest.raises(Exception, match="shares memory with"):
        whole(in_two_views, "aot")(matrix(), matrix())


PROGRAM = """
import triton_kernels
triton_kernels.interpret()
def f(x):
    return triton_kernels.axpy(2, x, x + 1)
main = lambda c: c(f)(x)
"""


def test_a_frame_with_a_kernel_is_not_saved(run, tmp_path):
    write_program(tmp_path, PROGRAM, triton_kernels=inspect.getsource(triton_kernels))
    first, second = run(), run()
    assert first.result == second.result and second.stats["frames_restored"] == 0
    assert re.search("not saving .*Triton kernel", first.log), first.log


@pytest.mark.parametrize("name", ["fresh", "custom op"])
def test_a_kernel_cannot_be_exported(name, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return CASES[name](x, y)

    with pytest.raises(GcdError, match=r"(?i)triton"):
        torch_gcd.export(Model(), (matrix(), matrix()), tmp_path / "model", targets=["sm_90"])
