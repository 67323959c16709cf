"""What later work on the client relies on: graphs that pickle, and a path that stands alone."""

import ast
import pickle

import pytest
import torch
from support import programs
from support.checks import leaf, rand
from torch_gcd._pipeline import Compilation
from torch_gcd._run.compiled import CompiledGraph


@pytest.mark.parametrize("route", ["direct", "aot"])
def test_a_compiled_graph_runs_after_pickling(route, monkeypatch):
    compile_graph, copies = Compilation.compile_graph, []

    def through_pickle(compilation, graph):
        copy = pickle.loads(pickle.dumps(compile_graph(compilation, graph)))
        copy.load(compilation.request(copy.source), compilation.recordings)
        copies.append(copy)
        return copy

    def function(w, x):
        return (w * torch.special.i0(x)).tanh().sum(0), x.size(0)

    monkeypatch.setenv("GCD_CACHE", "off")
    monkeypatch.setattr(Compilation, "compile_graph", through_pickle)
    compiled = torch.compile(function, backend="gcd", dynamic=True, options={"route": route})
    w, x = leaf(5, 7), rand(5, 7)
    (ours, rows), (eager, _) = compiled(w, x), function(w, x)
    torch.testing.assert_close(ours, eager)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (ours, eager)))
    assert rows == 5 and copies and all(type(copy) is CompiledGraph for copy in copies)


def test_only_the_public_names_reach_the_tools_for_debugging():
    root = programs.installed_dir()
    importers = {
        str(file.relative_to(root))
        for file in root.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom) and "_debug" in ast.unparse(node)
    }
    assert {name for name in importers if "_debug/" not in name} == {"__init__.py", "replay.py"}
