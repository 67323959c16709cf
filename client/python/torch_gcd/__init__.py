"""The "gcd" backend for torch.compile. Installing the package registers it: no import is needed.

The tools' scripts import this, so it must not import PyTorch.
"""

from torch_gcd._debug.bisect import Finding, bisect
from torch_gcd._debug.explain import explain
from torch_gcd._default import set_default
from torch_gcd._errors import GcdError, GcdWarning
from torch_gcd._export import export
from torch_gcd._stats import stats

__all__ = [
    "Finding",
    "GcdError",
    "GcdWarning",
    "bisect",
    "explain",
    "export",
    "set_default",
    "stats",
]
