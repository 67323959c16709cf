"""Makes an entry of a trace."""

import os
import re
from types import CodeType
from typing import Any

from torch_gcd._assembly import Assembled
from torch_gcd._private.frames import Frame
from torch_gcd._private.restore.history import History
from torch_gcd._private.restore.outcomes import Skip, code_in, graph_function_in
from torch_gcd._private.restore.tracing import Trace
from torch_gcd._restore.code import digest, is_users, strings_in, title_of
from torch_gcd._restore.describe import Describer
from torch_gcd._restore.entry import Body, Doubt, Entry
from torch_gcd._restore.facts import ENVIRONMENT
from torch_gcd._restore.gather import Gatherer
from torch_gcd._restore.pickling import GraphFunction, Saver

# Any program may have shorter strings by chance.
_SHORTEST_READ, _SHORTEST_UNREAD = 4, 16


def _refuse_addresses(code: CodeType, trace: Trace) -> None:
    """Python and PyTorch only keep tables by id(), and the facts say which objects are one."""
    if hasher := next(filter(is_users, trace.hashers), None):
        raise Doubt(f"{title_of(hasher)} calls id() or hash(), which differ between processes")
    if any(" at 0x" in text for text in strings_in(code.co_consts)):
        raise Doubt("it spells out an object's address")
    if any(name in condition for name in trace.installed for condition in trace.conditions):
        raise Doubt("a symbolic size is in a global that has no module")


def _body(code: CodeType, gatherer: Gatherer) -> Body:
    trace = gatherer.trace
    assert trace.guards
    mentions = " ".join([*code.co_names, *(check.source.name for check in trace.guards.checks)])
    installed = {}
    for name in (name for name in trace.kept if name in mentions):
        function = graph_function_in(name, trace.installed[name])
        installed[name] = trace.installed[name] if function is None else GraphFunction(function)
    return Body(code.replace(co_filename=""), installed, trace.guards, gatherer.history)


def _refuse_environment(gatherer: Gatherer, code: CodeType | None) -> None:
    """Facts are digests. But Dynamo may have made a constant or a key of a variable's value."""
    places = gatherer.places
    bases = {i: base for i, (base, _) in enumerate(places.steps) if base >= 0}
    read = [places[i] for i, base in bases.items() if places[base] is ENVIRONMENT]
    values = {value for value in strings_in(read) if len(value) >= _SHORTEST_READ}
    values |= {value for value in os.environ.values() if len(value) >= _SHORTEST_UNREAD}
    texts = [step for _, step in places.steps] + [repr(fact.detail) for fact in gatherer.facts]
    text = "\n".join([*texts, *strings_in(code.co_consts if code else ())])
    if any(value in text for value in values - gatherer.words):
        raise Doubt("its entry would hold the value of an environment variable")


def _summary(body: Body, sources: list[str], trace: Trace) -> dict[str, bytes]:
    """Two traces of one frame agree in this, whatever names Dynamo has made up."""
    made_up = re.compile("|".join(map(re.escape, sorted(trace.installed, key=len, reverse=True))))
    code, guards = body.code, body.guards

    def plain(value: Any) -> str:
        return made_up.sub("a global", repr(value))

    constants = [Describer().roughly(constant) for constant in code.co_consts]
    checks = {plain((c.source.name, c.kind)) for c in guards.checks if not c.is_incidental}
    return {
        "bytecode": digest(plain((code.co_code, code.co_names, constants))),
        "graphs": digest(sources),
        "guards": digest((sorted(checks), sorted(trace.conditions))),
    }


def make_entry(
    frame: Frame,
    trace: Trace,
    outcome: Any,
    assembled: Assembled,
    history: History,
    seconds: float,
) -> Entry:
    """`outcome` is what the trace returned or raised, and `history` is from before it."""
    gatherer, code = Gatherer(frame, trace), code_in(outcome)
    saved: Skip | bytes
    if code:
        if trace.doubt:
            raise Doubt(trace.doubt)
        _refuse_addresses(code, trace)
        gatherer.gather()
        body, saver = _body(code, gatherer), Saver(gatherer, assembled)
        saved = saver.save(body)
        summary = _summary(body, saver.sources, trace)
        aliases = trace.imports.keys() - trace.installed.keys()
        imports = {name: gatherer.locator.of_module(trace.imports[name]) for name in aliases}
    elif skip := Skip.of(outcome, frame):  # plain Python is never wrong, so doubts do not matter
        gatherer.gather()
        saved, summary, imports = skip, {"bytecode": digest(skip)}, {}
    else:
        raise Doubt("its trace failed")
    _refuse_environment(gatherer, code)
    digests, describer = gatherer.observe(history)
    return Entry(
        steps=gatherer.places.steps,
        facts=gatherer.facts,
        digests=digests,
        definitions=describer.definitions,
        imports=imports,
        statics=sorted(gatherer.statics),
        conditions=trace.conditions,
        outcome=saved,
        summary=summary,
        seconds=seconds,
    )
