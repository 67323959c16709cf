"""What the tools write is whole, or they say so, and a failure leaves the old file."""

import os
import resource
import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest
from support import wire
from support.programs import SAMPLE, assert_clean, chain


def small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def hidden_files(folder):
    return list(folder.rglob(".*"))


@pytest.mark.parametrize(
    "command",
    [
        ["gcdd", "--help"],
        ["gcd-stat", "--version"],
        ["gcd-stat", "--json"],
        ["gcd-stat", "--watch"],
        ["gcd-run", "--target=sm_90", "--dump", SAMPLE],
        ["gcd-run", "--target=sm_90", "--compile-only", SAMPLE, SAMPLE],
        ["gcd-ctl", "verify"],
        ["gcd-ctl", "export", "-"],
    ],
    ids=lambda command: " ".join(map(str, command[:3])),
)
def test_output_that_cannot_be_written_is_a_failure(host, command):
    with open("/dev/full", "w") as full:
        how = {"env": host.environment(), "stdout": full, "stderr": subprocess.PIPE, "text": True}
        ended = subprocess.run([host.programs / command[0], *command[1:]], **how)
    assert_clean(ended.stderr)
    assert ended.returncode == 1 and ended.stderr.count("No space left") == 1


def test_failed_export_keeps_the_old_bundle(host):
    host.compile(chain("exp"))
    (bundle := host.directory / "bundle").write_text("precious")
    assert "too large" in host.run("gcd-ctl", "export", bundle, status=1, preexec_fn=small_files)
    assert bundle.read_text() == "precious" and not hidden_files(host.directory)


def test_export_that_is_stopped_keeps_the_old_bundle(host):
    def answer(request):
        if 1 in wire.fields(request):
            return wire.message((2, wire.message((1, 1))))
        if wire.fields(request)[12]:
            halfway.set()
            stopped.wait()
        return wire.message((8, wire.message((1, "a"), (2, 1), (4, "an entry"))))

    halfway, stopped = threading.Event(), threading.Event()
    (bundle := host.directory / "bundle").write_text("precious")
    with wire.Mock(host.socket, answer), host.start("gcd-ctl", "export", bundle) as export:
        assert halfway.wait(120)
        export.terminate()
        export.wait()
        stopped.set()
    assert bundle.read_text() == "precious" and not hidden_files(host.directory)


def test_export_follows_a_link_and_keeps_permissions(host):
    bundle, link = host.directory / "bundle", host.directory / "link"
    bundle.touch(0o600)
    link.symlink_to(bundle.name)
    host.run("gcd-ctl", "export", link.name, cwd=host.directory)
    assert link.is_symlink() and bundle.stat().st_mode & 0o777 == 0o600
    assert host.run("gcd-ctl", "import", bundle) == "0 imported\n"


def test_failed_dump_keeps_the_old_files(host):
    how = {"env": {"GCD_DUMP": (root := host.directory / "dump")}}
    host.compile(graph := chain(*["exp"] * 9), **how)
    before = {file: file.read_text() for file in root.glob("*/*")}
    host.compile(graph, preexec_fn=small_files, restore_signals=False, **how)
    assert "too large" in host.warnings
    assert {file: file.read_text() for file in root.glob("*/*")} == before


def test_json_has_every_string_though_it_is_not_utf8(host):
    host.cache = host.directory / os.fsdecode(b"caf\xe9-\xc3\xa9\xf0\x9f")
    host.settings["GCD_CACHE_DIR"], shown = host.cache, f"{host.directory}/caf\ufffd-é\ufffd\ufffd"
    host.compile(chain("exp"), env={"GCD_JOB": "label"})
    assert host.stats()["cache"] == f"{shown}/cache.db"
    assert host.stats("settings")["GCD_CACHE_DIR"]["value"] == shown
    with closing(sqlite3.connect(host.cache / "cache.db")) as database:
        database.executescript("UPDATE graphs SET target = x'ff'; UPDATE jobs SET name = x'ff'")
    assert [entry["target"] for entry in host.stats("list")] == ["\ufffd"]
    assert list(host.stats()["jobs"]) == ["\ufffd"]


def test_json_has_trouble_that_is_not_utf8(host):
    host.settings["GCD_CACHE_DIR"] = os.fsdecode(b"/proc/\xff")
    assert "/proc/\ufffd" in host.stats()["trouble"]


def test_name_of_a_file_cannot_drive_the_terminal(host):
    (file := host.directory / "\x1b[2J.gcd").write_text(chain("exp"))
    assert "?[2J.gcd: miss" in host.run("gcd-run", "--target=sm_90", "--compile-only", file)
