"""torch_gcd.export(). Importing this must not import PyTorch."""

import os
from collections.abc import Mapping, Sequence
from typing import Any


def export(
    model: Any,
    args: Sequence[Any],
    dir: str | os.PathLike[str],
    *,
    targets: Sequence[str],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Mapping[str, Any] | None = None,
) -> None:
    """Writes a directory from which gcd-run and gcd.h run `model(*args, **kwargs)` without Python.

    `targets` are such as "sm_90" and "emu", and need no GPU. `dynamic_shapes` is as in
    torch.export: by an input's name, a torch.export.Dim for each dimension that may vary.
    The model is left as it is. docs/export.md has the rest."""
    from torch_gcd._export.main import write_export

    write_export(model, args, kwargs or {}, dir, targets, dynamic_shapes or {})
