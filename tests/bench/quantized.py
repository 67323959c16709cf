"""Linear layers with integer weights, written as plain tensor code."""

import torch
import torch.nn.functional as F


class Int8Linear(torch.nn.Module):
    """One scale for each row."""

    def __init__(self, linear):
        super().__init__()
        weight = linear.weight.detach()
        self.register_buffer("scale", weight.abs().amax(1) / 127)
        levels = (weight / self.scale[:, None]).round().clamp(-127, 127)
        self.register_buffer("weight", levels.to(torch.int8))

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scale


class Int4Linear(torch.nn.Module):
    """Two neighbours in a byte, the first in its low half, and one scale for each group."""

    GROUP = 128

    def __init__(self, linear):
        super().__init__()
        width = min(self.GROUP, linear.in_features)
        groups = linear.weight.detach().unflatten(1, (-1, width))
        self.register_buffer("scale", groups.abs().amax(2, keepdim=True) / 7)
        levels = ((groups / self.scale).round().clamp(-8, 7) + 8).to(torch.uint8).flatten(1)
        self.register_buffer("weight", levels[:, 0::2] | levels[:, 1::2] << 4)

    def forward(self, x):
        levels = torch.stack([self.weight & 15, self.weight >> 4], -1)
        groups = levels.view(*self.scale.shape[:2], -1).to(x.dtype) - 8
        return F.linear(x, (groups * self.scale).flatten(1))


def quantize(model, kind):
    """For a model whose linear layers have no bias."""
    for name, module in list(model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, kind(module))
    return model
