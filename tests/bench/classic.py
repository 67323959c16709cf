"""The classic suite: the models of support/suite.py, whose small versions the tests use too."""

from functools import partial

import torch
from support import oracle, suite
from workload import Inference, Training


class _Positional(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, first, second=None):
        return self.model(first) if second is None else self.model(first, second)


def _parts(model, inputs):
    return _Positional(oracle.perturb(model)), [
        dict(zip(("first", "second"), inputs, strict=False))
    ]


def _inference(name, device, small):
    model, x = suite.build(name, device, small=small)
    return Inference(*_parts(model, [x]))


def _training(name, device, small, dropout=True):
    model, inputs = suite.build_trainer(name, device, small, dropout)
    kinds = {type(module) for module in model.modules()}
    draws = dropout and torch.nn.Dropout in kinds
    return Training(
        *_parts(model, inputs),
        lambda out: out[0],
        narrowest=torch.bfloat16,
        parts=1 if small or torch.nn.BatchNorm2d in kinds else 4,
        without_dropout=partial(_training, name, device, small, False) if draws else None,
    )


WORKLOADS = {
    name: partial(_training if name in suite.TRAINING else _inference, name)
    for name in suite.WORKLOADS
}
