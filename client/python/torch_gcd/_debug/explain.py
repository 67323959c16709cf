"""torch_gcd.explain()"""

import time
from collections.abc import Callable
from typing import Any

from torch_gcd import _stats
from torch_gcd._debug import collected


def explain(model: Callable[..., Any], *inputs: Any, **named_inputs: Any) -> None:
    """Compiles the model, calls it once, and prints what gcd made of it. A model that has been
    through torch.compile keeps its options. It begins and ends with torch.compiler.reset()."""
    import torch

    from torch_gcd._debug import report
    from torch_gcd._private.dynamo import is_compiled

    compiled = model if is_compiled(model) else torch.compile(model, backend="gcd")
    torch.compiler.reset()
    notes: list[Any] = []
    token, before, started = collected.set(notes), _stats.stats(), time.perf_counter()
    try:
        compiled(*inputs, **named_inputs)
        seconds = time.perf_counter() - started
    finally:
        collected.reset(token)
        torch.compiler.reset()
    spent = {name: value - before[name] for name, value in _stats.stats().items()}
    print(report.write(notes, seconds, spent))
