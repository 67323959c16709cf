"""The names that a directory gives to inputs, outputs and weights."""

from collections.abc import Container, Iterable
from typing import Any


def new_name(parts: Iterable[Any], taken: Container[str]) -> str:
    """It is printable, and neither taken nor the key that safetensors keeps for itself."""
    stem = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in ".".join(map(str, parts)))
    name, count = stem, 1
    while name in taken or name == "__metadata__":
        count += 1
        name = f"{stem}#{count}"
    return name
