"""Pickles the body of an entry, which is tied to the process that traced it in three ways.

Objects of the user's are replaced by their places. The globals that Dynamo has made up get new
names at each load, so that they meet no others. And whatever needs more than data to come to life
is made by a method of the loader.
"""

import dataclasses
import io
import marshal
import pickle
import sys
import types
import uuid
from collections.abc import Callable
from typing import Any

import torch

from torch_gcd._assembly import Assembled, Parts, assemble
from torch_gcd._options import Options
from torch_gcd._pipeline import Compilation
from torch_gcd._private.dynamo import hidden_from_dynamo
from torch_gcd._private.restore import outcomes
from torch_gcd._private.restore.sources import Source, reduce_source
from torch_gcd._restore.beneath import add_facts_beneath
from torch_gcd._restore.code import is_stock
from torch_gcd._restore.describe import ATOMS
from torch_gcd._restore.entry import Body, Doubt
from torch_gcd._restore.gather import Gatherer
from torch_gcd._restore.graphs import Piece, SavedGraph
from torch_gcd._restore.places import Places
from torch_gcd._run.compiled import CompiledGraph, StandIn
from torch_gcd._watcher import Watcher

_IMMUTABLE = {*ATOMS, tuple, frozenset, slice}
_CONTAINERS = {list, dict, set, types.CodeType}
_LOADER = object()


@dataclasses.dataclass
class GraphFunction:
    """Stands for the global through which Dynamo's code calls what the backend returned."""

    function: Any


def _is_importable(value: Any) -> bool:
    module = getattr(value, "__module__", None) or ""
    found: Any = sys.modules.get(module)
    for word in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, word, None)
    return found is value and (is_stock(module) or module.startswith("torch_gcd."))


def _is_class_method(value: Any) -> bool:
    """Pickle saves one as its class and its name. Dynamo makes named tuples by one."""
    is_bound = type(value) is types.MethodType and isinstance(value.__self__, type)
    return is_bound and getattr(value.__self__, value.__name__, None) == value


class Saver(pickle.Pickler):
    def __init__(self, gatherer: Gatherer, assembled: Assembled) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._gatherer, self._assembled = gatherer, assembled
        self._frame, self._trace = gatherer.frame, gatherer.trace
        self._nested = {id(x): i for i, x in enumerate(self._frame.code.co_consts)}
        self._scopes = {id(x) for x in self._trace.installed.values() if type(x) is dict}
        self._constants: set[int] = set()
        self.sources: list[str] = []  # the text of each graph

    def save(self, body: Body) -> bytes:
        self.dump(body)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is str and value in self._trace.installed:
            return "name", value.encode()
        if kind in _IMMUTABLE:
            return None
        if value is _LOADER:
            return "loader", 0
        if kind is types.CodeType and id(value) in self._nested:
            return "constant", self._nested[id(value)]
        if self._gatherer.locator.has_met(value) or not self._is_self_contained(value):
            return "place", self._gatherer.add_object(value)
        return None

    def _is_self_contained(self, value: Any) -> bool:
        kind = type(value)
        if kind in _CONTAINERS:
            return id(value) not in self._scopes and not (kind is dict and "__builtins__" in value)
        return (
            kind.__module__.startswith(("torch_gcd.", *outcomes.DATA_MODULES))
            or id(value) in self._assembled
            or id(value) in self._constants
            or isinstance(value, torch.fx.GraphModule)
            or id(outcomes.resume_code_in(value)) in self._trace.resumes
            or bool(outcomes.piece_in(value))
            or _is_importable(value)
            or _is_class_method(value)
            or value is types.NoneType
        )

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Source):
            return reduce_source(value)
        if id(value) in self._assembled:
            return self._reduce_graph(self._assembled[id(value)][1])
        if id(value) in self._constants:
            geometry = tuple(value.shape), value.stride()
            return _make_tensor, (value.tolist(), *geometry, value.dtype, value.device)
        if isinstance(value, types.CodeType):
            return self._reduce_code(value)
        if isinstance(value, GraphFunction):
            return hidden_from_dynamo, (value.function,)
        if isinstance(value, torch.fx.GraphModule):
            saved = SavedGraph.of(value)
            return SavedGraph, (saved.nodes, saved.attributes)
        if piece := outcomes.piece_in(value):
            return Piece, piece
        if id(code := outcomes.resume_code_in(value)) in self._trace.resumes:
            return Loader.resume_function, (_LOADER, code)
        return NotImplemented

    def _reduce_graph(self, parts: Parts) -> Any:
        compiled = parts.compiled.function if isinstance(parts.compiled, StandIn) else None
        if not isinstance(compiled, CompiledGraph):
            raise Doubt("its graph goes through AOTAutograd, or is cut into pieces")
        assert compiled.runner
        module = parts.eager.__self__  # type: ignore[attr-defined]
        add_facts_beneath(self._gatherer, module)
        self._constants.update(map(id, compiled.inputs.constants))
        self.sources.append(compiled.source)
        key = compiled.runner.program.summary["key"]
        return Loader.graph, (_LOADER, dataclasses.replace(parts, eager=module), compiled, key)

    def _reduce_code(self, code: types.CodeType) -> Any:
        if id(code) not in self._trace.resumes:
            bare = code.replace(co_consts=(), co_names=())
            return _make_code, (marshal.dumps(bare), code.co_consts, code.co_names)
        parent, line, *key = self._trace.resumes[id(code)]
        if parent is not self._frame.code:
            raise Doubt("it has a graph break inside a function that it calls")
        return Loader.resume_code, (_LOADER, line - parent.co_firstlineno, *key)


def _make_code(bare: bytes, constants: Any, names: Any) -> Any:
    return marshal.loads(bare).replace(co_consts=constants, co_names=names)


def _make_tensor(elements: Any, sizes: Any, strides: Any, dtype: Any, device: Any) -> torch.Tensor:
    with torch.inference_mode(False):
        tensor = torch.empty_strided(sizes, strides, dtype=dtype, device=device)
        return tensor.copy_(torch.tensor(elements, dtype=dtype, device="cpu").reshape(sizes))


class Loader(pickle.Unpickler):
    """Unless it `runs`, it asks nothing of the daemon, and the graphs cannot be called."""

    def __init__(self, data: bytes, places: Places, runs: bool) -> None:
        super().__init__(io.BytesIO(data))
        self._places, self._frame, self._runs = places, places.frame, runs
        self._suffix = uuid.uuid4().hex
        self.graphs = 0

    def load_body(self) -> Body:
        try:
            return self.load()  # type: ignore[no-any-return]
        finally:
            self.memo.clear()  # it leads back here, and would keep the frame's tensors alive

    def persistent_load(self, reference: Any) -> Any:
        kind, which = reference
        if kind == "name":
            return sys.intern(f"{which.decode()}_{self._suffix}")
        if kind == "constant":
            return self._frame.code.co_consts[which]
        return self._places[which] if kind == "place" else self

    def resume_code(self, line: int, *key: Any) -> types.CodeType:
        return outcomes.resume_code(self._frame.code, self._frame.code.co_firstlineno + line, *key)

    def resume_function(self, code: types.CodeType) -> Any:
        return outcomes.resume_function(code, self._frame.globals)

    def graph(self, parts: Parts, compiled: CompiledGraph, key: str) -> Callable[..., Any]:
        if not self._runs:
            return parts.eager
        choices = self._frame.choices
        options = Options.read(choices.get("mode"), choices.get("options", {}))
        compilation = Compilation.begin(parts.device, parts.names, options, Watcher())
        program = compilation.request(compiled.source)
        if program.summary["key"] != key:
            raise Doubt("the daemon's compiler or its target has changed")
        compiled.load(program, compilation.recordings)
        self.graphs += 1
        return assemble(parts, compilation.pending)
