"""Where in the user's program a node comes from. The daemon never learns this."""

import ast
import re

import torch

from torch_gcd._private.dynamo import PYTORCHS_FILES

# Dynamo spells a path as L['self'].layers[0].mlp, with getattr(..., 'a b') and ["it's"] among it.
_QUOTED = r"""(?:\[|, )(?P<literal>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\d+)[\])]"""
_DOTTED = r"""\.(?P<word>.+?)(?=[.\[]|, ['"]|$)"""
_PART = re.compile(f"{_QUOTED}|{_DOTTED}")


def _path_of(spelling: str) -> str:
    names = [word or str(ast.literal_eval(literal)) for literal, word in _PART.findall(spelling)]
    return ".".join(name for name in names[1:] if name not in ("_modules", "_orig_mod"))


def module_paths(node: torch.fx.Node) -> list[str]:
    """From the innermost, as in named_modules()."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return [_path_of(spelling) for spelling, _ in reversed(stack.values())]


def module_of(node: torch.fx.Node) -> str:
    return next(iter(module_paths(node)), "")


def line_of(node: torch.fx.Node) -> str:
    """The innermost that is not PyTorch's own, as FILE:LINE."""
    frames = re.findall(r'File "([^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(PYTORCHS_FILES)] or frames
    return ":".join(frames[-1]) if frames else ""


def origin_of(node: torch.fx.Node) -> str:
    return ", ".join(filter(None, (module_of(node), line_of(node)))) or node.name
