"""GCD_VERIFY finds the first wrong value, leaves a way to see it again, and changes nothing."""

import copy
import re
import shlex
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import oracle, suite
from support.checks import DEVICE, rand, sweep
from support.layers import ODD_ONE, Stack, last_line_of
from torch.utils.checkpoint import checkpoint
from torch_gcd import GcdError, GcdWarning
from torch_gcd._record.conventions import clamps_are_strict


@pytest.fixture(autouse=True)
def verifying(monkeypatch, tmp_path, graphs, caplog):
    monkeypatch.setenv("GCD_VERIFY", "1")
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "torch_gcd")
    with warnings.catch_warnings():
        warnings.simplefilter("error", GcdWarning)
        yield
    graphs.clear()


def complaint_of(model, x, **arguments):
    with pytest.raises(GcdError, match="differs from eager") as caught:
        torch.compile(model, backend="gcd", **arguments)(x)
    text = str(caught.value)
    return text, shlex.split(text.rpartition("without the model: ")[2])


def wrong(x):
    return x.atan()


@pytest.mark.parametrize(
    "arguments",
    [{"dynamic": True}, pytest.param({"options": {"route": "aot"}}, marks=pytest.mark.full)],
    ids=["direct", "aot"],
)
def test_a_wrong_value_is_named_and_replayed(planted, daemon, arguments):
    text, command = complaint_of(Stack(wrong), rand(3, 4).t().contiguous().t(), **arguments)
    assert f"value is that of aten.atan (blocks.{ODD_ONE}, {last_line_of(wrong)})" in text
    for site, is_wrong in ((planted, True), (daemon, False)):
        differences = re.findall(r"largest difference: (\S+)", site.run(*command))
        assert (max(map(float, differences)) > 1e-4) == is_wrong


def sorts(x):
    return x.cummin(-1).values.sin().atan()


@pytest.mark.full
def test_a_wrong_gradient_is_named(planted):
    """The cosine's gradient has the only sine."""
    text, command = complaint_of(lambda x: x.atan().cos(), rand(8).requires_grad_())
    assert "the gradient of input 0" in text and "gradient is that of aten.cos" in text
    assert float(re.findall(r"largest difference: (\S+)", planted.run(*command))[-1]) > 1e-2


@pytest.mark.full
def test_a_graph_with_an_opaque_step_is_replayed_by_python(planted, daemon):
    _, command = complaint_of(sorts, rand(8))
    assert command[:3] == ["python", "-m", "torch_gcd.replay"]
    for site, status, words in ((planted, 1, "relative error"), (daemon, 0, "agrees")):
        environment = site.environment(GCD_TARGET="emu")
        ran = subprocess.run(
            [sys.executable, *command[1:]], env=environment, capture_output=True, text=True
        )
        assert ran.returncode == status and words in ran.stdout, ran.stderr


@pytest.mark.parametrize("route", ["direct", "aot"])
def test_verifying_changes_nothing(route, monkeypatch, caplog):
    def step(norm, count, x):
        count += 1
        return (F.dropout(norm(x), 0.5) * torch.rand_like(x)).sum()

    start, runs = (torch.nn.BatchNorm1d(4).to(DEVICE), rand(1), rand(6, 4)), []
    for setting in ("1", "0"):
        monkeypatch.setenv("GCD_VERIFY", setting)
        torch.compiler.reset()
        torch.manual_seed(0)
        norm, *tensors = copy.deepcopy(start)
        compiled = torch.compile(step, backend="gcd", options={"route": route})
        for _ in range(2):
            compiled(norm, *tensors).backward()
        runs.append((norm.state_dict(), norm.weight.grad, tensors, torch.rand(1, device=DEVICE)))
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert caplog.text.count("agrees with eager") == (1 if route == "direct" else 2)


@pytest.mark.parametrize("name", list(sweep([(name,) for name in suite.WORKLOADS], 8)))
def test_a_right_model_raises_no_alarm(name, caplog):
    with suite.miniature(name, DEVICE) as (model, inputs):
        torch.compile(oracle.perturb(model), backend="gcd")(*inputs)
    assert "agrees with eager" in caplog.text


def test_rounding_that_eager_shares_raises_no_alarm(caplog):
    """In float32 it cancels to noise, so only the run in float64 can tell."""
    torch.compile(lambda x: (x - x.mean(1, keepdim=True)).sum(1), backend="gcd")(
        rand(64, 999) + 100
    )
    assert "agrees with eager" in caplog.text


def test_a_gradient_that_is_only_noise_raises_no_alarm(caplog):
    """The norm takes away whatever the bias adds."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    torch.compile(model.to(DEVICE).double(), backend="gcd")(rand(16, 8).double())
    assert "agrees with eager" in caplog.text


def test_a_checkpoint_around_the_first_call_sees_only_that_call(caplog):
    """Nor does it see a user's pass, or the probe of PyTorch that a process makes once."""

    def swap(graph):
        next(iter(graph.find_nodes(op="call_method", target="sin"))).target = "tanh"

    clamps_are_strict.cache_clear()
    compiled = torch.compile(lambda x: x.sin(), backend="gcd", options={"pre_grad_passes": [swap]})
    x = rand(8).requires_grad_()
    checkpoint(compiled, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(x.grad, 1 - x.tanh().square())
    assert "agrees with eager" in caplog.text


def test_equal_elements_may_be_sorted_otherwise_than_in_eager(caplog):
    x = rand(50, 64, dtype=torch.int8).float().requires_grad_()
    torch.compile(lambda x: x.topk(2), backend="gcd")(x)
    assert "agrees with eager" in caplog.text


def test_float8_has_its_gradient_verified(caplog):
    x = rand(8, dtype=torch.float8_e4m3fn).requires_grad_()
    torch.compile(lambda x: (x.float() * 2).to(x.dtype), backend="gcd")(x)
    assert "agrees with eager" in caplog.text
