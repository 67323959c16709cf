"""Turns what a trace has looked at into facts."""

from collections.abc import Iterable
from types import FunctionType
from typing import Any

import torch

from torch_gcd._private.frames import Frame
from torch_gcd._private.restore.history import History, history_of
from torch_gcd._private.restore.sources import Source, is_in_module, is_lasting
from torch_gcd._private.restore.tracing import Look, Trace
from torch_gcd._restore.code import is_users, title_of, with_nested, words_in
from torch_gcd._restore.describe import ATOMS, Describer
from torch_gcd._restore.entry import Doubt, Fact
from torch_gcd._restore.facts import TRAITS, Observer
from torch_gcd._restore.places import Locator

# These are no part of the description of a class or a function, and Dynamo has no guard on them.
_NOTES = ("__annotations__", "__doc__", "__module__", "__name__", "__qualname__")


def is_plain(value: Any) -> bool:
    if type(value) is dict:
        return is_plain(list(value.items()))
    return all(map(is_plain, value)) if type(value) in (tuple, list) else type(value) in ATOMS


class Gatherer:
    def __init__(self, frame: Frame, trace: Trace) -> None:
        self.frame, self.trace, self.locator = frame, trace, Locator(frame, trace)
        self.places = self.locator.places
        self.words: set[str] = set().union(*map(words_in, trace.codes))  # of all the traced code
        self.statics: set[int] = set()
        self.history: History = {}  # as the trace has left it, of the values that it used
        self._facts: dict[tuple[str, int, str], Fact] = {}
        self._whole_history = history_of(frame)
        self._masks: dict[int, Any] = {}  # by the id of a tensor

    @property
    def facts(self) -> list[Fact]:
        return list(self._facts.values())

    def gather(self) -> None:
        guards, looks = self.trace.guards, self.trace.looks
        for look in self.trace.earlier_looks + ([] if guards else looks):
            self._add_look(look._replace(is_firm=False))
        if not guards:
            return
        for look in looks:
            self._add_look(look)
        for source in filter(is_lasting, guards.masks):
            self._masks[id(self.places[self.locator.of_source(source)])] = guards.masks[source]
        for aspect, subject, *_ in looks:
            if aspect in ("outline", "identity") and isinstance(subject, Source):
                self._add_input(subject)

    def add_object(self, value: Any) -> int:
        """For one that the outcome refers to."""
        place = self.locator.of_object(value)
        self.add("outline", place)
        if isinstance(value, torch.Tensor):
            self._add_tensor(place)
        return place

    def add(self, aspect: str, place: int, detail: Any = None) -> None:
        self._facts.setdefault((aspect, place, repr(detail)), Fact(aspect, place, detail))

    def _add_look(self, look: Look) -> None:
        aspect, subject, detail, is_firm = look
        if subject is None:
            return
        try:
            find = self.locator.of_source if isinstance(subject, Source) else self.locator.of_object
            place = find(subject)
            if aspect == "member" and not is_plain(detail):
                aspect, detail = "keys" if hasattr(self.places[place], "keys") else "value", None
            if aspect == "result" and not is_plain(detail):
                raise Doubt(f"Dynamo takes a result of {self.places.spell(place)} for a constant")
        except Doubt:
            if is_firm:
                raise
            return
        if is_firm or self._can_observe(Fact(aspect, place, detail)):
            self.add(aspect, place, detail)
        else:
            self.add("outline", place)

    def _can_observe(self, fact: Fact) -> bool:
        value = self.places[fact.place]
        is_easy = (
            fact.aspect in ("outline", "type") or type(value) in ATOMS or isinstance(value, type)
        )
        try:
            return is_easy or bool(Observer(self.places, {}).observe(fact))
        except Exception:
            return False

    def _add_input(self, source: Source) -> None:
        place = self.locator.of_source(source)
        if isinstance(value := self.places[place], torch.Tensor):
            self._add_tensor(place)
            if isinstance(value, torch.nn.Parameter) or is_in_module(source):
                self.statics.add(place)
        elif isinstance(value, type | FunctionType) and (asked := self._among_words(_NOTES)):
            self.add("notes", place, asked)
        if source.name in self._whole_history:
            self.history[source.name] = self._whole_history[source.name]
            self.add("variation", place, source.name)

    def _add_tensor(self, place: int) -> None:
        tensor = self.places[place]
        masks = self._masks.get(id(tensor)) or (tuple(tensor.shape), tensor.stride())
        self.add("tensor", place, (*masks, self._among_words(TRAITS)))

    def _among_words(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if name in self.words)

    def observe(self, history: History) -> tuple[list[bytes], Describer]:
        """`history` is from before the trace, which is when a later process will look."""
        observer, digests = Observer(self.places, history), []
        for fact in self.facts:
            try:
                digests.append(observer.observe(fact))
            except Doubt as doubt:
                raise Doubt(f"it uses {self.places.spell(fact.place)}, and {doubt}") from None
        self._require_traced_code(observer.describer)
        return digests, observer.describer

    def _require_traced_code(self, describer: Describer) -> None:
        """Dynamo can come by a function in ways that leave no source."""
        roots = self.frame.code, *describer.codes.values()
        covered = {id(code) for root in roots for code in with_nested(root)}
        for code in self.trace.codes:
            if id(code) not in covered and is_users(code):
                raise Doubt(f"another process could not tell whether {title_of(code)} has changed")
