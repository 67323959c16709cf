"""Traces a model into one flat graph of ATen calls, which takes the inputs and then the weights."""

import re
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_gcd._errors import GcdError
from torch_gcd._export.calls import ModelCall
from torch_gcd._export.state import StatefulRun
from torch_gcd._private.dynamo import PYTORCHS_FILES
from torch_gcd._private.export import Assumptions, flat_graph
from torch_gcd._private.symbols import expression_of

_NOT_THE_USERS = PYTORCHS_FILES, f"{Path(__file__).parents[1]}/", "<eval_with_key>"


@dataclass
class Trace:
    module: torch.fx.GraphModule
    device: torch.device
    weights: list[tuple[str | None, torch.Tensor]]  # one that the model does not hold has no name
    outputs: list[str]
    lost: dict[str, str]  # see StatefulRun
    sizes: list[list[sympy.Expr]]  # of the inputs
    symbol_names: dict[sympy.Symbol, str]  # for people
    may_be_one: list[sympy.Symbol]
    assumptions: Assumptions


def users_line(frames: Sequence[tuple[str, object]]) -> str:
    """Words for the innermost of these files and lines that is the user's, if any is."""
    lines = [f" at {file}:{line}" for file, line in frames if not file.startswith(_NOT_THE_USERS)]
    return "".join(lines[-1:])


def attention_kernels(device: torch.device) -> AbstractContextManager[Any]:
    """Without PyTorch, the daemon has no rule for a GPU's causal flash attention."""
    others = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if device.type == "cuda" else nullcontext()


class _Root(torch.nn.Module):
    """What torch.export is given. Each tensor that the call can reach is one of its buffers."""

    def __init__(self, run: StatefulRun) -> None:
        super().__init__()
        self.model = run.call.model  # so that nodes have their modules' paths
        self.run = run.__call__  # torch.export would look into any other object
        for i, tensor in enumerate(run.tensors):
            self.register_buffer(f"held_{i}", tensor)

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        twins = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        return self.run(inputs, list(twins.values()))


def _export(run: StatefulRun, inputs: list[torch.Tensor], specs: list[dict[int, Any]]) -> Any:
    shapes = (specs,) if any(specs) else None
    try:
        return torch.export.export(_Root(run), (inputs,), dynamic_shapes=shapes, strict=False)
    except GcdError:
        raise
    except Exception as error:
        frames = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        line = users_line(frames)
        if any("/triton/runtime/" in file for file, _ in frames):
            raise GcdError(f"the Triton kernel{line} needs PyTorch") from error
        names = list(run.call.inputs)
        cause = re.sub(r"L\['inputs'\]\[(\d+)\]", lambda found: names[int(found[1])], str(error))
        raise GcdError(f"torch.export cannot trace the model{line}: {cause}") from error


def trace(call: ModelCall, inputs: list[torch.Tensor], specs: list[dict[int, Any]]) -> Trace:
    run = StatefulRun(call)
    devices = [x.device for x in (*inputs, *call.model.parameters())]
    device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
    with attention_kernels(device):
        program = _export(run, inputs, specs)
    module, tensors = flat_graph(program)
    weights = [(run.names.get(id(x)), x) for x in tensors]
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    sizes = [[expression_of(n) for n in fake.shape] for fake in fakes[: len(inputs)]]
    names: dict[sympy.Symbol, str] = {}
    for name, shape in zip(call.inputs, sizes, strict=True):
        for d, size in enumerate(shape):
            for symbol in size.free_symbols:
                names.setdefault(symbol, f"{name}.shape[{d}]" if size.is_Symbol else str(symbol))
    ranges = program.range_constraints
    may_be_one = [symbol for symbol in names if symbol in ranges and ranges[symbol].lower <= 1]
    return Trace(
        module,
        device,
        weights,
        run.outputs,
        run.lost,
        sizes,
        names,
        may_be_one,
        Assumptions.of(fakes),
    )
