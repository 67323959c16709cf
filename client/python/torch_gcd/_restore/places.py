"""A *place* is a way to reach a value from a frame, which means the same in another process.

It is a number in a list of steps. A step is an earlier place or -1, and an expression in the value
`v` at that place, the frame's locals `L` and its globals `G`.
"""

import re
import sys
import weakref
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

from torch_gcd._private.frames import Frame
from torch_gcd._private.restore.sources import Source, compile_step, last_step, name_of_global
from torch_gcd._private.restore.state import qualified_name
from torch_gcd._private.restore.tracing import Trace
from torch_gcd._restore.entry import Doubt, Step

NOTHING = object()  # what is at a place that cannot be reached


class Places:
    def __init__(self, frame: Frame, steps: list[Step]) -> None:
        self.frame, self.steps = frame, steps
        self.values: dict[int, Any] = {}

    def __getitem__(self, place: int) -> Any:
        """A step may import a module, so none is taken until it is needed."""
        if place not in self.values:
            self.values[place] = self._reach(*self.steps[place])
        return self.values[place]

    def _reach(self, base: int, step: str) -> Any:
        if (value := self[base] if base >= 0 else None) is NOTHING:
            return NOTHING
        try:
            return compile_step(step)(value, self.frame.locals, self.frame.globals)
        except Exception:
            return NOTHING

    def spell(self, place: int) -> str:
        """Roughly as the program would."""
        base, step = self.steps[place]
        if base < 0:
            return re.sub(r"^(?:[LG]\[|module\()'([\w.]+)'[])]", r"\1", step)
        step = re.sub(r"^v\['(\w+)'\]$", r"v.\1", step) if self._is_table(base) else step
        text = re.sub(r"(?<![\w.'])v\b", lambda _: self.spell(base), step, count=1)
        return re.sub(r"\._(modules|parameters|buffers)\.", ".", text)

    def _is_table(self, place: int) -> bool:
        return self.steps[place][1] in ("v._modules", "v._parameters", "v._buffers")


class Locator:
    """Finds the places of what a trace has used."""

    def __init__(self, frame: Frame, trace: Trace) -> None:
        self.places, self._trace = Places(frame, []), trace
        self._numbers: dict[Step, int] = {}
        self._by_name: dict[str, int] = {}
        self._by_id: dict[int, int] = {}

    def add(self, base: int, step: str) -> int:
        if step == "v":
            return base
        if (base, step) not in self._numbers:
            place = self._numbers[base, step] = len(self.places.steps)
            self.places.steps.append((base, step))
            self._by_id.setdefault(id(self.places[place]), place)
        return self._numbers[base, step]

    def has_met(self, value: Any) -> bool:
        return id(value) in self._by_id

    def of_source(self, source: Source) -> int:
        if source.name not in self._by_name:
            self._by_name[source.name] = self._follow(source)
        return self._by_name[source.name]

    def _follow(self, source: Source) -> int:
        name = name_of_global(source) or ""
        if name in self._trace.installed:
            return self.of_object(self._trace.installed[name])
        if name in self._trace.imports:
            return self.of_module(self._trace.imports[name])
        base, step = last_step(source)
        return self.add(self.of_source(base) if base else -1, step)

    def of_module(self, name: str) -> int:
        return self.add(-1, f"module({name!r})")

    def of_object(self, value: Any) -> int:
        if not self.has_met(value):
            self._search(value)
        if not self.has_met(value):
            what = getattr(value, "__qualname__", None) or f"a {type(value).__qualname__}"
            raise Doubt(f"it uses {what}, which another process could not find")
        return self._by_id[id(value)]

    def _search(self, value: Any) -> None:
        if isinstance(value, weakref.ref):
            self.add(self.of_object(value()), "weak(v)")
        elif isinstance(value, ModuleType):
            self._search_name(value.__name__)
        elif isinstance(value, Enum):
            self.add(self.of_object(type(value)), f"v[{value.name!r}]")
        elif type(value) is dict:
            self._search_scope(value)
        elif callable(value) and hasattr(value, "__name__"):
            name = getattr(value, "__qualname__", value.__name__)
            self._search_name(f"{getattr(value, '__module__', '')}.{name}")
            if not self.has_met(value):
                self._search_name(qualified_name(value))

    def _search_name(self, name: str) -> None:
        words = name.split(".")
        for count in range(len(words), 0, -1):
            if (module := ".".join(words[:count])) in sys.modules:
                place = self.of_module(module)
                for word in words[count:]:
                    place = self.add(place, f"getattr(v, {word!r})")
                return

    def _search_scope(self, scope: dict[str, Any]) -> None:
        self.add(-1, "G")
        self.add(-1, "builtins_of(G)")
        name = scope.get("__name__")
        if getattr(sys.modules.get(name or ""), "__dict__", None) is scope:
            self.add(self.of_module(str(name)), "vars(v)")
        for place, value in () if self.has_met(scope) else list(self.places.values.items()):
            if type(value) is FunctionType and value.__globals__ is scope:
                self.add(place, "v.__globals__")
