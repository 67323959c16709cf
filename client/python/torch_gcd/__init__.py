"""The "gcd" backend for torch.compile. Installing the package registers it: no import is needed."""

from torch_gcd._errors import GcdError, GcdWarning
from torch_gcd._stats import stats

__all__ = ["GcdError", "GcdWarning", "stats"]
