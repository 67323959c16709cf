"""Where in the user's program a node comes from. The daemon never learns this."""

import re

import torch

from torch_gcd._private import PYTORCHS_FILES


def module_paths(node: torch.fx.Node) -> list[str]:
    """From the innermost, as in named_modules(). Dynamo spells one as L['self'].layers[0].mlp."""
    paths = []
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    for spelling, _ in stack.values():
        words = re.findall(r"\w+", spelling)[2:]
        paths.append(".".join(word for word in words if word not in ("_modules", "_orig_mod")))
    return paths[::-1]


def module_of(node: torch.fx.Node) -> str:
    return next(iter(module_paths(node)), "")


def line_of(node: torch.fx.Node) -> str:
    """The innermost that is not PyTorch's own, as FILE:LINE."""
    frames = re.findall(r'File "([^"]*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(PYTORCHS_FILES)] or frames
    return ":".join(frames[-1]) if frames else ""


def describe(node: torch.fx.Node) -> str:
    return ", ".join(filter(None, (module_of(node), line_of(node)))) or node.name
