"""Runs a test's graphs again under the sanitizers, on the inputs that the test gave them."""

import re

import torch
from torch_gcd import _native
from torch_gcd._debug.reproducer import pack
from torch_gcd._run.compiled import CompiledGraph


def _incoming(outputs, made):
    return [
        torch.ones_like(made[position]) if position in outputs.differentiable else None
        for position in range(len(outputs.twins))
    ]


def record_inputs(monkeypatch):
    """Gives a dict that fills with gcd-run's data for the first call of each graph, by its text.
    gcd-run can take no opaque step, so graphs that have one are left out."""
    recorded, load = {}, CompiledGraph.load

    def load_and_watch(graph, *args):
        load(graph, *args)
        forward = graph.runner.forward

        def run_and_record(scope, tensors, scalars):
            is_capturing = graph.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            if graph.steps or graph.source in recorded or is_capturing:
                return forward(scope, tensors, scalars)
            inputs = list(map(pack, [*tensors, *scalars]))
            made = forward(scope, tensors, scalars)
            incoming = map(pack, _incoming(graph.outputs, made))
            recorded[graph.source] = b"".join([_native.DATA_HEADER.encode(), *inputs, *incoming])
            return made

        graph.runner.forward = run_and_record

    monkeypatch.setattr(CompiledGraph, "load", load_and_watch)
    return recorded


def run_again(site, source, data):
    """A call may be refused if it needs PyTorch, or PyTorch's guards on its symbols. A crash or any
    other error fails."""
    file = site.directory / "inputs.bin"
    file.write_bytes(data)
    complaint = site.emulate(source, "--data", file, status=(0, 1))
    needs_guards = "symbol" in source and re.search("may lie outside|cannot be reshaped", complaint)
    assert not complaint or "needs PyTorch" in complaint or needs_guards, complaint
