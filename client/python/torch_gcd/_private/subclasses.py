"""Tensor subclasses that wrap other tensors, and can be taken apart and put together again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def is_wrapper(value: Any) -> bool:
    return is_traceable_wrapper_subclass(value) and not value.is_nested  # type: ignore[attr-defined]


def paths_in(wrapper: Any) -> Iterator[str]:
    """The dotted name of each plain tensor inside."""
    for name in wrapper.__tensor_flatten__()[0]:
        inner = getattr(wrapper, name)
        yield from (f"{name}.{path}" for path in paths_in(inner)) if is_wrapper(inner) else [name]


@dataclass
class Wrapping:
    """All there is to a wrapper but its *parts*: its plain tensors, sizes and strides."""

    kind: Any
    context: Any
    rank: int
    inner: dict[str, "Wrapping | None"]

    @staticmethod
    def take_apart(wrapper: Any, parts: list[Any]) -> "Wrapping | None":
        if not is_wrapper(wrapper):
            parts.append(wrapper)
            return None
        names, context = wrapper.__tensor_flatten__()
        inner = {name: Wrapping.take_apart(getattr(wrapper, name), parts) for name in names}
        parts += (*wrapper.shape, *wrapper.stride())
        return Wrapping(type(wrapper), context, wrapper.dim(), inner)

    def put_together(self, parts: Iterator[Any]) -> Any:
        inner = {
            name: wrapping.put_together(parts) if wrapping else next(parts)
            for name, wrapping in self.inner.items()
        }
        sizes, strides = (tuple(next(parts) for _ in range(self.rank)) for _ in range(2))
        return self.kind.__tensor_unflatten__(inner, self.context, torch.Size(sizes), strides)
