"""torch_gcd.explain()"""

import time
from collections.abc import Callable
from typing import Any

from torch_gcd import _stats


def explain(model: Callable[..., Any], *inputs: Any, **named_inputs: Any) -> None:
    """Compiles the model, calls it once, and prints what gcd made of it. A model that has been
    through torch.compile keeps its options. It begins and ends with torch.compiler.reset()."""
    import torch

    from torch_gcd import _compilation, _private
    from torch_gcd._debug import report

    compiled = model if _private.is_compiled(model) else torch.compile(model, backend="gcd")
    torch.compiler.reset()
    compilations: list[_compilation.Compilation] = []
    token, before, started = (
        _compilation.collected.set(compilations),
        _stats.stats(),
        time.perf_counter(),
    )
    try:
        compiled(*inputs, **named_inputs)
        seconds = time.perf_counter() - started
    finally:
        _compilation.collected.reset(token)
        torch.compiler.reset()
    spent = {name: value - before[name] for name, value in _stats.stats().items()}
    print(report.write(compilations, seconds, spent))
