"""All that a model and its arguments hold: tensors, and the Python objects around them."""

import logging
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Path = tuple[Any, ...]
MISSING = object()

_SEALED = type, types.ModuleType, types.FunctionType, logging.Logger
_TABLES = "_parameters", "_buffers", "_modules"
# An RNN notices by these that torch.export has swapped its parameters, and makes them again.
_MIRRORS = "_flat_weights", "_flat_weight_refs"
_BOOKKEEPING = set(vars(torch.nn.Module())) - {*_TABLES, "training"}
_PLAIN = int, float, str, bytes, torch.dtype, torch.device


@dataclass
class Change:
    path: Path
    old: Any
    new: Any


def _entries(holder: Any) -> dict[Any, Any]:
    return dict(holder) if isinstance(holder, Mapping) else dict(enumerate(holder))


def _is_same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, list | tuple | dict):
        a, b = _entries(old), _entries(new)
        return list(a) == list(b) and all(_is_same(a[key], b[key]) for key in a)
    return isinstance(old, _PLAIN) and bool(old == new)


class Snapshot:
    """Of what can be reached from the roots, each of which has a path."""

    def __init__(self, roots: Mapping[Path, Any]) -> None:
        self.tensors: list[tuple[Path, torch.Tensor]] = []  # once for each place, nearest first
        self._holders: list[tuple[Path, Any, dict[Any, Any]]] = []
        waiting, seen = deque(roots.items()), set()
        while waiting:
            path, thing = waiting.popleft()
            if isinstance(thing, torch.Tensor):
                self.tensors.append((path, thing))
            elif id(thing) not in seen and not isinstance(thing, _SEALED):
                seen.add(id(thing))
                waiting.extend(self._open(path, thing))

    def _open(self, path: Path, thing: Any) -> Iterator[tuple[Path, Any]]:
        is_module = isinstance(thing, torch.nn.Module)
        is_container = isinstance(thing, dict | list | tuple | deque)
        for holder in (thing if is_container else None, getattr(thing, "__dict__", None)):
            if holder is None:
                continue
            self._holders.append((path, holder, entries := _entries(holder)))
            for key, value in entries.items():
                if not (is_module and key in _BOOKKEEPING):
                    yield path if is_module and key in _TABLES else (*path, key), value

    def undo(self) -> list[Change]:
        """Puts every object back as it was, and says what had changed."""
        changes = []
        for path, holder, old in self._holders:
            new = _entries(holder)
            pairs = {key: (old.get(key, MISSING), new.get(key, MISSING)) for key in old | new}
            if all(a is b for a, b in pairs.values()):
                continue
            changes += [
                Change((*path, k), *pair)
                for k, pair in pairs.items()
                if k not in _MIRRORS and not _is_same(*pair)
            ]
            holder.clear()
            holder.update(old) if isinstance(holder, dict) else holder.extend(old.values())
        return changes
