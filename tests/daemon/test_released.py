"""A program written for a release keeps working, and what a release stored opens whole."""

import hashlib
import json
import platform
import re
import shutil
import subprocess

import pytest
from released.release import RELEASES
from released.surface import abilities, messages, surface
from support import programs, wire
from support.fleet import key_file

HELLO, OPS = 1, 4  # fields of a Request
COMPILED, TEXT = 3, 4  # of a Reply


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture
def upgraded(host, release):
    """Today's programs, on the cache that the release left."""
    host.cache.mkdir()
    shutil.copyfile(release.folder / "cache.db", host.cache / "cache.db")
    return host


def kind(frame):
    return next(wire.items(frame))[0]


def test_nothing_is_taken_from_the_surface(host, release):
    today = surface(host, programs.ROOT)
    lost = {name: set(items) - set(today[name]) for name, items in release.surface.items()}
    assert {name: items for name, items in lost.items() if items} == {}


def test_each_field_that_a_release_would_refuse_belongs_to_an_ability(release):
    """Options.abilities is 0 for a daemon that has none, and so is not sent."""

    def fields(declared):
        found = (re.fullmatch(r"(.*)\.\d+ = .* (\w+)", field) for field in declared)
        return {field.groups() for field in found if field}

    strict = release.messages_within("Compile") | release.messages_within("Artifact")
    today = fields(messages(programs.ROOT))
    new = {".".join(f) for f in today - fields(release.surface["messages"]) if f[0] in strict}
    listed = {field for its in abilities().values() for field in its}
    assert new - {"Options.abilities"} <= listed <= set(map(".".join, today))


@pytest.mark.parametrize("header", ["released", "today's"])
def test_c_program(site, release, tmp_path, header):
    """With the released header, it is as a program that was built then."""
    package = programs.installed_dir()
    source = (release.folder / "caller.c").read_text()
    assert [name for name in release.surface["libgcd"] if f"{name}(" not in source] == []
    headers = release.folder if header == "released" else package / "include"
    flags = [f"-I{headers}", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-lgcd"]
    caller = shutil.copy(release.folder / "caller.c", tmp_path)
    subprocess.run(["cc", "-Wall", "-Werror", caller, *flags, "-o", tmp_path / "a"], check=True)
    assert site.run(tmp_path / "a").strip() == site.run("gcdd", "--version").split()[1]


@pytest.mark.skipif(not programs.sanitized_dir(), reason="a wheel's library has no version")
def test_library_keeps_its_name():
    assert (programs.sanitized_dir() / "libgcd.so.0").exists()


def test_text_form_keeps_its_meaning(shared, release):
    def read(results):
        parts = re.split(r"(-?\d[\d.e+-]*)", results)
        return parts[::2], [float(number) for number in parts[1::2]]

    words, numbers = read((release.folder / "text.out").read_text())
    today = shared.emulate((release.folder / "text.gcd").read_text()).partition("\n")[2]
    assert read(today) == (words, pytest.approx(numbers, rel=1e-4))


def test_cache_opens_whole(upgraded, release):
    stats, varying = upgraded.stats(), ("cache", "version", "pid", "disk_bytes")
    for name, value in release.contents["stats"].items():
        assert name in varying or is_within(value, stats[name]), name
    assert is_within(release.contents["list"], upgraded.stats("list"))
    assert upgraded.run("gcd-ctl", "verify") == "2 sound, 0 damaged and dropped\n"
    upgraded.run("gcd-ctl", "export", bundle := upgraded.directory / "bundle")
    assert records(bundle) == records(release.folder / "cache.bundle")


def is_within(old, new):
    """An object may have gained keys."""
    if isinstance(old, dict):
        return all(name in new and is_within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def records(bundle):
    """The fields of each entry."""
    data, found = bundle.read_bytes().partition(b"\n")[2], []
    while length := int.from_bytes(data[:4], "little"):
        found.append(list(wire.items(data[4 + 32 : 4 + length])))
        data = data[4 + length :]
    return found


def test_bundle_opens_whole(host, release):
    assert host.run("gcd-ctl", "import", release.folder / "cache.bundle") == "2 imported\n"
    assert host.run("gcd-ctl", "verify") == "2 sound, 0 damaged and dropped\n"
    host.run("gcd-ctl", "export", bundle := host.directory / "bundle")
    assert records(bundle) == records(release.folder / "cache.bundle")
    for record in records(bundle):
        shown = host.run("gcd-stat", "show", dict(record)[1].decode())
        assert dict(record)[3].decode() in shown and "matmul" in shown


def test_remote_entry_opens_whole(member, redis, release, tmp_path):
    """A key covers the build, so the entry is signed again under one that this build asks for."""
    secret, entry = release.contents["secret"], (release.folder / "redis.entry").read_bytes()

    def sign(record):
        key = hashlib.blake2b(secret.strip().encode(), digest_size=32).digest()
        return hashlib.blake2b(record, key=key, digest_size=32).digest() + record

    record = entry[32:]
    assert sign(record) == entry
    fleet = {"GCD_REMOTE_KEY_FILE": key_file(tmp_path / "released.key", secret)}
    first, second = member(**fleet), member(**fleet)
    first.compile(step := (release.folder / "step.gcd").read_text())
    key = first.stats("list")[0]["key"]
    first.run("gcd-ctl", "stop")
    record = record.replace(wire.fields(record)[1], key.encode())
    redis.set(f"gcd:entry:{key}", sign(record))
    assert second.compile(step) == ["hit"]
    second.run("gcd-ctl", "export", bundle := tmp_path / "bundle")
    assert records(bundle) == [list(wire.items(record))]


def test_released_clients_are_served(upgraded, release):
    """They refuse an artifact that has a new field, and take the list of ops as pairs of words."""
    kinds = set()
    with wire.Client(upgraded, greet=False) as client:
        for command in release.sessions:
            for request, then in release.frames(command):
                now = client.ask(request)
                assert kind(now) == kind(then), (command, now)
                kinds.add(kind(request))
                if kind(now) == COMPILED:
                    artifact = wire.fields(wire.fields(now)[COMPILED])[3]
                    assert release.unknown_fields("Artifact", artifact) == []
                if kind(request) == OPS:
                    ways = wire.fields(now)[TEXT].split()[1::2]
                    assert set(ways) == {b"compile", b"library"}
                    assert len(wire.fields(now)[TEXT].split()) == 2 * len(ways)
    assert len(kinds) == sum(field.startswith("Request.") for field in release.surface["messages"])


def test_tools_work_with_a_released_daemon(host, release):
    """It refuses a graph or options that have a new field."""

    def answer(request):
        asked.append(request)
        return next(replies)

    with wire.Mock(host.directory / "released.sock", answer) as mock:
        for command, session in release.sessions.items():
            if command.startswith("python") or (
                "emu" in command and platform.machine() != "x86_64"
            ):
                continue
            frames, asked = release.frames(command), []
            replies = (reply for _, reply in frames)
            printed = host.run(*command.split(), env={"GCD_SOCKET": mock.path}, cwd=release.folder)
            assert [kind(request) for request in asked] == [kind(then) for then, _ in frames]
            for request in asked:
                assert kind(request) == HELLO or release.unknown_fields("Request", request) == []
            if "--json" in command:
                assert is_within(json.loads(session["printed"]), json.loads(printed))
            else:
                assert re.sub(r"\S+ ms", "", printed) == re.sub(r"\S+ ms", "", session["printed"])
