"""From a model to a directory: trace, record, compile, write."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_gcd._errors import GcdError
from torch_gcd._export.calls import ModelCall
from torch_gcd._export.directory import Directory, replacing
from torch_gcd._export.graphs import Recorded, compile_for, record_trace
from torch_gcd._export.trace import Trace, trace


def write_export(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    path: str | os.PathLike[str],
    targets: Sequence[str],
    dynamic_shapes: Mapping[str, Any],
) -> None:
    if isinstance(targets, str) or not targets:
        raise ValueError(f"gcd: targets must be a list such as ['sm_90'], not {targets!r}")
    call = ModelCall.of(model, args, kwargs)
    specs = _read_specs(call, dynamic_shapes)
    with replacing(path) as directory, torch.no_grad():
        general = trace(call, list(call.inputs.values()), specs)
        graphs = [record_trace(general)]
        _refuse_another_second_call(call, specs, graphs[0])
        for ones in _sets_of_ones(general):
            graphs.insert(0, _record_at_one(call, general, specs, ones))
        _refuse_lost_state(graphs)
        _write(directory, call, general, graphs, targets)


def _read_specs(call: ModelCall, dynamic_shapes: Mapping[str, Any]) -> list[dict[int, Any]]:
    """For each input, the Dim of each dimension that has one."""
    if not isinstance(dynamic_shapes, Mapping) or not set(dynamic_shapes) <= set(call.inputs):
        raise ValueError(
            f"gcd: dynamic_shapes must be a dict whose keys are among the inputs, "
            f"{list(call.inputs)}, not {dynamic_shapes!r}"
        )
    specs = []
    for name, tensor in call.inputs.items():
        given = dynamic_shapes.get(name) or {}
        spec = given if isinstance(given, Mapping) else dict(enumerate(given))
        if not all(d in range(-tensor.dim(), tensor.dim()) for d in spec):
            raise ValueError(f"gcd: dynamic_shapes names a dimension that '{name}' does not have")
        specs.append({d % tensor.dim(): dim for d, dim in spec.items()})
    return specs


def _refuse_another_second_call(
    call: ModelCall, specs: list[dict[int, Any]], first: Recorded
) -> None:
    """State can hide where no snapshot looks: in a global, a closure, a NumPy array."""
    complaint = (
        "the model's second call differs from its first, through a Python value that it changes. "
        "Keep state in tensors among its attributes. If it only fills a cache, call it beforehand"
    )
    try:
        second = record_trace(trace(call, list(call.inputs.values()), specs))
    except GcdError as error:
        raise GcdError(complaint) from error
    if (second.source, list(dict(second.weights))) != (first.source, list(dict(first.weights))):
        raise GcdError(complaint)


def _sets_of_ones(general: Trace) -> list[tuple[Any, ...]]:
    """PyTorch traces as if no dynamic size were 1, and both it and models take other ways if one
    is. So each set of such sizes gets a graph of its own. Smaller sets come first."""
    symbols = general.may_be_one
    counts = range(1, len(symbols) + 1)
    return [ones for count in counts for ones in itertools.combinations(symbols, count)]


def _record_at_one(
    call: ModelCall, general: Trace, specs: list[dict[int, Any]], ones: tuple[Any, ...]
) -> Recorded:
    inputs, narrowed = [], []
    for tensor, sizes, spec in zip(call.inputs.values(), general.sizes, specs, strict=True):
        left = [size.subs(dict.fromkeys(ones, 1)) for size in sizes]
        shape = [int(n) if n.is_Integer else was for n, was in zip(left, tensor.shape, strict=True)]
        inputs.append(tensor.new_zeros(shape))
        narrowed.append({d: dim for d, dim in spec.items() if not left[d].is_Integer})
    try:
        special = trace(call, inputs, narrowed)
        if special.outputs != general.outputs:
            raise GcdError(f"the outputs are {special.outputs}, and not {general.outputs}")
        return record_trace(special)
    except GcdError as error:
        named = " and ".join(general.symbol_names[symbol] for symbol in ones)
        raise GcdError(f"with {named} at 1, which a Dim with min=2 rules out: {error}") from error


def _weights_of(graphs: list[Recorded]) -> dict[str, torch.Tensor]:
    return {name: tensor for graph in graphs for name, tensor in graph.weights}


def _refuse_lost_state(graphs: list[Recorded]) -> None:
    """One graph may read what another replaces. And each weight gets memory of its own, so a write
    to one would not show in another."""
    weights = _weights_of(graphs)
    for reason in (graph.lost[name] for graph in graphs for name in graph.lost if name in weights):
        raise GcdError(reason)
    for name in {name for graph in graphs for name in graph.written}:
        memory = weights[name].untyped_storage().data_ptr()
        for other, tensor in weights.items():
            if other != name and memory and tensor.untyped_storage().data_ptr() == memory:
                raise GcdError(f"the model writes to '{name}', which shares memory with '{other}'")


def _write(
    directory: Directory,
    call: ModelCall,
    general: Trace,
    graphs: list[Recorded],
    targets: Sequence[str],
) -> None:
    entries = []
    for graph in graphs:
        kernels = {t: directory.add_kernels(t, compile_for(graph, t)) for t in targets}
        text = directory.add_graph(graph.source)
        entries.append({"text": text, "weights": [n for n, _ in graph.weights], "kernels": kernels})
    directory.commit(
        inputs=list(call.inputs),
        outputs=general.outputs,
        weights=directory.add_tensors("weights", _weights_of(graphs)),
        example=directory.add_tensors("example", call.inputs),
        graphs=entries,
    )
