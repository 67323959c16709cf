"""What becomes of each op: the one place that decides it, and the user's say in that."""

import enum
import functools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd import _daemon, _places, _private


class Way(enum.Enum):
    COMPILE = "compile"  # the daemon's rule makes kernels of it, if it takes these arguments
    LIBRARY = "library"  # likewise, a call to cuBLASLt or to one of PyTorch's kernels
    EXPAND = "expand"  # its definition is recorded in its place
    PYTORCH = "pytorch"  # an opaque step


@dataclass(frozen=True)
class Ruling:
    way: Way
    reason: str


_OVERRIDES = ("compile", "expand", "pytorch")


def _name_of(op: _private.OpOverload) -> str:
    return str(op).removesuffix(".default")


@functools.cache
def _daemons_way(op: _private.OpOverload) -> Way | None:
    """An op's in-place twin has its rule."""
    known, name = _daemon.known_ops(), _name_of(op)
    way = known.get(name) or known.get(re.sub(r"^(\w+\.\w+)_(?=\.|$)", r"\1", name))
    return Way(way) if way else None


def has_rule(op: _private.OpOverload) -> bool:
    return _daemons_way(op) is not None


@functools.cache
def _default(op: _private.OpOverload) -> Ruling:
    if op is torch.ops.aten.scaled_dot_product_attention.default:
        return Ruling(Way.EXPAND, "PyTorch chooses its kernel")
    if way := _daemons_way(op):
        return Ruling(way, "the daemon has a rule for it")
    if _private.is_composite(op):
        return Ruling(Way.EXPAND, "it has no rule, and is made of other ops")
    if op.is_view:
        return Ruling(Way.COMPILE, "it is a view, which its strides describe")
    if op.name().startswith("aten::_foreach_"):
        return Ruling(Way.COMPILE, "it has the rule of the op for one element")
    return Ruling(Way.PYTORCH, "there is no rule for it")


def is_left_to_pytorch(op: _private.OpOverload) -> bool:
    return _default(op).way is Way.PYTORCH


class Rules:
    def __init__(self, overrides: Any = None) -> None:
        self.overrides = {} if overrides is None else overrides
        if not isinstance(self.overrides, Mapping) or not all(
            isinstance(key, str) for key in self.overrides
        ):
            raise ValueError(
                "gcd: op_rules must be a dict whose keys are ops' names or modules' paths"
            )
        for key, way in self.overrides.items():
            if way not in _OVERRIDES:
                known = ", ".join(map(repr, _OVERRIDES))
                raise ValueError(f"gcd: unknown rule {way!r} for {key}; known: {known}")

    def _override(self, op: _private.OpOverload, node: torch.fx.Node) -> str | None:
        keys = [str(op), str(op.overloadpacket)]
        for path in _places.module_paths(node):
            words = path.split(".")
            keys += [".".join(words[:count]) for count in range(len(words), 0, -1)]
        return next((key for key in keys if key in self.overrides), None)

    def lookup(self, op: _private.OpOverload, node: torch.fx.Node) -> Ruling:
        key = self._override(op, node) if self.overrides else None
        way = Way(self.overrides[key]) if key else None
        ruling = _default(op)
        # A view has no work to leave to PyTorch, and a composite that may be one is not told apart.
        if (way is Way.EXPAND and _private.is_composite(op)) or (
            way is Way.PYTORCH and not op.is_view and has_rule(op)
        ):
            ruling = Ruling(way, f"op_rules says so for {key}")
        if _daemon.log.isEnabledFor(logging.DEBUG):
            place = _places.describe(node)
            _daemon.log.debug("gcd: %s (%s): %s, as %s", op, place, ruling.way.value, ruling.reason)
        return ruling
