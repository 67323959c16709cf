"""Observes an *aspect* of the value at a place. A fact holds if it gives the saved digest."""

import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from torch_gcd._private.restore import state
from torch_gcd._private.restore.guards import Mask
from torch_gcd._private.restore.history import History, variation
from torch_gcd._private.restore.optimizers import Preparation
from torch_gcd._private.tensors import storage_of
from torch_gcd._restore.code import digest
from torch_gcd._restore.describe import ATOMS, C_CALLABLES, OPS, Describer
from torch_gcd._restore.entry import Doubt, Entry, Fact
from torch_gcd._restore.places import NOTHING, Places

ENVIRONMENT = getattr(os.environ, "_data", None)  # the dict behind it
# Dynamo takes these of a tensor for constants, and has no guard on them.
TRAITS: dict[str, Callable[[torch.Tensor], Any]] = {
    "_base": lambda x: x._base is None,
    "_is_view": lambda x: x._base is None,
    "_version": lambda x: x.is_inference() or x._version,
    "grad_fn": lambda x: type(x.grad_fn).__name__,
    "is_pinned": lambda x: x.is_pinned(),
    "output_nr": lambda x: x.output_nr,
    "retains_grad": lambda x: x.retains_grad,
    "storage_offset": lambda x: x.storage_offset(),
}
_DEFINITIONS = (type, types.FunctionType, types.CodeType, types.ModuleType, *OPS)
# Each look-up makes these afresh, so it means nothing whether two are one object.
_FLEETING = (types.MethodType, types.MappingProxyType, tuple, frozenset, *C_CALLABLES)


def _is_open_ended(mapping: dict[Any, Any]) -> bool:
    """Whether its keys differ between any two processes."""
    is_known = any(mapping is known for known in (sys.modules, ENVIRONMENT, state.PYTREE_TYPES))
    return is_known or dict.__contains__(mapping, "__name__")


def _is_pytorchs_class(key: Any) -> bool:
    return isinstance(key, type) and key.__module__.partition(".")[0] == "torch"


class Observer:
    """Each private method is an aspect. It takes the value and the fact's detail."""

    def __init__(self, places: Places, history: History) -> None:
        self.places, self.history, self.describer = places, history, Describer()

    def observe(self, fact: Fact) -> bytes:
        if (value := self.places[fact.place]) is NOTHING:
            return b""
        return digest(getattr(self, f"_{fact.aspect.replace(' ', '_')}")(value, fact.detail))

    def _type(self, value: Any, _: None) -> Any:
        return self.describer.of_class(type(value))

    def _value(self, value: Any, _: None) -> Any:
        return self.describer.exactly(value)

    def _notes(self, definition: Any, names: tuple[str, ...]) -> Any:
        return [self.describer.roughly(getattr(definition, name, None)) for name in names]

    def _text(self, value: Any, how: str) -> str:
        return re.sub(r" at 0x[0-9a-f]+", "", str(value) if how == "str" else repr(value))

    def _identity(self, value: Any, _: None) -> Any:
        has_sources = isinstance(value, torch.Tensor | torch.nn.Module | torch.optim.Optimizer)
        return self._outline(value, None), has_sources or self.describer.exactly(value)

    def _outline(self, value: Any, _: None) -> Any:
        """What Dynamo may assume of anything that it touches. Its parts have their own places."""
        kind, describer = type(value), self.describer
        if kind in ATOMS:
            return kind.__name__
        rank = None if issubclass(kind, _FLEETING) else describer.rank(value)
        if issubclass(kind, (*_DEFINITIONS, types.MethodType, *C_CALLABLES)):
            return rank, describer.exactly(value)
        parts = [rank, describer.of_class(kind)]
        if issubclass(kind, dict) and not _is_open_ended(value):
            parts.append(describer.roughly(list(dict.keys(value))))
        if issubclass(kind, torch.nn.Module):
            parts.append(state.hook_counts(value))
        if kind.__dictoffset__ and not issubclass(kind, torch.Tensor):
            parts.append(sorted(object.__getattribute__(value, "__dict__"), key=str))
        return parts

    def _tensor(self, x: torch.Tensor, detail: tuple[Mask, Mask, tuple[str, ...]]) -> Any:
        *masks, traits = detail
        geometry = [
            [None if known is None else n for n, known in zip(numbers, mask, strict=True)]
            for numbers, mask in zip((x.shape, x.stride()), masks, strict=True)
        ]
        sharing = self.describer.rank(x, ("storage", storage_of(x)))
        hidden = self.describer.roughly(state.hidden_traits(x))
        asked = [TRAITS[name](x) for name in traits]
        return x.dtype, x.device, x.requires_grad, x.is_leaf, geometry, sharing, hidden, asked

    def _variation(self, value: Any, name: str) -> Any:
        return variation(self.history, name, value)

    def _length(self, value: Any, _: None) -> Any:
        return self._type(value, None), len(value)

    def _position(self, iterator: Any, _: None) -> Any:
        return state.position_of(iterator)

    def _keys(self, mapping: Any, _: None) -> Any:
        if mapping is state.PYTREE_TYPES:
            return self._items(mapping, None)
        if isinstance(mapping, set | frozenset):
            raise Doubt("the order of a set of objects differs between processes")
        stored = list(dict.keys(mapping)) if isinstance(mapping, dict) else None
        return self.describer.exactly((list(mapping.keys()), stored))

    def _items(self, mapping: Any, _: None) -> Any:
        """PyTorch adds its own types to tables as its modules are imported, as by a trace."""
        own = (key for key in mapping if not _is_pytorchs_class(key))
        return [self.describer.roughly((key, mapping[key])) for key in own]

    def _member(self, container: Any, key: Any) -> bool:
        return (
            dict.__contains__(container, key) if isinstance(container, dict) else key in container
        )

    def _attribute(self, value: Any, name: str) -> bool:
        return hasattr(value, name)

    def _own_attribute(self, value: Any, name: str) -> bool:
        return name in value.__dict__

    def _functions(self, module: types.ModuleType, names: list[str]) -> list[str]:
        return [name for name in names if callable(vars(module).get(name))]

    def _result(self, function: Any, detail: tuple[Any, Any]) -> Any:
        args, kwargs = detail
        return self.describer.exactly(function(*args, **kwargs))

    def _optimizer(self, optimizer: Any, preparation: Preparation) -> None:
        """Facts are in the order of the trace. So if those before hold, a trace would do this."""
        preparation.apply(optimizer)


def _explain(entry: Entry, fact: Fact, observer: Observer) -> str:
    for title, digests in observer.describer.definitions.items():
        if not digests <= entry.definitions.get(title, digests):
            return f"{title} has changed"
    subject = observer.places.spell(fact.place)
    wordings = {
        "member": f"whether {subject} has {fact.detail!r} has changed",
        "attribute": f"whether {subject} has {fact.detail!r} has changed",
        "result": f"the result of {subject}() has changed",
        "variation": f"{subject} has had other sizes or values in this process",
    }
    return wordings.get(fact.aspect, f"{subject} has changed")


def check_facts(entry: Entry, places: Places, history: History) -> None:
    """Raises Doubt at the first that does not hold."""
    observer = Observer(places, history)
    for fact, expected in zip(entry.facts, entry.digests, strict=True):
        try:
            holds = observer.observe(fact) == expected
        except Exception:
            holds = False
        if not holds:
            raise Doubt(_explain(entry, fact, observer))
