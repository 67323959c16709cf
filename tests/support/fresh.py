"""Runs small programs, each in a process that has compiled nothing.

A server imports PyTorch once, and forks for each. A program is the file `model.py`. Its `main` is
given torch.compile or a stand-in that leaves things eager, and what it returns comes back as JSON.
"""

import importlib
import json
import logging
import math
import os
import subprocess
import sys
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path

PRELUDE = """\
import abc, builtins, collections, contextlib, copy, dataclasses, enum, functools, importlib.util
import inspect, logging, math, operator, os, random, re, sys, threading, types, typing, weakref
import numpy as np, torch, torch.nn.functional as F
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x = (torch.arange(16.0).reshape(4, 4) / 4 - 2).to(DEVICE)

def main(compile):
    return compile(f.to(DEVICE) if isinstance(f, nn.Module) else f)(x)
"""


@dataclass
class Report:
    result: list
    stats: dict
    log: str

    def agrees_with(self, other):
        def agree(a, b):
            are_floats = type(a) is type(b) is float
            return math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-4) if are_floats else a == b

        return len(self.result) == len(other.result) and all(map(agree, self.result, other.result))


class Server:
    def __init__(self):
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        # The server forks, so asking whether there is a GPU must not start CUDA.
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        self.process = subprocess.Popen([sys.executable, __file__], env=environment, **pipes)

    def run(self, folder, *, eager=False, first="", then="", **settings):
        """`first` is run before the program is imported, and `then` after that, in its globals."""
        settings = {k: v for k, v in os.environ.items() if k.startswith("GCD_")} | settings
        order = dict(folder=str(folder), eager=eager, first=first, then=then, settings=settings)
        print(json.dumps(order), file=self.process.stdin, flush=True)
        status = int(self.process.stdout.readline())
        log = (folder / "log").read_text()
        assert status == 0, log
        return Report(**json.loads((folder / "report").read_text()), log=log)

    def close(self):
        self.process.communicate()


def write_program(folder, text, **others):
    for name, source in {"model": PRELUDE + textwrap.dedent(text), **others}.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))


def flatten(result):
    import torch

    if torch.is_tensor(result):
        kind = f"{result.dtype}{list(result.shape)}{result.requires_grad}"
        return [kind, *result.flatten().tolist()]
    if isinstance(result, list | tuple | dict):
        parts = result.items() if isinstance(result, dict) else result
        return [type(result).__name__, *(leaf for part in parts for leaf in flatten(part))]
    return [result if type(result) is float else repr(result)]


def _obey(folder, eager, first, then, settings):
    import torch
    import torch_gcd

    def compile(function, **how):
        return function if eager else torch.compile(function, backend="gcd", **how)

    os.environ.update(settings)
    logging.getLogger("torch_gcd").setLevel(logging.DEBUG if "TRACEBACKS" in os.environ else "INFO")
    logging.getLogger("torch_gcd").addHandler(logging.StreamHandler())
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True  # an edit may come within a second, and leave the size alone
    exec(textwrap.dedent(first), {"os": os, "sys": sys, "folder": Path(folder)})
    model = importlib.import_module("model")
    exec(textwrap.dedent(then), vars(model))
    report = {"result": flatten(model.main(compile)), "stats": torch_gcd.stats()}
    Path(folder, "report").write_text(json.dumps(report))


def _serve():
    import torch._dynamo.trace_rules
    import torch._inductor.compile_fx  # torch.compile() would import it in each child
    import torch_gcd._backend  # noqa: F401

    sys.modules["fresh"] = sys.modules[__name__]
    sys.path.remove(str(Path(__file__).parent))
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    for line in sys.stdin:
        order = json.loads(line)
        if child := os.fork():
            print(os.waitpid(child, 0)[1], flush=True)
            continue
        log = os.open(Path(order["folder"], "log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for stream in (1, 2):
            os.dup2(log, stream)
        try:
            _obey(**order)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    _serve()
