"""The sizes and numbers that a function has been called with. Dynamo makes a symbol of each that
has varied, so they decide what a trace gives."""

import copy
import inspect
from typing import Any

import torch
from torch._dynamo import pgo

from torch_gcd._private.frames import Frame

History = dict[str, Any]  # by the name of a source
_IS_KEPT_BY_CLOSURE = "closure" in inspect.signature(pgo.CodeId.make).parameters


def _kept_for(frame: Frame) -> Any:
    closure = [frame.arguments["closure"]] if _IS_KEPT_BY_CLOSURE else []
    return pgo.get_code_state()[pgo.CodeId.make(frame.code, *closure)].automatic_dynamic


def history_of(frame: Frame) -> History:
    return {name: copy.copy(seen) for name, seen in _kept_for(frame).items()}


def add_history(frame: Frame, history: History) -> None:
    kept = _kept_for(frame)
    for name, seen in history.items():
        kept[name] |= seen


def variation(history: History, name: str, value: Any) -> Any:
    """Which of the value's numbers would now count as varying."""
    seen = history.get(name, pgo.FrameStateSizeEntry())
    if not torch.is_tensor(value):
        return seen.scalar is not pgo.auto_unset and seen.scalar != value
    sizes = value.shape if seen.size is pgo.auto_unset else seen.size
    if sizes is pgo.auto_dynamic or len(sizes) != value.dim():
        return True
    return [old != new for old, new in zip(sizes, value.shape, strict=True)]
