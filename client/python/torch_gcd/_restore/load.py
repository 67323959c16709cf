"""Gives Dynamo the outcome that an entry holds, if the entry suits the frame."""

from typing import Any

from torch_gcd import _stats
from torch_gcd._private.frames import Frame
from torch_gcd._private.restore.guards import build_guards, failing_condition
from torch_gcd._private.restore.history import History, add_history
from torch_gcd._private.restore.outcomes import Skip, install_globals, outcome_with
from torch_gcd._private.restore.state import mark_static
from torch_gcd._restore.entry import Doubt, Entry
from torch_gcd._restore.facts import check_facts
from torch_gcd._restore.pickling import Loader
from torch_gcd._restore.places import NOTHING, Places


def _import_modules(entry: Entry, places: Places) -> None:
    for alias, place in entry.imports.items():
        module = places[place]
        if module is NOTHING or places.frame.globals.setdefault(alias, module) is not module:
            raise Doubt(f"the module {places.spell(place)} has changed")


def load_entry(entry: Entry, frame: Frame, history: History, runs: bool) -> Any:
    """Raises Doubt if it does not suit. Unless the outcome `runs`, a trace is to follow."""
    places = Places(frame, entry.steps)
    check_facts(entry, places, history)
    if isinstance(entry.outcome, Skip):
        return entry.outcome.outcome()
    _import_modules(entry, places)
    if condition := failing_condition(entry.conditions, frame):
        raise Doubt(f"it was saved for sizes where {condition}")
    loader = Loader(entry.outcome, places, runs)
    body = loader.load_body()
    own = frame.code
    code = body.code.replace(co_filename=own.co_filename, co_firstlineno=own.co_firstlineno)
    install_globals(frame, code, body.installed)
    if not (guards := build_guards(body.guards, entry.conditions, frame)):
        raise Doubt("one of Dynamo's guards fails")
    if runs:
        add_history(frame, body.history)
        for place in entry.statics:
            mark_static(places[place])
        _stats.add("direct", loader.graphs)
    return outcome_with(frame, code, guards)
