"""Ballots that decide a choice as a test wants it."""

import re

import torch
from torch_gcd import _daemon, _native

from support import wire

ON_GPU = torch.cuda.is_available()
CARD = torch.cuda.get_device_name() if ON_GPU else "emu"


def choices_of(site, source, target=None):
    """Each one's key, and the number of its alternatives."""
    target = target or ("sm_{}{}".format(*torch.cuda.get_device_capability()) if ON_GPU else "emu")
    _, summary = _native.compile(None, source, target, _daemon.nvrtc_dir())
    shown = site.run("gcd-stat", "show", summary["key"])
    return {key: int(n) for key, n in re.findall(r"^choice +(\w+): .* (\d+) ways$", shown, re.M)}


def vote(site, *args, card=CARD):
    return wire.vote(site, *args, card=card)


def rig(monkeypatch, site, winner):
    """Each choice that is still open goes to that alternative, counted round."""
    ask = _daemon._ask

    def ask_after_voting(source, *args):
        for choice, count in choices_of(site, source).items():
            vote(site, choice, [1 if i == winner % count else 2 for i in range(count)])
        return ask(source, *args)

    monkeypatch.setattr(_daemon, "_ask", ask_after_voting)


def tuned(function, **options):
    if options:
        options["max_autotune"] = True
    mode = None if options else "max-autotune"
    return torch.compile(
        function, backend="gcd", fullgraph=True, mode=mode, options=options or None
    )
