"""Exported models, run through gcd.h, beside AOTInductor's packages."""

import copy
import runpy
import statistics
import tempfile
import time
from functools import partial
from itertools import product

import current
import torch
import torch_gcd
from children import Child, call_together
from measure import seconds_for
from support import oracle, programs, suite

TIMED_CALLS, CHECKED_CALLS = 50, 4


def _classifier(name, device, small):
    model, x = suite.build(name, device, small=small)
    return oracle.perturb(model), x.contiguous(), x.contiguous(), None


class _Logits(torch.nn.Module):
    def __init__(self, model, capacity):
        super().__init__()
        example = runpy.run_path(str(programs.ROOT / "client/examples/export_decoder.py"))
        self.decoder = example["Decoder"](model, capacity)

    def forward(self, tokens):
        return self.decoder(tokens)["logits"]

    def double(self):
        return _Logits(self.decoder.model.double(), self.decoder.cache.get_max_length())


def _decoder(device, small):
    """Its cache is never set back, so it has room for every step."""
    workload = current.WORKLOADS["decode-b1"](device, small)
    capacity = max(workload.capacity, 256)
    sizes = {"tokens": {1: torch.export.Dim("count", min=1, max=capacity - 1)}}
    prompt = workload.prompt
    return _Logits(workload.model, capacity), prompt, prompt[:, -1:].clone(), sizes


# Each gives a model, the input of its first call and of later ones, and the sizes that vary.
MODELS = {
    "resnet50-infer": partial(_classifier, "resnet50-infer"),
    "bert-infer-b1": partial(_classifier, "bert-infer-b1"),
    "decode-b1": _decoder,
}


class _Side:
    def __init__(self, name, small, root):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model, self.first, self.later, self.sizes = MODELS[name](device, small)
        self.directory = tempfile.mkdtemp(dir=root)

    def export(self):
        return {"export_seconds": seconds_for(self.write)}

    def steps(self):
        """Each is waited for, as a C program waits before it frees the outputs."""
        started = time.perf_counter()
        call = self.open()
        seconds_for(partial(call, self.first))
        result = {"first_step": time.perf_counter() - started}
        times = [seconds_for(partial(call, self.later)) for _ in range(2 * TIMED_CALLS)]
        return result | {"step_ms": statistics.median(times[TIMED_CALLS:]) * 1e3}


class _Gcd(_Side):
    def write(self):
        from support.exported import TARGET  # which starts CUDA

        how = {"targets": [TARGET], "dynamic_shapes": self.sizes}
        torch_gcd.export(self.model, (self.first,), self.directory, **how)

    def open(self):
        from support.exported import Model

        self.exported = Model(self.directory)
        return self.exported.step

    def check(self):
        self.exported.reset()
        wide, shares = copy.deepcopy(self.model).double(), []
        for x in [self.first] + [self.later] * (CHECKED_CALLS - 1):
            with torch.no_grad():
                eager, exact = self.model(x), wide(x.double() if x.is_floating_point() else x)
            shares.append(oracle.share_of_limit(self.exported(x)[0], eager, exact))
        return {"agrees": max(shares) <= 1, "share_of_limit": max(shares)}


class _AotInductor(_Side):
    def write(self):
        with torch.no_grad():
            program = torch.export.export(self.model, (self.first,), dynamic_shapes=self.sizes)
            path = f"{self.directory}/model.pt2"
            self.package = torch._inductor.aoti_compile_and_package(program, package_path=path)

    def open(self):
        return torch._inductor.aoti_load_package(self.package)


class _FromPython(_Side):
    def export(self):
        return {}

    def open(self):
        return torch.no_grad()(torch.compile(self.model, backend="gcd", dynamic=False))


SIDES = {"gcd": _Gcd, "torch.compile": _FromPython, "AOTInductor": _AotInductor}


def measure_exports(results, settings, options):
    """All are exported at once, and each is then timed alone."""
    jobs = [*product(MODELS, ["gcd"]), ("decode-b1", "torch.compile")]
    if "default" in options.sides:  # AOTInductor cannot export a cache that is no buffer
        jobs += product(["resnet50-infer", "bert-infer-b1"], ["AOTInductor"])
    with tempfile.TemporaryDirectory() as root:
        children = {
            (name, side): Child(settings, partial(SIDES[side], name, options.small, root))
            for name, side in jobs
        }
        call_together(children.values(), "export", options.limit)
        for (name, side), child in children.items():
            child.call("steps", options.limit)
            if side == "gcd" and not options.no_check:
                child.call("check", options.limit)
            child.close()
            results.setdefault(name, {})[side] = child.result
            yield
