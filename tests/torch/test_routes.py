"""Which way a graph takes, opaque steps, and what the user is told."""

import gc
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_gcd
from support.checks import DEVICE, Counting, check, compare, rand, tensor
from support.gradients import check_gradients
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("gcd_test::halves", mutates_args=())
def halves(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    if scale < 0:
        raise ValueError("the scale is negative")
    # Not the strides that the fake below promises.
    return (x * scale).t().contiguous().t(), x / 2


@halves.register_fake
def _(x, scale):
    return torch.empty_like(x), torch.empty_like(x)


@torch.library.custom_op("gcd_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x += 1


def write_by_index(x):
    y = x * 2
    y[1:].put_(tensor([0, 9, 0]), x[0, :3], accumulate=True)
    return y + 1


def bump_a_view(x):
    before = x.sum()
    bump(x[1])
    return before, x.sum()


OPAQUE = {
    "several_results": (1, lambda x: [part * 2 for part in (x + 1).cummin(1)]),
    "first_result_only": (1, lambda x: x.t().kthvalue(2)[0].exp()),
    "custom_op": (1, lambda x: [half + 1 for half in halves(x - 1, 3.0)]),
    "in_place": (1, write_by_index),
    "custom_op_in_place": (1, bump_a_view),
    "complex_numbers": (2, lambda x: torch.fft.rfft(x * 2).abs() + 1),
    "another_dtype": (1, lambda x: (x * 2).view(torch.int32) >> 4),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_opaque_step(name):
    steps, function = OPAQUE[name]
    check(function, rand(5, 8), opaque=steps, strides=name != "custom_op")


@pytest.mark.parametrize("name", OPAQUE)
def test_opaque_step_through_aot(name):
    check(OPAQUE[name][1], rand(5, 8), route="aot", opaque=None, strides=name != "custom_op")


def test_random_numbers_come_from_pytorchs_generator():
    def function(x):
        return x.sigmoid().bernoulli() + torch.randn_like(x)

    x, results = rand(64), []
    for callee in (torch.compile(function, backend="gcd"), function):
        torch.manual_seed(1)
        results.append(callee(x))
    assert torch.equal(*results)


def test_an_opaque_op_raises_its_own_exception():
    with pytest.raises(ValueError, match="the scale is negative"):
        torch.compile(lambda x: halves(x + 1, -1.0), backend="gcd")(rand(2, 2))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a device-side assertion would end the process")
@pytest.mark.parametrize("index", [4, -1, 2**40])
def test_index_out_of_bounds(index):
    with pytest.raises(torch_gcd.GcdError, match=r"aten\.embedding.*out of bounds"):
        torch.compile(F.embedding, backend="gcd")(tensor([1, index]), rand(4, 8))


DEPARTURES = {
    "higher_order_op": lambda x: torch.while_loop(
        lambda y: y.abs().sum() < 99, lambda y: (y * 2,), (x,)
    ),
    "python_call": lambda x: torch.vmap(torch.dot)(x, x) + 1,
    "data_dependent": lambda x: checkpoint(lambda y: y[y > 0].sum() + y, x, use_reentrant=False),
    "aliasing": lambda x: torch.view_as_real(torch.view_as_complex(x.view(5, 4, 2)).mul_(1j)) + 1,
}


@pytest.mark.parametrize("reason", DEPARTURES)
def test_departure_is_right_and_counted(reason, daemon):
    counts, before = Counting(), daemon.stats()["via_aot"][reason]
    check(DEPARTURES[reason], rand(5, 8), route="auto", opaque=None)
    assert (counts["direct"], counts["via_aot"]) == (0, 1)
    assert daemon.stats()["via_aot"][reason] > before
    with pytest.raises(Exception, match=f"cannot take the direct route: {reason}"):
        check(DEPARTURES[reason], rand(5, 8))


def test_grad_mode_inside_a_graph():
    weight = rand(8).requires_grad_()

    def function(x):
        with torch.no_grad():
            y = x * weight
        torch.set_grad_enabled(False)
        return y + weight, weight.detach()

    counts = Counting()
    with torch.enable_grad():
        results = torch.compile(function, backend="gcd")(rand(8))
        assert not torch.is_grad_enabled()
    assert not any(result.requires_grad for result in results)
    assert counts["direct"] == 1


def test_inference_mode():
    def function(x):
        return x.add_(1)[1:], x.cummin(-1)[0] * 2

    counts = Counting()
    with torch.inference_mode():
        compare(torch.compile(function, backend="gcd"), function, rand(4, 8))
    assert counts["direct"] == 1


def test_autocast_regions():
    def function(x, image, kernel):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            low = torch.einsum("ij,kj->ik", x, x)
            with torch.autocast(DEVICE.type, enabled=False):
                return low, x @ x.t(), F.conv2d(image, kernel)

    args = rand(8, 16), rand(1, 2, 6, 6), rand(3, 2, 3, 3)
    check(function, *args, route="auto")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check(function, *args, route="auto")


def test_changing_numbers():
    def function(x, count, scale):
        return x[:count] * scale + count, x.shape[0] * 2, x / x.shape[0] ** 0.5

    compiled = torch.compile(function, backend="gcd")
    for size, count, scale in [(8, 3, 0.5), (9, 4, 1.5), (12, 7, -2.0), (20, 2, 4.0)]:
        compare(compiled, function, rand(size, 4), count, scale)


def test_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        check(lambda x: (x / 3, x > 16777216.5, torch.ones(2, device=x.device)), tensor([16777217]))
    finally:
        torch.set_default_dtype(torch.float32)


def test_names_do_not_change_the_key(graphs):
    def first(x):
        return x.sin() * x.shape[0]

    def second(other_name):
        return other_name.sin() * other_name.shape[0]

    for function in (first, second):
        check(function, rand(7), dynamic=True)
    assert graphs[0][1]["key"] == graphs[1][1]["key"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "fastest"}, "unknown mode 'fastest'; known: 'default'"),
        ({"options": {"rout": "aot"}}, "unknown option 'rout'; known: 'route'"),
        ({"options": {"route": "best"}}, "unknown route 'best'; known: 'auto', 'direct', 'aot'"),
    ],
)
def test_unknown_settings_list_the_known(arguments, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="gcd", **arguments)(rand(3))


def test_without_a_daemon_a_job_runs_uncompiled_with_one_warning(monkeypatch, tmp_path):
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    monkeypatch.setenv("GCD_SOCKET", str(tmp_path / "missing" / "gcd.sock"))
    with pytest.raises(Exception, match=r"cannot start .*gcdd.*No such file"):
        torch.compile(function, backend="gcd")(rand(3))
    monkeypatch.delenv("GCD_STRICT")
    counts = Counting()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare(torch.compile(function, backend="gcd"), function, rand(3))
    assert [w.category for w in caught].count(torch_gcd.GcdWarning) == 1
    assert counts["fallbacks"] == 2


def test_cpu_graphs_run_uncompiled(monkeypatch):
    monkeypatch.delenv("GCD_TARGET")
    monkeypatch.delenv("GCD_STRICT")
    counts = Counting()
    compare(torch.compile(torch.sin, backend="gcd"), torch.sin, torch.randn(3))
    assert (counts["fallbacks"], counts["direct"]) == (1, 0)


@pytest.mark.gpu
def test_graph_that_mixes_cpu_and_gpu():
    check(
        lambda x, y: (x * y.sum().cuda() + y[0], x.cpu() + 1), rand(4), torch.randn(4), opaque=None
    )


@pytest.mark.gpu
def test_runs_on_the_current_stream_of_any_thread():
    from concurrent.futures import ThreadPoolExecutor

    compiled = torch.compile(lambda x: (x @ x).relu(), backend="gcd")
    compiled(rand(512, 512))

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            return compiled(torch.full((512, 512), value, device="cuda")).mean().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1.0, 2.0, 3.0, 4.0])) == [512, 2048, 4608, 8192]


def attend_twice(q, mask):
    causal = F.scaled_dot_product_attention(q, q * 0.5, q + 1, is_causal=True)
    return causal, F.scaled_dot_product_attention(q, q * 0.25, causal, mask)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"]
)
def test_each_attention_kernel(backend):
    kernels = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel(
        [getattr(kernels, backend), kernels.MATH], set_priority=True
    ):
        q = rand(2, 64, 4, 32, dtype=torch.bfloat16).transpose(1, 2)
        check(lambda q: F.scaled_dot_product_attention(q, q * 2, q, is_causal=True) + 1, q)
        check_gradients(attend_twice, q.requires_grad_(), rand(2, 1, 64, 64) > -1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_products_of_awkward_shapes(dtype):
    def function(a, b, bias):
        operands = [
            (a[:m, 1 : k + 1], b[:k, :n]) for m in (1, 7) for k in (2, 16, 33) for n in (1, 5, 64)
        ]
        batched = a[:6, :8].view(3, 2, 8) @ b[:8, :5].expand(3, 8, 5)
        return batched, [
            (x @ y, y.t() @ x.t(), torch.addmm(bias[1 : y.shape[1] + 1], x, y)) for x, y in operands
        ]

    check(function, rand(7, 40, dtype=dtype), rand(40, 64, dtype=dtype), rand(65, dtype=dtype))


def test_a_call_keeps_no_tensor():
    x = rand(8, 8)
    outputs = torch.compile(lambda x: (x + 1, x.cummin(-1).values * 2), backend="gcd")(x)
    storages = [StorageWeakRef(t.untyped_storage()) for t in (x, *outputs)]
    del x, outputs
    gc.collect()
    assert all(storage.expired() for storage in storages)


def test_unique_of_nothing():
    def function(x):
        return torch.unique(x, dim=1, return_inverse=True), x.unique_consecutive(True, dim=1)

    check(function, rand(5, 0, 5), opaque=None)


def test_a_question_about_the_gpu_is_a_constant():
    def function(x):
        if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] >= 8:
            x = x.cos()
        return x.sin() if torch._C._get_flash_sdp_enabled() else x

    check_gradients(function, rand(4, 4).requires_grad_())


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize("route", ["direct", "aot"])
def test_a_kernel_that_is_registered_over_an_op_is_warned_of(route):
    op, x = {"direct": torch.cosh, "aot": torch.sinh}[route], rand(4)
    name = f"aten.{op.__name__}.default"

    def run(**options):
        return torch.compile(lambda x: op(x), backend="gcd", options={"route": route} | options)(x)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op.__name__, lambda x: x * 2, DEVICE.type.upper())
        with pytest.warns(torch_gcd.GcdWarning, match=f"{name} is compiled by its stock"):
            run()
        assert torch.equal(run(op_rules={name: "pytorch"}), x * 2)


def test_a_numpy_bound_of_a_slice_is_named_as_the_cause(monkeypatch):
    monkeypatch.delenv("GCD_STRICT")
    x, head = rand(8, 4), torch.compile(lambda x, n: x[:n] * 2, backend="gcd")
    with pytest.warns(torch_gcd.GcdWarning, match="NumPy number(?s:.*)test_routes.py"):
        assert torch.equal(head(x, np.int64(3)), x[:3] * 2)
    assert torch.equal(head(x, np.int64(5)), x[:5] * 2)
