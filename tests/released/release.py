"""Reads a frozen release."""

import base64
import json
import re
from pathlib import Path

from support import wire


class Release:
    def __init__(self, folder):
        self.folder = folder
        self.contents, self.surface, self.sessions = (
            json.loads((folder / f"{name}.json").read_text())
            for name in ("contents", "surface", "frames")
        )
        fields = (
            re.match(r"(.*)\.(\d+) = (?:repeated )?(\w+)", f) for f in self.surface["messages"]
        )
        self._types = {(field[1], int(field[2])): field[3] for field in fields}

    def frames(self, command):
        """Each request that the command made, with its reply."""
        return [tuple(map(base64.b64decode, pair)) for pair in self.sessions[command]["frames"]]

    def _inner(self, name, kind):
        """The message or enum that a field's type means inside the message `name`, if any."""
        names = {message for message, _ in self._types}
        return next((inner for inner in (f"{name}.{kind}", kind) if inner in names), None)

    def messages_within(self, name):
        """Itself included."""
        inner = {self._inner(name, kind) for (at, _), kind in self._types.items() if at == name}
        return {name}.union(*map(self.messages_within, inner - {None}))

    def unknown_fields(self, name, data):
        """Those in a message of that name, or in one inside it, that the release would refuse."""
        unknown = []
        for number, value in wire.items(data):
            kind = self._types.get((name, number))
            inner = self._inner(name, kind)
            if not kind:
                unknown.append(f"{name}.{number}")
            elif inner and isinstance(value, bytes):
                unknown += self.unknown_fields(inner, value)
        return unknown


RELEASES = {
    path.name: Release(path) for path in Path(__file__).parent.glob("*.*.*") if path.is_dir()
}
