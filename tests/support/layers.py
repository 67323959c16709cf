"""A stack of equal blocks, of which one does something more."""

import inspect

import torch
from torch import nn

from support.checks import DEVICE

DEPTH, ODD_ONE = 8, 5


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.scale, self.extra = nn.Parameter(torch.rand(4) + 0.5), extra

    def forward(self, x):
        x = x * self.scale
        return self.extra(x) if self.extra else x


class Stack(nn.Module):
    """It starts with a sine, which is what a planted fault spoils."""

    def __init__(self, extra):
        super().__init__()
        self.blocks = nn.ModuleList(Block(extra if i == ODD_ONE else None) for i in range(DEPTH))
        self.to(DEVICE)

    def forward(self, x):
        x = x.sin()
        for block in self.blocks:
            x = block(x)
        return x


def last_line_of(function):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getsourcefile(function)}:{first + len(lines) - 1}"
