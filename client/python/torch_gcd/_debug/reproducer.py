"""The folder that GCD_VERIFY leaves: a graph that is wrong, with its inputs and eager's results."""

import ctypes
import os
import pickle
import shlex
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_gcd import _native
from torch_gcd._debug import outcome
from torch_gcd._debug.outcome import Experiment, Outcome
from torch_gcd._graph.graph import DTYPES, Graph, is_operand
from torch_gcd._graph.rules import Rules
from torch_gcd._graph.strides import span_of
from torch_gcd._graph.trees import leaves
from torch_gcd._pipeline import Compilation
from torch_gcd._run.compiled import CompiledGraph
from torch_gcd._run.cudagraphs import open_recordings
from torch_gcd._watcher import Watcher

CASE = "case.pt"


@dataclass
class Case:
    """It can be pickled."""

    compiled: CompiledGraph
    args: list[Any]
    experiment: Experiment
    noise: float
    eager: Outcome
    exact: Outcome  # in float64, or eager's again if that is close enough
    fault: str | None = None

    def judge(self, got: Outcome) -> str | None:
        return outcome.difference(got, self.eager, self.exact, self.noise)


class _Probe(Watcher):
    def skips(self, source: str) -> "_native.Skips":
        return ()


def probing(device: torch.device) -> Compilation:
    """For graphs that serve only to check others, and leave nothing in the daemon's cache."""
    return Compilation(device, Rules(), _Probe(), open_recordings(device, [], False, 0), None)


def pack(item: torch.Tensor | int | None) -> bytes:
    """docs/formats.md has the layout."""
    if not isinstance(item, torch.Tensor):
        return struct.pack("<3q", 0, 0, item or 0)
    span = span_of(item.shape, item.stride())
    memory = item.detach().as_strided([span], [1]).to("cpu", copy=True)
    data = ctypes.string_at(memory.data_ptr(), memory.nbytes) if span else b""
    header = (list(DTYPES).index(item.dtype) + 1, item.dim(), *item.shape, *item.stride())
    return struct.pack(f"<{len(header)}q", *header) + data


def _write_data(path: Path, case: Case, graph: Graph) -> None:
    supplied = [i for i, leaf in enumerate(leaves(graph.outputs)) if is_operand(leaf)]
    _, tensors, scalars = case.compiled.inputs.gather(case.args, graph.device)
    items = [
        *tensors,
        *scalars,
        *(case.eager.incoming[i] for i in supplied),
        *(case.eager.outputs[i] for i in supplied),
        *case.eager.gradients,
    ]
    with path.open("wb") as file:
        file.write(_native.DATA_HEADER.encode())
        file.writelines(map(pack, items))


def write(case: Case, graph: Graph) -> str:
    """Returns a sentence on how to replay it."""
    try:
        root = Path(os.environ.get("GCD_DUMP") or ".")
        root.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="gcd-verify-", dir=root))
        (folder / "graph.gcd").write_text(case.compiled.source)
        target = ["--target", "emu"] if graph.device.type == "cpu" else []
        command = ["gcd-run", *target, "--data", f"{folder}/inputs.bin", f"{folder}/graph.gcd"]
        if not case.compiled.steps:
            _write_data(folder / "inputs.bin", case, graph)
        runner = case.compiled.runner
        # gcd-run would put its own kernels in the library's place, and expects nothing of inputs.
        if (runner and runner.calls_pytorch) or str(case.fault).startswith("input"):
            torch.save(case, folder / CASE)
            command = ["python", "-m", "torch_gcd.replay", str(folder)]
    except (OSError, RuntimeError, pickle.PicklingError) as error:
        return f"It could not be written out: {error}"
    return f"To see it without the model: {shlex.join(command)}"
