"""What the tests of CUDA graphs share."""

import pytest
import torch
from torch import nn

from support import oracle
from support.checks import DEVICE, rand

WARNINGS_FAIL = pytest.mark.filterwarnings("error::torch_gcd.GcdWarning")
ROUTES = ["direct", "aot"]
LARGE = (260, 256)  # float32 tensors of this shape are past the size that is copied


def graphed(function, dynamic=False, **options):
    options = {"cudagraphs": True} | options
    return torch.compile(function, backend="gcd", dynamic=dynamic, options=options)


def mlp():
    layers = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 8)
    return oracle.perturb(nn.Sequential(*layers).to(DEVICE, torch.float64))


def batch(rows=4):
    return rand(rows, 8, dtype=torch.float64)


def assert_same_gradients(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def assign_data(model, kept):
    kept.append(model[2].weight.data)
    model[2].weight.data = torch.randn_like(model[2].weight)
