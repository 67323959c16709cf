"""The bisector names exactly the application in which a fault has been planted."""

import itertools
import math
import operator
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch_gcd
from support.checks import rand
from support.layers import DEPTH, ODD_ONE, Stack, last_line_of
from torch_gcd._record.dispatcher import Dispatcher
from torch_gcd._run.compiled import CompiledGraph

FULL = {"marks": pytest.mark.full}
ODD_BLOCK = f"blocks.{ODD_ONE}"


def agrees(model, x, calls=1, **options):
    def is_well():
        compiled = torch.compile(model, backend="gcd", options=options)
        return all(torch.allclose(compiled(x), model(x), atol=1e-5) for _ in range(calls))

    return is_well


def assert_logarithmic(finding, progress):
    """Beside the halving there are three first runs, two for the layer, at most eight for the
    subsystem, and four to confirm."""
    applications = int(progress.rsplit(" of ", 1)[1].split()[0])
    assert finding.runs == progress.count("gcd-bisect: run ")
    assert finding.runs <= 17 + math.ceil(math.log2(applications))
    return applications


def wrongly_lowered(x):
    return x.atan()


def wrongly_merged(x):
    return x.erf() + x.erf()


def wrongly_differentiated(x):
    return x.asinh()


def wrongly_split(x):
    return x + x.repeat(1 << 15, 1).amax()


def wrongly_fused(x):
    return x.expm1()


@pytest.mark.parametrize(
    ("extra", "subsystem", "name", "op"),
    [
        pytest.param(wrongly_lowered, "lowerings", "lower", "aten.atan", **FULL),
        (wrongly_merged, "pre-grad passes", "cse", "aten.erf"),
        pytest.param(wrongly_differentiated, "gradients", "", "aten.asinh", **FULL),
        pytest.param(wrongly_split, "post-grad passes", "split_reductions", "aten.amax", **FULL),
        pytest.param(wrongly_fused, "fusion", "inline", "aten.expm1", **FULL),
    ],
)
def test_a_fault_in_the_daemon(planted, extra, subsystem, name, op, capsys, graphs):
    entries = planted.stats("list")
    finding = torch_gcd.bisect(agrees(Stack(extra), rand(2, 4)))
    assert (finding.verdict, finding.layer, finding.subsystem) == ("found", "gcd", subsystem)
    assert (finding.name, finding.op, finding.module) == (name, op, ODD_BLOCK)
    assert finding.line == last_line_of(extra)
    assert finding.graph.startswith("forward (layers.py:")
    applications = assert_logarithmic(finding, capsys.readouterr().err)
    assert applications >= DEPTH or "passes" in subsystem
    assert planted.stats("list") == entries and "GCD_BISECT_TRIAL" not in os.environ
    graphs.clear()


def harmless(graph):
    for node in graph.find_nodes(op="call_function", target=operator.mul):
        node.args = node.args[::-1]


def len_of(graph):
    return len(graph.nodes)


def swap_tanh(graph):
    for node in graph.find_nodes(op="call_method", target="tanh"):
        node.target = "sigmoid"


def squash(x):
    return x.tanh()


@pytest.mark.full
def test_a_fault_in_a_users_pass(capsys):
    passes = [harmless] + [len_of] * 19 + [swap_tanh] + [len_of] * 11
    finding = torch_gcd.bisect(agrees(Stack(squash), rand(2, 4), pre_grad_passes=passes))
    assert (finding.subsystem, finding.name) == ("pre-grad passes", "swap_tanh")
    assert (finding.module, finding.line) == (ODD_BLOCK, last_line_of(squash))
    assert assert_logarithmic(finding, capsys.readouterr().err) == len(passes)


def in_three_graphs(x):
    x = x.neg()
    torch._dynamo.graph_break()
    x = x.neg()[1:]
    torch._dynamo.graph_break()
    return x.neg()[1:]


@pytest.mark.full
def test_a_fault_in_cuda_graphs(monkeypatch):
    call = CompiledGraph.__call__

    def spoil_replays(graph, args):
        replays = torch_gcd.stats()["cudagraph_replays"]
        made = call(graph, args)
        if torch_gcd.stats()["cudagraph_replays"] > replays and "slice" in graph.source:
            made[0] += args[0].numel() == 8
        return made

    monkeypatch.setattr(CompiledGraph, "__call__", spoil_replays)
    finding = torch_gcd.bisect(agrees(in_three_graphs, rand(8), calls=6, cudagraphs=True))
    assert finding.subsystem == "CUDA graphs"
    assert finding.line == f"{__file__}:{in_three_graphs.__code__.co_firstlineno + 3}"


def test_a_fault_in_the_recorder(monkeypatch):
    restate = Dispatcher.restate

    def mistake(recorder, op, args, kwargs):
        wrong = torch.ops.aten.abs.default if op is torch.ops.aten.neg.default else op
        return restate(recorder, wrong, args, kwargs)

    monkeypatch.setattr(Dispatcher, "restate", mistake)
    finding = torch_gcd.bisect(agrees(lambda x: x.neg(), rand(8).abs()))
    assert (finding.verdict, finding.layer) == ("found", "recorder")


def test_a_fault_in_dynamo():
    finding = torch_gcd.bisect(agrees(lambda x: x + torch.compiler.is_compiling(), rand(8)))
    assert (finding.verdict, finding.layer) == ("found", "Dynamo")


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ([True], "always passes"),
        ([False], "always fails"),
        ([False, True], "flaky"),
        ([False] * 3 + [True] * 3, "flaky"),
    ],
)
def test_a_test_that_cannot_be_bisected(outcomes, verdict):
    turns = itertools.cycle(outcomes)
    finding = torch_gcd.bisect(lambda: next(turns))
    assert finding.verdict == verdict and verdict in str(finding)


def test_an_exception_is_a_failure_and_no_answer_is_a_mistake():
    assert torch_gcd.bisect(lambda: 1 / 0).verdict == "always fails"
    with pytest.raises(TypeError, match="True or False"):
        torch_gcd.bisect(lambda: None)


def gcd_bisect(*command):
    return subprocess.run(
        [shutil.which("gcd-bisect"), "--", *command], capture_output=True, text=True
    )


def test_the_command_says_when_there_is_nothing_to_find():
    for command, words in (
        ("true", "always passes"),
        ("false", "always fails"),
        ("nil", "no program"),
    ):
        ran = gcd_bisect(command)
        assert ran.returncode == 1 and words in ran.stdout + ran.stderr


SCRIPT = """import sys, torch
x = torch.linspace(0, 1, 8, device="cuda" if torch.cuda.is_available() else "cpu")
def model(x):
    return x.sin().neg().expm1().neg()
sys.exit(not torch.allclose(torch.compile(model, backend="gcd")(x), model(x)))
"""


@pytest.mark.full
def test_the_command_bisects_a_script(planted, tmp_path):
    (script := tmp_path / "check.py").write_text(SCRIPT)
    ran = gcd_bisect(sys.executable, script)
    found = dict(line.split(maxsplit=1) for line in ran.stdout.splitlines()[1:])
    assert (ran.returncode, found["subsystem"], found["op"]) == (0, "fusion", "aten.expm1")
    assert found["line"] == f"{script}:4"
    assert "run 4, with Dynamo alone: passes" in ran.stderr
