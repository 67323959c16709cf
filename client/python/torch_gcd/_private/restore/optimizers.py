"""While Dynamo traces an optimizer's step it also makes the optimizer's state, for real. The code
that it gives does not, so a restore must."""

from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.variables.optimizer import OptimizerVariable

from torch_gcd._private.dynamo import PYTORCHS_FILES

# Later releases put the flag back once the state is made.
_STAYS_CAPTURABLE = not hasattr(OptimizerVariable, "_safe_to_set_capturable")


def is_pytorchs(optimizer: Any) -> bool:
    code = getattr(optimizer._init_group, "__code__", None)
    is_own_class = type(optimizer).__module__.startswith("torch.optim.")
    return is_own_class and code is not None and code.co_filename.startswith(PYTORCHS_FILES)


def _hold(tensors: Any) -> None:
    for tensor in filter(torch.is_tensor, tensors):
        tensor._dynamo_static_input_type = "guarded"


@dataclass
class Preparation:
    lists: int | None = None  # if it makes state, how many lists _init_group() takes to fill

    def apply(self, optimizer: Any) -> None:
        """Doing it again changes nothing."""
        switched = []
        for group in optimizer.param_groups:
            _hold(group["params"])
            is_new = all(p.is_cuda and p not in optimizer.state for p in group["params"])
            if is_new and "capturable" in group:
                switched.append((group, group["capturable"]))
                group["capturable"] = True
        try:
            if self.lists is not None:
                self._make_state(optimizer, self.lists)
        finally:
            for group, flag in () if _STAYS_CAPTURABLE else switched:
                group["capturable"] = flag

    @staticmethod
    @torch.no_grad()
    def _make_state(optimizer: Any, lists: int) -> None:
        for group in optimizer.param_groups:
            optimizer._init_group(group, *([] for _ in range(lists)))
        for parameter, state in optimizer.state.items():
            if "step" in state and state["step"].is_cpu:
                state["step"] = state["step"].to(parameter.device)
            _hold(state.values())
