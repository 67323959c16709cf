"""Exported models through gcd.h, with no daemon to be had, and edits to their directories."""

import copy
import ctypes
import hashlib
import json
import os
from unittest import mock

import torch
import torch_gcd
from torch.utils._pytree import tree_leaves
from torch_gcd import _native

from support import oracle, programs
from support.checks import DEVICE, copies

ON_GPU = DEVICE.type == "cuda"
TARGET = "sm_{}{}".format(*torch.cuda.get_device_capability()) if ON_GPU else "emu"
DTYPES = [None, *(getattr(torch, name) for name, _ in _native.DTYPES)]
Pointer, Size, Sizes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64 * _native.MAX_RANK


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", Pointer),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("sizes", Sizes),
        ("strides", Sizes),
        ("owned", Pointer),
    )


class Failure(Exception):
    pass


class Model:
    """It works on the CPU's tensors, which it copies to the device and back."""

    def __init__(self, directory, daemon=False):
        self.lib = ctypes.CDLL(str(programs.installed_dir() / "lib/libgcd.so"))
        for name in ("gcd_last_error", "gcd_model_input", "gcd_model_output"):
            getattr(self.lib, name).restype = ctypes.c_char_p
        absent = {"GCD_SOCKET": f"{directory}/absent.sock", "GCD_AUTOSTART": "0"}
        self.settings = {} if daemon else absent
        self.device, self.model = Pointer(), Pointer()
        self.call("gcd_device_open", 0 if ON_GPU else -1, ctypes.byref(self.device))
        self.call("gcd_model_open", self.device, os.fsencode(directory), ctypes.byref(self.model))
        self.inputs = self.names(self.lib.gcd_model_input)
        self.outputs = self.names(self.lib.gcd_model_output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lib.gcd_model_close(self.model)
        self.lib.gcd_device_close(self.device)

    def call(self, name, *args):
        with mock.patch.dict(os.environ, self.settings):
            if getattr(self.lib, name)(*args):
                raise Failure(self.lib.gcd_last_error().decode())

    def names(self, name_at):
        names = []
        while (name := name_at(self.model, Size(len(names)))) is not None:
            names.append(name.decode())
        return names

    def reset(self):
        self.call("gcd_model_reset", self.model)

    def upload(self, x, shift):
        owned = Pointer()
        self.call("gcd_device_alloc", self.device, Size(x.nbytes + shift), ctypes.byref(owned))
        data = Pointer(owned.value + shift)
        self.call("gcd_device_write", self.device, data, Pointer(x.data_ptr()), Size(x.nbytes))
        sizes, strides = Sizes(*x.shape), Sizes(*x.stride())
        return Tensor(data, DTYPES.index(x.dtype), x.dim(), sizes, strides, owned)

    def download(self, t):
        x = torch.empty(t.sizes[: t.rank], dtype=DTYPES[t.dtype])
        assert x.as_strided(x.shape, t.strides[: t.rank]).is_contiguous() and t.owned
        to, start = Pointer(x.data_ptr()), Pointer(t.data)
        self.call("gcd_device_read", self.device, to, start, Size(x.nbytes))
        self.lib.gcd_device_free(self.device, Pointer(t.owned))
        return x.to(DEVICE)

    def __call__(self, *inputs, shift=0):
        """Gives the outputs, and then what has become of the inputs."""
        given = (Tensor * len(inputs))(*(self.upload(x.cpu().contiguous(), shift) for x in inputs))
        made = (Tensor * len(self.outputs))()
        self.call("gcd_model_run", self.model, given, Size(len(given)), made, Size(len(made)), None)
        return [self.download(t) for t in (*made, *given)]

    def step(self, x):
        """On an input that is on the device already. The outputs are dropped."""
        layout = DTYPES.index(x.dtype), x.dim(), Sizes(*x.shape), Sizes(*x.stride())
        given, made = Tensor(x.data_ptr(), *layout), (Tensor * len(self.outputs))()
        arguments = ctypes.byref(given), Size(1), made, Size(len(made)), None
        if self.lib.gcd_model_run(self.model, *arguments):
            raise Failure(self.lib.gcd_last_error().decode())
        for output in made:
            self.lib.gcd_device_free(self.device, Pointer(output.owned))


def module(forward, **attributes):
    """Those with "buffer" in their names are registered as such."""
    made = type("Made", (torch.nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        made.register_buffer(name, value) if "buffer" in name else setattr(made, name, value)
    return made.to(DEVICE)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def check_export(model, calls, directory, narrowest=None, widened=None, targets=(), **how):
    """Exports with the first call's arguments, and holds each call against eager's, in order. The
    first is repeated after a reset. Gives the last results."""
    widened = widened or copy.deepcopy(model).double()
    torch_gcd.export(model, calls[0], directory, targets=[TARGET, *targets], **how)
    with Model(directory) as exported, torch.no_grad():
        results = [exported(*_tensors(args)) for args in calls]
        for args, got in zip(calls, results, strict=True):
            eager, exact = copies(args), copies(args, widen=True)
            expected = _tensors((model(*eager), eager)), _tensors((widened(*exact), exact))
            for three in zip(got, *expected, strict=True):
                oracle.assert_values_agree(*three, narrowest)
        exported.reset()
        assert all(map(torch.equal, exported(*_tensors(calls[0])), results[0]))
    return results[-1]


def checksum(data):
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def read_manifest(directory):
    return json.loads((directory / "manifest.json").read_text())


def sign_manifest(directory, manifest):
    """As docs/formats.md says."""
    rest = {name: value for name, value in manifest.items() if name != "checksum"}
    compact = json.dumps(rest, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    signed = rest | {"checksum": checksum(compact.encode())}
    (directory / "manifest.json").write_text(json.dumps(signed))


def replace_file(directory, name, data):
    """With the right checksums, as another writer might. Gives the new name."""
    summed = b"".join(data.split()) if name.endswith(".gcd") else data
    new = name.replace(name.partition("-")[2].partition(".")[0], checksum(summed))
    (directory / new).write_bytes(data)
    sign_manifest(directory, json.loads(json.dumps(read_manifest(directory)).replace(name, new)))
    return new
