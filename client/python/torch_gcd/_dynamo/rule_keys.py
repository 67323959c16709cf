"""Warns of a key of `op_rules` that names nothing, which would otherwise just have no effect."""

import difflib
from collections.abc import Collection

import torch

from torch_gcd._errors import warn_once
from torch_gcd._graph.origins import module_paths
from torch_gcd._private.dynamo import modules_of_frame
from torch_gcd._private.ops import OpOverload, OpOverloadPacket

# After a graph break, a frame may know only a part of the model that these were found in.
_found: set[str] = set()


def _is_op(key: str) -> bool:
    found: object = torch.ops
    for name in key.split("."):
        found = getattr(found, name, None)
    return isinstance(found, OpOverload | OpOverloadPacket)


def _paths_in(graph: torch.fx.Graph) -> set[str]:
    called = {tuple(path.split(".")) for node in graph.nodes for path in module_paths(node)}
    outer = {".".join(words[: last + 1]) for words in called for last in range(len(words))}
    return outer | {path for model in modules_of_frame() for path, _ in model.named_modules()}


def warn_of_unknown_keys(keys: Collection[str], graph: torch.fx.Graph) -> None:
    paths = _paths_in(graph) if keys else set()
    _found.update(key for key in keys if key in paths or _is_op(key))
    for key in (key for key in keys if key not in _found):
        hint = "".join(f". Is it {x!r}?" for x in difflib.get_close_matches(key, paths, n=1))
        warn_once(f"gcd: op_rules has {key!r}, which is no op, and no module's path{hint}")
