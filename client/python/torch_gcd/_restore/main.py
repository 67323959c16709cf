"""Restores a frame, or else traces and saves it. A failure to restore or save is no error."""

import logging
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch_gcd import _daemon, _stats
from torch_gcd._assembly import Assembled, noting_parts
from torch_gcd._errors import GcdError, complain
from torch_gcd._private.frames import Frame
from torch_gcd._private.restore.history import History, history_of
from torch_gcd._private.restore.state import obstacle
from torch_gcd._private.restore.tracing import Trace, watching
from torch_gcd._restore.code import title_of
from torch_gcd._restore.context import Context, context_of, difference, subject_of
from torch_gcd._restore.entry import Doubt, Entry
from torch_gcd._restore.load import load_entry
from torch_gcd._restore.save import make_entry
from torch_gcd._restore.store import Store, open_store
from torch_gcd._settings import cache_use, log
from torch_gcd._watcher import is_anyone_watching


class _Found(NamedTuple):
    name: str
    entry: Entry
    outcome: Any


def _own_seconds() -> float:
    """A clock that stands still during what a restore does not spare."""
    stats = _stats.stats()
    return time.perf_counter() - sum(stats[f"{p}_seconds"] for p in ("connect", "request", "load"))


def _reason(error: Exception) -> str:
    if not isinstance(error, Doubt):
        log.debug("gcd: restoring met an error", exc_info=error)
    return str(error) if isinstance(error, Doubt) else f"{type(error).__name__}: {error}"


def _require_restorable(frame: Frame) -> None:
    if cache_use() == "off":
        raise Doubt("GCD_CACHE is off")
    if is_anyone_watching():
        raise Doubt("a tool for debugging needs its graph")
    if frame.choices.get("options", {}).get("pre_grad_passes"):
        raise Doubt("nothing notes what its pre_grad_passes read")
    if reason := obstacle(frame):
        raise Doubt(reason)


def restore_or_trace(frame: Frame, verifies: bool) -> Any:
    with ExitStack() as exits:
        started = _own_seconds()
        try:
            with _stats.timed("restore"):
                _require_restorable(frame)
                context, history = context_of(frame), history_of(frame)
                store = exits.enter_context(open_store(subject_of(frame), context))
        except Exception as error:
            log.info("gcd: tracing and not saving %s: %s", title_of(frame.code), _reason(error))
            store = None
        if not store:
            return frame.trace()
        attempt = _Attempt(frame, store, context, history)
        if found := attempt.restore(runs=not verifies):
            _stats.add("frames_restored")
            log.info("gcd: restored %s", title_of(frame.code))
            if not verifies:
                _daemon.count_restore(found.entry.seconds - (_own_seconds() - started))
                return found.outcome
        return attempt.trace_and_save(found)


class _Attempt(NamedTuple):
    frame: Frame
    store: Store
    context: Context
    history: History

    @_stats.timed("restore")
    def restore(self, runs: bool) -> _Found | None:
        reasons = []
        for name in self.store.candidates():
            try:
                entry = self.store.read(name)
                outcome = load_entry(entry, self.frame, self.history, runs)
            except Exception as error:
                reasons.append(_reason(error))
                continue
            self.store.touch(name)
            return _Found(name, entry, outcome)
        if log.isEnabledFor(logging.INFO):
            reason = reasons[0] if reasons else self._why_no_candidate()
            log.info("gcd: tracing %s: %s", title_of(self.frame.code), reason)
        return None

    def _why_no_candidate(self) -> str:
        try:
            saved = self.store.latest_context()
        except Exception as error:
            return _reason(error)
        return difference(saved, self.context) if saved else "it has no entry"

    def trace_and_save(self, found: _Found | None) -> Any:
        """If an entry was `found`, it is compared with the trace."""
        started, fallbacks = _own_seconds(), _stats.stats()["fallbacks"]

        def finish(outcome: Any) -> None:
            seconds, cause = _own_seconds() - started, getattr(outcome, "inner_exception", None)
            if isinstance(cause, GcdError) or _stats.stats()["fallbacks"] > fallbacks:
                log.info("gcd: not saving %s: its graph is not compiled", title_of(self.frame.code))
            else:
                self._save(trace, outcome, assembled, seconds, found)

        try:
            with watching() as trace, noting_parts() as assembled:
                outcome = self.frame.trace()
        except Exception as error:  # this is also how Dynamo gives up on a frame
            finish(error)
            raise
        finish(outcome)
        return outcome

    @_stats.timed("restore")
    def _save(
        self,
        trace: Trace,
        outcome: Any,
        assembled: Assembled,
        seconds: float,
        found: _Found | None,
    ) -> None:
        title, expected = title_of(self.frame.code), found.entry.summary if found else {}
        try:
            entry = make_entry(self.frame, trace, outcome, assembled, self.history, seconds)
            changed = [part for part in expected if entry.summary.get(part) != expected[part]]
            complaint = changed and f"in its {' and '.join(changed)}"
            if not found:
                self.store.write(entry)
        except Exception as error:
            log.info("gcd: not saving %s: %s", title, reason := _reason(error))
            complaint = f"which cannot be saved: {reason}"
        if found and complaint:
            self.store.drop(found.name)
            complain(GcdError(f"{title} was restored, and differs from its trace, {complaint}"))
