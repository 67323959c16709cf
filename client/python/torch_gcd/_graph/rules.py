"""What becomes of each op: the one place that decides it, and the user's say in that."""

import enum
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_gcd import _daemon
from torch_gcd._errors import warn_once
from torch_gcd._graph.graph import ATTACH, Call
from torch_gcd._graph.origins import module_paths, origin_of
from torch_gcd._private.ops import OpOverload, has_kernel_from_user, is_composite
from torch_gcd._settings import log
from torch_gcd._triton.launch import Launch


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


@functools.cache
def _facts_of(op: OpOverload) -> list[str]:
    """Its row in the daemon's table, or else the row for all its overloads."""
    table = _daemon.op_table()
    names = str(op).removesuffix(".default"), f"{op.overloadpacket}.*"
    return next((table[name] for name in names if name in table), [Way.PYTORCH.value])


def has_flag(op: Any, flag: str) -> bool:
    """daemon/compiler/lower/rule.h says what the flags mean."""
    return isinstance(op, OpOverload) and flag in _facts_of(op)[1:]


def daemon_takes_backwards() -> bool:
    return str(ATTACH) in _daemon.op_table()


def daemon_takes_kernels() -> bool:
    return Launch.OP in _daemon.op_table()


def has_rule(op: OpOverload) -> bool:
    return Way(_facts_of(op)[0]) is not Way.PYTORCH and not has_flag(op, "on_lists")


@functools.cache
def _default(op: OpOverload) -> Ruling:
    if op is torch.ops.aten.scaled_dot_product_attention.default:
        return Ruling(Way.EXPAND, "PyTorch chooses its kernel")
    if has_rule(op):
        return Ruling(Way(_facts_of(op)[0]), "the daemon has a rule for it")
    if is_composite(op):
        return Ruling(Way.EXPAND, "it has no rule, and is made of other ops")
    if op.is_view:
        return Ruling(Way.COMPILE, "it is a view, which its strides describe")
    if has_flag(op, "on_lists"):
        return Ruling(Way.COMPILE, "it has the rule of the op for one element")
    return Ruling(Way.PYTORCH, "there is no rule for it")


def is_left_to_pytorch(op: OpOverload) -> bool:
    return _default(op).way is Way.PYTORCH


def warn_of_ignored_kernel(call: Call, device: torch.device) -> None:
    op = call.op
    if call.opaque or not isinstance(op, OpOverload):
        return
    if has_rule(op) and has_kernel_from_user(op, device):
        warn_once(
            f"gcd: {op} is compiled by its stock meaning, and not as the kernel that is registered "
            f'over it. To run that, give op_rules {{"{op}": "pytorch"}}'
        )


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

    def leaving_draws(self) -> "Rules":
        """These rules, but with every random number drawn by PyTorch."""
        drawing = (name for name, facts in _daemon.op_table().items() if "draws" in facts)
        names = (name.split(".")[1] for name in drawing)
        packets = (f"aten.{name}" for name in names if hasattr(torch.ops.aten, name))
        return Rules({**self.overrides, **dict.fromkeys(packets, "pytorch")})

    def _override(self, op: OpOverload, node: torch.fx.Node) -> str | None:
        keys = [str(op), str(op.overloadpacket)]
        for path in module_paths(node):
            words = path.split(".")
            keys += [".".join(words[:count]) for count in range(len(words), 0, -1)]
        return next((key for key in keys if key in self.overrides), None)

    def lookup(self, op: OpOverload, node: torch.fx.Node) -> Ruling:
        key = self._override(op, node) if self.overrides else None
        way = Way(self.overrides[key]) if key else None
        ruling = _default(op)
        # A view has no work to leave to PyTorch, and a composite that may be one is not told apart.
        if (way is Way.EXPAND and is_composite(op)) or (
            way is Way.PYTORCH and not op.is_view and has_rule(op)
        ):
            ruling = Ruling(way, f"op_rules says so for {key}")
        if log.isEnabledFor(logging.DEBUG):
            place = origin_of(node)
            log.debug("gcd: %s (%s): %s, as %s", op, place, ruling.way.value, ruling.reason)
        return ruling
