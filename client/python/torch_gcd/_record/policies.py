"""Asks the policy of a selective checkpoint which results forward is to keep."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from torch_gcd._errors import NotDirect
from torch_gcd._private.ops import OpOverload, TorchDispatchMode, is_composite

_RECOMPUTES = (False, CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


class Policy(TorchDispatchMode):
    """A policy knows only the ops that composites are made of: `addmm`, and not `linear`."""

    def __init__(self, make_contexts: Callable[[], Any]) -> None:
        super().__init__()
        self._ask: Any = getattr(make_contexts()[0], "policy_fn", None)
        if not self._ask:
            raise NotDirect("higher_order_op", "a checkpoint has contexts that are no policy")
        self._keeps = False

    def keeps(self, op: OpOverload, args: Any, kwargs: Any) -> bool:
        """Whether it would keep the result of any of the op's parts."""
        self._keeps = False
        if is_composite(op) and torch.Tag.inplace_view not in op.tags:
            self.__torch_dispatch__(op, (), args, kwargs)
        else:
            self._note(op, args, kwargs)
        return self._keeps

    def _note(self, op: OpOverload, args: Any, kwargs: Any) -> None:
        if op.namespace != "prim" and op is not torch.ops.aten.detach.default:
            answer = self._ask(SelectiveCheckpointContext(is_recompute=False), op, *args, **kwargs)
            self._keeps |= answer not in _RECOMPUTES and not op.is_view

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        self._note(func, args, kwargs)
        return func(*args, **kwargs)
