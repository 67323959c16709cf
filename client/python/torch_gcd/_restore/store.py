"""The folder of entries. They are code, so it belongs to one user, and no daemon reads it.

A file is named SUBJECT-CONTEXT-FACTS, each part a digest, and docs/formats.md has its layout.
Processes need no lock: a file appears whole or not at all, and any file may vanish at any time.
"""

import hashlib
import os
import pickle
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch_gcd import _native
from torch_gcd._restore.code import digest
from torch_gcd._restore.context import Context
from torch_gcd._restore.entry import Doubt, Entry

VERSION = 1
_HEADER = b"gcd frame %d\n" % VERSION
_CHECKSUM_BYTES = 32
_MOST_ALIKE = 32  # entries of one subject and context, each of which a process may have to try
_MOST_ENTRIES = 8192


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.blake2b(name.encode() + payload, digest_size=_CHECKSUM_BYTES).digest()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


class Store:
    """All access is through a descriptor of the folder, so it stays the one that was checked."""

    def __init__(self, folder: int, most_bytes: int, subject: bytes, context: Context) -> None:
        self._folder, self._most_bytes, self._context = folder, most_bytes, context
        self._of_subject = f"{subject.hex()}-"
        self._alike = f"{self._of_subject}{digest(context).hex()}-"

    def _files(self, prefix: str) -> list[tuple[str, os.stat_result]]:
        """The most recently used come first."""
        found = []
        for name in os.listdir(self._folder):
            if name.startswith(prefix):
                with suppress(FileNotFoundError):
                    found.append((name, os.stat(name, dir_fd=self._folder, follow_symlinks=False)))
        return sorted(found, key=lambda file: -file[1].st_mtime_ns)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._folder)

    def _read(self, name: str) -> tuple[Context, bytes]:
        with open(name, "rb", opener=self._open) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
                raise Doubt("its entry is not private to this user")
            if file.read(len(_HEADER)) != _HEADER:
                raise Doubt("its entry is damaged, or of another version")
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read(self._most_bytes)
        if checksum != _checksum(name, payload):
            raise Doubt("its entry is damaged")
        return pickle.loads(payload)  # type: ignore[no-any-return]

    def candidates(self) -> list[str]:
        return [name for name, _ in self._files(self._alike)]

    def read(self, name: str) -> Entry:
        return pickle.loads(self._read(name)[1])  # type: ignore[no-any-return]

    def latest_context(self) -> Context | None:
        """In which the subject was saved."""
        files = self._files(self._of_subject)
        return self._read(files[0][0])[0] if files else None

    def touch(self, name: str) -> None:
        with suppress(OSError):
            os.utime(name, dir_fd=self._folder)

    def drop(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(name, dir_fd=self._folder)

    def write(self, entry: Entry) -> None:
        name = self._alike + digest((entry.digests, entry.conditions)).hex()
        payload = pickle.dumps((self._context, pickle.dumps(entry)))
        data = _HEADER + _checksum(name, payload) + payload
        if len(data) > self._most_bytes:
            raise Doubt("its entry is larger than GCD_MAX_SIZE allows")
        draft = f"draft-{uuid.uuid4().hex}"
        try:
            with open(draft, "xb", opener=self._open) as file:
                file.write(data)
            os.rename(draft, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        finally:
            self.drop(draft)
        self._trim()

    def _trim(self) -> None:
        for name in self.candidates()[_MOST_ALIKE:]:
            self.drop(name)
        total = 0
        for count, (name, status) in enumerate(self._files("")):
            total += status.st_size
            if total > self._most_bytes or count >= _MOST_ENTRIES:
                self.drop(name)


@contextmanager
def open_store(subject: bytes, context: Context) -> Iterator[Store]:
    path, most_bytes = _native.frames_dir()
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(os.fstat(folder)):
            raise Doubt(f"{path} is not private to this user")
        yield Store(folder, most_bytes, subject, context)
    finally:
        os.close(folder)
