"""Users' own passes, GCD_DUMP, GCD_CACHE and explain()."""

import operator
import re

import pytest
import torch
import torch_gcd
from support.checks import Counting, rand
from support.layers import ODD_ONE, Stack


def double_sines(graph):
    for node in graph.find_nodes(op="call_method", target="sin"):
        with graph.inserting_after(node):
            wide = graph.call_method("double", (node,))
        with graph.inserting_after(wide):
            twice = graph.call_function(operator.mul, (wide, 2))
        node.replace_all_uses_with(twice, lambda user, wide=wide: user is not wide)


def with_passes(function, *passes, dynamic=False, **options):
    options["pre_grad_passes"] = passes
    return torch.compile(function, backend="gcd", dynamic=dynamic, options=options)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("route", ["direct", "aot"])
def test_a_users_pass_edits_the_graph(route, dynamic):
    def function(x, total):
        total += x.detach().sum()
        return x.sin() + 1

    counts, x, total = Counting(), rand(8).requires_grad_(), rand(1) * 0
    y = with_passes(function, double_sines, route=route, dynamic=dynamic)(x, total)
    y.sum().backward()
    torch.testing.assert_close(
        (y, x.grad), (x.sin().double() * 2 + 1, x.cos() * 2), atol=1e-6, rtol=0
    )
    torch.testing.assert_close(total[0], x.sum())
    assert counts["passes_seconds"] > 0


def test_a_pass_that_fails_is_named_even_without_strict(monkeypatch):
    def broken(graph):
        next(iter(graph.find_nodes(op="call_method", target="sin"))).target = "sine"

    monkeypatch.delenv("GCD_STRICT")
    with pytest.raises(Exception, match=r"pre-grad pass broken failed: .*sine"):
        with_passes(lambda x: x.sin(), broken)(rand(8))
    with pytest.raises(Exception, match="must be a list of functions"):
        with_passes(lambda x: x.cos(), "broken")(rand(8))


@pytest.mark.parametrize("route", ["direct", "aot"])
def test_a_dump_is_the_same_on_a_hit(route, tmp_path, monkeypatch):
    model, x, dumps = Stack(None), rand(3 if route == "aot" else 5, 4), []
    for outcome in ("misses", "hits"):
        monkeypatch.setenv("GCD_DUMP", str(root := tmp_path / outcome / "deeper"))
        torch.compiler.reset()
        counts = Counting()
        with_passes(model, double_sines, route=route)(x)
        assert counts[outcome]
        dumps.append({str(f.relative_to(root)): f.read_text() for f in root.glob("*/*")})
    assert dumps[0] == dumps[1]
    files = {name.partition("/")[2]: text for name, text in dumps[0].items()}
    assert "double" in files["00-1-double_sines.py"] and "double" not in files["00-0-dynamo.py"]
    assert {"graph.gcd", "01-lower.txt", "02-fold.txt", "plan.txt", "fusion.dot"} < set(files)
    assert "KERNEL" in files["kernel-0.cu"] and f"blocks.{ODD_ONE}" in files["calls.txt"]


def test_the_cache_can_be_required_even_without_strict(monkeypatch):
    def call():
        torch.compiler.reset()
        return torch.compile(lambda x: x * 271.828, backend="gcd", options={"wait": False})(rand(8))

    monkeypatch.delenv("GCD_STRICT")
    for setting in ("require", "off", "require"):
        monkeypatch.setenv("GCD_CACHE", setting)
        if setting == "off":
            call()
        else:
            with pytest.raises(
                Exception, match=r"GCD_CACHE is 'require', and graph \w+ is not cached"
            ):
                call()
    monkeypatch.delenv("GCD_CACHE")
    torch.compile(lambda x: x * 271.828, backend="gcd")(rand(8))
    monkeypatch.setenv("GCD_CACHE", "require")
    counts = Counting()
    call()
    assert counts["hits"] == 1
    compiled = torch.compile(lambda x: x * 271.828, backend="gcd")
    compiled(rand(8))
    with pytest.raises(torch_gcd.GcdError, match="is not cached"):
        compiled(rand(9)[1:])


def running_maxima(x):
    return x.softmax(0).softmax(1) + x.cummin(-1).indices


def test_explain(capsys):
    torch_gcd.explain(with_passes(Stack(running_maxima), double_sines), rand(32, 4))
    told = capsys.readouterr().out
    assert "route: direct" in told and "\n    backward\n" in told
    assert re.search(r"1  \w+_sin\w* +\[.*blocks\.0, ", told)
    assert re.search(r"not fused\n.*: it.*", told)
    assert re.search(rf"not compiled\n.*aten\.cummin.*no rule.*\[blocks\.{ODD_ONE}\]", told)
    assert re.search(r"double_sines=\d.*lower=\d", told)
    assert re.search(r"\d  waiting for the daemon", told)


def test_explain_says_why_a_graph_left_the_direct_route(capsys):
    torch_gcd.explain(lambda x, by: torch.vmap(torch.sin)(x) * by, rand(8).requires_grad_(), by=2)
    told = capsys.readouterr().out
    assert re.search(r"route: via AOTAutograd \(python_call: ", told)
    assert told.count("  entry ") == 2


@pytest.mark.gpu
def test_kernels_have_readable_names_in_the_profiler():
    compiled, x = torch.compile(lambda x: (x + 1).softmax(1), backend="gcd"), rand(64, 512)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        compiled(x).cpu()
    assert "row_add_softmax" in {event.name for event in profile.events()}


def test_why_lists_departures_and_opaque_ops(daemon):
    torch.compile(lambda x: x.cummin(0).values, backend="gcd", options={"route": "aot"})(rand(9))
    told = daemon.run("gcd-stat", "why")
    assert re.search(r"left the direct route\n(.*\n)* +\d+  requested\n", told)
    assert re.search(r"left to PyTorch.*\n(.*\n)* +\d+  aten\.cummin\S*: there is no rule", told)
