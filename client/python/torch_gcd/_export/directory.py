"""Writes an export's files (docs/formats.md).

Each file's name holds its checksum, so a new export changes none of an earlier one's. It takes that
one's place in a single step, when its manifest does.
"""

import ctypes
import fcntl
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from torch_gcd._errors import GcdError
from torch_gcd._graph.graph import DTYPES, FLOAT8

FORMAT = 1
MANIFEST = "manifest.json"
_UNFINISHED = ".gcd-unfinished"
_OWN_FILE = re.compile(r"(graph|weights|example|emu|sm_\w+)-[0-9a-f]{32}\.[a-z]+")


def bytes_of(tensor: torch.Tensor) -> bytes:
    """In row-major order."""
    plain = tensor.detach().cpu().resolve_neg().contiguous()
    return bytes((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))


def _checksum(data: bytes = b"") -> "hashlib.blake2b":
    return hashlib.blake2b(data, digest_size=16)


def _safetensors(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes]:
    """One tensor at a time, since the CPU may have no room for them all. The widest come first,
    which keeps each aligned."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header, end = {}, 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        dtype = "F8_" * (tensor.dtype in FLOAT8) + DTYPES[tensor.dtype].upper()
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    start_of_file = len(text).to_bytes(8, "little") + text
    return itertools.chain([start_of_file], (bytes_of(tensors[name]) for name in names))


class Directory:
    """Each method that adds a file gives its name."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self.descriptor = path, descriptor

    def _write(self, chunks: Iterable[bytes]) -> str:
        checksum = _checksum()
        with open(self.path / _UNFINISHED, "wb") as file:
            for chunk in chunks:
                checksum.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        return checksum.hexdigest()

    def _keep_as(self, name: str) -> str:
        os.replace(self.path / _UNFINISHED, self.path / name)
        os.fsync(self.descriptor)
        return name

    def add_graph(self, source: str) -> str:
        self._write([source.encode()])
        bare = source.encode().translate(None, b" \t\r\n")
        return self._keep_as(f"graph-{_checksum(bare).hexdigest()}.gcd")

    def add_kernels(self, target: str, packed: bytes) -> str:
        return self._keep_as(f"{target}-{self._write([packed])}.kernels")

    def add_tensors(self, role: str, tensors: Mapping[str, torch.Tensor]) -> str:
        return self._keep_as(f"{role}-{self._write(_safetensors(tensors))}.safetensors")

    def commit(self, **fields: Any) -> None:
        manifest = {"gcd_export": FORMAT, **fields}
        compact = json.dumps(manifest, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
        manifest["checksum"] = _checksum(compact.encode()).hexdigest()
        self._write([json.dumps(manifest, ensure_ascii=False, indent=2).encode(), b"\n"])
        self._keep_as(MANIFEST)


def _read_manifest(path: Path) -> str:
    with suppress(FileNotFoundError):
        return (path / MANIFEST).read_text("utf-8", "replace")
    return ""


@contextmanager
def replacing(given: str | os.PathLike[str]) -> Iterator[Directory]:
    """A success removes what earlier exports left, and a failure what it has added itself."""
    path = Path(given)
    is_new = not path.exists()
    path.mkdir(parents=True, exist_ok=True)
    directory = Directory(path, os.open(path, os.O_RDONLY | os.O_DIRECTORY))
    try:
        fcntl.flock(directory.descriptor, fcntl.LOCK_EX)
        if (earlier := _read_manifest(path)) and '"gcd_export"' not in earlier:
            raise GcdError(f"{path / MANIFEST} is not an export's, and would be lost")
        spared = set(os.listdir(path))
        try:
            yield directory
            spared.clear()
        finally:
            manifest = _read_manifest(path)
            for name in os.listdir(path):
                is_stale = _OWN_FILE.fullmatch(name) and name not in spared and name not in manifest
                if is_stale or name == _UNFINISHED:
                    (path / name).unlink()
            if is_new and not os.listdir(path):
                path.rmdir()
    finally:
        os.close(directory.descriptor)
