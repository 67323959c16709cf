"""PyTorch's flags for matrix products, which monkeypatch cannot restore."""

from contextlib import contextmanager

import torch


@contextmanager
def matmul_flag(name, value):
    before = getattr(torch.backends.cuda.matmul, name)
    setattr(torch.backends.cuda.matmul, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, name, before)
