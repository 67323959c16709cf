"""The cache's file: its cap, its disk, its place, damage to it, and its versions."""

import hashlib
import os
import random
import shutil
import sqlite3
import struct
import subprocess
from contextlib import closing

import pytest
from support import wire
from support.programs import chain, distinct_ops, wait_until


def graph(number):
    return chain(*distinct_ops(number))


def graphs(numbers):
    return map(graph, numbers)


def edit(site, script):
    with closing(sqlite3.connect(site.cache / "cache.db")) as database:
        database.executescript(script)


def rows(site, query):
    with closing(sqlite3.connect(site.cache / "cache.db")) as database:
        return database.execute(query).fetchall()


def bytes_on_disk(site):
    return sum(file.stat().st_size for file in site.cache.glob("cache.db*"))


def test_cap_evicts_the_least_recently_used_and_counts_every_file(hosts):
    host = hosts(GCD_MAX_SIZE="1M", FAKE_PADDING=100_000)
    with wire.Client(host) as client:

        def hits(number):
            return wire.compiled(client.ask(wire.gpu_request(8, *distinct_ops(number))))[0]

        for number in range(30):
            assert not hits(number) and hits(0)
            assert client.ask(wire.message((5, b""))) and bytes_on_disk(host) <= 1e6
        stats = host.stats()
        assert 6 <= stats["entries"] == 30 - stats["evictions"]
        assert all(hits(number) for number in range(31 - stats["entries"], 30)) and not hits(1)
    assert rows(host, "SELECT count(*) FROM kernels") == rows(host, "SELECT count(*) FROM graphs")


def test_lower_cap_and_clear_give_space_back(hosts):
    host = hosts(FAKE_PADDING=50_000)
    host.compile(*graphs(range(80)))
    host.run("gcd-ctl", "stop")
    assert bytes_on_disk(host) > 4e6
    host.settings["GCD_MAX_SIZE"] = "1 MiB"
    host.run("gcdd", "--detach")
    wait_until(lambda: bytes_on_disk(host) <= 2**20, "it has shrunk")
    assert host.compile(graph(79)) == ["hit"]
    host.run("gcd-ctl", "clear")
    assert host.stats()["entries"] == 0 and bytes_on_disk(host) < 200e3


def test_entry_larger_than_the_cap_evicts_nothing(hosts):
    host = hosts(GCD_MAX_SIZE="1M", FAKE_PADDING=500_000)
    two_kernels = "%0 = input f32[8]\n%1 = input f32[9]\n%2 = aten.exp(%0)\n%3 = aten.sin(%1)\n"
    assert host.compile(graph(0), two_kernels + "output %2, %3", graph(0))[1:] == ["miss", "hit"]
    assert "do not fit in GCD_MAX_SIZE" in host.warnings


def test_eviction_keeps_a_kernel_that_another_entry_uses(host):
    twin = "allow tf32\n" + graph(0)
    host.compile(graph(0), twin)
    host.run("gcd-ctl", "evict", host.stats("list")[1]["key"][:8])
    assert host.compile(twin, graph(0)) == ["hit", "miss"]
    assert host.stats()["kernels_compiled"] == 1


def test_full_disk(host, mounts):
    host.settings["FAKE_PADDING"] = 100_000
    mounts(f"mkdir {host.cache}; mount -t tmpfs -o size=2m none {host.cache}")
    fill = f"cat /dev/zero 2>/dev/null >>{host.cache}/filler || true"
    daemon = host.start("gcdd", env={"GCD_LOG": "warning"})
    mounts(f"until [ -S {host.socket} ]; do sleep 0.01; done")
    host.compile(graph(0))
    mounts(fill)
    assert host.compile(*graphs([1, 1, 2, 0])) == ["miss", "miss", "miss", "hit"]
    assert host.warnings.count("not cached") == 1 and "disk is full" in host.warnings
    assert (host.stats()["uncached"], host.stats()["requests"]) == (3, 5)
    assert "disk is full" in host.run("gcd-stat")

    mounts(f"rm {host.cache}/filler")
    assert host.compile(*graphs([1, 1])) == ["miss", "hit"] and not host.stats()["trouble"]
    mounts(fill)
    host.run("gcd-ctl", "clear")
    assert host.compile(*graphs([1, 1])) == ["miss", "hit"]
    daemon.terminate()
    assert daemon.communicate()[1].count(b"nothing is being cached") == 1


@pytest.mark.parametrize("obstacle", ["read-only", "read-only with a cache", "full"])
def test_start_on_a_disk_that_takes_nothing(host, mounts, obstacle):
    mounts(f"mkdir {host.cache}; mount -t tmpfs -o size=1m none {host.cache}")
    if "cache" in obstacle:
        host.compile(graph(0))
        host.run("gcd-ctl", "stop")
    if obstacle == "full":
        mounts(f"cat /dev/zero 2>/dev/null >{host.cache}/filler || true")
    else:
        mounts(f"until mount -o remount,ro {host.cache} 2>/dev/null; do sleep 0.01; done")
    assert host.compile(graph(1), graph(1)) == ["miss", "miss"]
    assert host.warnings.count("not cached") == 1
    pid = host.stats()["pid"]
    mounts(f"mount -o remount,rw {host.cache}; rm -f {host.cache}/filler")
    assert host.compile(graph(1), graph(1)) == ["miss", "hit"]
    assert (host.stats()["pid"], host.stats()["rebuilds"]) == (pid, 0)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE kernels SET binary = zeroblob(100)",
        "UPDATE artifacts SET artifact = substr(artifact, 2)",
        "DELETE FROM graph_kernels",
        "UPDATE graph_kernels SET kernel = (SELECT min(key) FROM kernels WHERE key != kernel)",
    ],
)
def test_damaged_entry_is_compiled_again(host, damage):
    with wire.Client(host) as client:
        right = [wire.compiled(client.ask(wire.gpu_request(8, op)))[1] for op in ("relu", "exp")]
        edit(host, damage)
        assert wire.compiled(client.ask(wire.gpu_request(8))) == (False, right[0])
        assert wire.compiled(client.ask(wire.gpu_request(8))) == (True, right[0])
    assert host.run("gcd-ctl", "verify") == "1 sound, 1 damaged and dropped\n"
    assert (host.stats()["damaged"], host.stats()["entries"]) == (2, 1)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE kernels SET source = replace(source, 'exp', 'pxe')",
        "UPDATE artifacts SET request = replace(request, 'exp', 'pxe')",
        "UPDATE graphs SET target = 'sm_80' WHERE calls = 2",
        "UPDATE graphs SET calls = 3 WHERE calls = 2",
    ],
)
def test_damaged_description_is_found_and_not_exported(host, damage):
    host.compile(*(both := [chain("exp", "sin"), chain("tanh")]))
    edit(host, damage)
    assert host.run("gcd-ctl", "export", "/dev/null") == "1 exported, 1 damaged and left out\n"
    assert host.run("gcd-ctl", "verify") == "1 sound, 1 damaged and dropped\n"
    assert host.compile(*both) == ["miss", "hit"]
    assert host.run("gcd-ctl", "verify") == "2 sound, 0 damaged and dropped\n"


def test_entry_without_a_descriptions_checksum_is_held_against_its_target(host):
    host.compile(chain("exp", "sin"), chain("tanh"))
    edit(host, "DELETE FROM descriptions; UPDATE graphs SET target = 'sm_9' WHERE calls = 2")
    assert host.run("gcd-ctl", "verify") == "1 sound, 1 damaged and dropped\n"


def overwrite(file, start, data):
    with file.open("r+b") as opened:
        opened.seek(start)
        opened.write(data)


HARMS = {
    "deleted": lambda site: (site.cache / "cache.db").unlink(),
    "directory deleted": lambda site: shutil.rmtree(site.cache),
    "emptied": lambda site: (site.cache / "cache.db").write_bytes(b""),
    "truncated": lambda site: subprocess.run(["truncate", "-s5000", site.cache / "cache.db"]),
    "header": lambda site: overwrite(site.cache / "cache.db", 0, b"not a database at all"),
    "pages": lambda site: overwrite(site.cache / "cache.db", 8192, b"\xff" * 50_000),
    "table dropped": lambda site: edit(site, "DROP TABLE kernels"),
}


@pytest.mark.parametrize(
    "running", [pytest.param(False, marks=pytest.mark.full), True], ids=["stopped", "running"]
)
@pytest.mark.parametrize("harm", HARMS)
def test_damaged_database_is_rebuilt(host, harm, running):
    host.compile(graph(0))
    host.run("gcd-ctl", "stop")
    if running:
        host.stats()
    HARMS[harm](host)
    host.compile(*graphs(range(3)))
    host.run("gcd-ctl", "stop")  # a daemon may have served from pages that it had read before
    host.compile(*graphs(range(3)))
    assert host.compile(*graphs(range(3))) == ["hit"] * 3 and not host.warnings
    assert rows(host, "PRAGMA integrity_check") == [("ok",)]
    if not running and harm in ("truncated", "header", "pages", "table dropped"):
        assert (host.cache / "cache.db.damaged").exists() and host.stats()["rebuilds"] == 1


@pytest.mark.parametrize("rounds", [8, pytest.param(400, marks=pytest.mark.full)])
def test_flipped_bytes_never_give_a_wrong_binary(host, rounds):
    def serve():
        host.run("gcdd", "--detach")
        with wire.Client(host, start=False) as client:
            replies = [wire.compiled(client.ask(wire.gpu_request(8 + i % 4))) for i in range(12)]
        host.close()
        return replies

    rng, right = random.Random(0), serve()
    sound = (host.cache / "cache.db").read_bytes()
    places = [at for at, byte in enumerate(sound) if byte and at >= 100]
    for _ in range(rounds):
        data = bytearray(sound)
        for at in rng.sample(places, rng.choice([1, 10, 100])):
            data[at] ^= 1 << rng.randrange(8)
        (host.cache / "cache.db").write_bytes(data)
        replies = serve()
        assert [reply[1] for reply in replies] == [reply[1] for reply in right]
        assert replies[8:] == right[8:]


FIRST_SCHEMA = """
PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA user_version = 1;
CREATE TABLE graphs (key TEXT PRIMARY KEY, target TEXT NOT NULL, calls INTEGER NOT NULL,
  compile_seconds REAL NOT NULL, hits INTEGER NOT NULL, last_used INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE artifacts (key TEXT PRIMARY KEY, checksum TEXT NOT NULL, artifact BLOB NOT NULL,
  request BLOB NOT NULL);
CREATE TABLE kernels (key TEXT PRIMARY KEY, checksum TEXT NOT NULL, binary BLOB NOT NULL,
  source BLOB NOT NULL);
CREATE TABLE graph_kernels (graph TEXT NOT NULL, position INTEGER NOT NULL, kernel TEXT NOT NULL,
  PRIMARY KEY (graph, position)) WITHOUT ROWID;
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
"""


def first_checksum(key, contents, *kernels):
    parts = [f"{key}\0".encode(), contents, "".join(f"{k}\0" for k in kernels).encode()]
    framed = b"".join(struct.pack("<Q", len(part)) + part for part in parts)
    return hashlib.blake2b(framed, digest_size=20).hexdigest()


def test_first_schema_is_migrated_whole(hosts):
    new, old, kernel = hosts(), hosts(), "a" * 40
    with wire.Client(new) as client:
        right = wire.compiled(client.ask(wire.gpu_request(8)))[1]
    key, artifact, binary = right[0].decode(), *right[1:]
    old.cache.mkdir()
    with closing(sqlite3.connect(old.cache / "cache.db")) as database, database:
        database.executescript(FIRST_SCHEMA)
        for table, row in {
            "graphs": (key, "sm_90", 1, 1.5, 7, 1_700_000_000),
            "artifacts": (key, first_checksum(key, artifact, kernel), artifact, b"text"),
            "kernels": (kernel, first_checksum(kernel, binary), binary, b"source"),
            "graph_kernels": (key, 0, kernel),
            "counters": ("hits", 7),
        }.items():
            database.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)
    assert old.stats("list")[0]["last_used"] == 1_700_000_000
    with wire.Client(old) as client:
        assert wire.compiled(client.ask(wire.gpu_request(8))) == (True, right)
    assert (old.stats()["hits"], old.stats("list")[0]["hits"]) == (8, 8)
    for query in ("PRAGMA user_version", "SELECT name FROM sqlite_schema ORDER BY name"):
        assert rows(old, query) == rows(new, query)


@pytest.mark.parametrize("running", [False, True], ids=["stopped", "running"])
def test_newer_database_is_left_alone(host, running):
    host.stats()
    if not running:
        host.run("gcd-ctl", "stop")
    edit(host, "DROP TABLE kernels; PRAGMA user_version = 99; PRAGMA wal_checkpoint(TRUNCATE)")
    before = (host.cache / "cache.db").read_bytes()
    assert host.compile(graph(0), graph(0)) == ["miss", "miss"]
    assert "its schema is version 99, and this gcd knows 2" in host.warnings
    assert "version 99" in host.run("gcd-ctl", "clear", status=1)
    host.run("gcd-ctl", "stop")
    assert (host.cache / "cache.db").read_bytes() == before


def test_two_daemons_share_one_file_and_one_cap(hosts):
    first = hosts(GCD_MAX_SIZE="1M", FAKE_PADDING=50_000)
    second = hosts(GCD_MAX_SIZE="1M", FAKE_PADDING=50_000, GCD_CACHE_DIR=first.cache)
    clients = [
        site.start(*site.compiling(*graphs(range(start, 60, 2))))
        for start, site in enumerate([first, second])
    ]
    assert [client.communicate()[1] for client in clients] == [b"", b""]
    assert first.compile(graph(60)) + second.compile(graph(60)) == ["miss", "hit"]
    assert first.stats()["rebuilds"] == 0 and second.stats()["disk_bytes"] <= 1e6


ON_NFS = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
void *fopen64(const char *path, const char *mode) {
    void *(*real)(const char *, const char *) = dlsym((void *)-1, "fopen64");
    return real(strstr(path, "mountinfo") && getenv("MOUNTS") ? getenv("MOUNTS") : path, mode);
}
int statfs64(const char *path, struct statfs *fs) {
    long other = strstr(path, "/lustre") ? 0x0bd00bd0 : 0xef53;
    if (getenv("FS_PATH") && strstr(path, getenv("FS_PATH")))
        other = strtol(getenv("FS_TYPE"), NULL, 0);
    *fs = (struct statfs){.f_type = strstr(path, "/nfs") ? 0x6969 : other};
    return 0;
}
"""


@pytest.fixture(scope="session")
def imitation(tmp_path_factory):
    """Settings under which ON_NFS says what file systems there are, and no place is chosen."""
    shim = tmp_path_factory.mktemp("shim") / "nfs.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=ON_NFS.encode())
    unset = dict.fromkeys(["GCD_SOCKET", "GCD_CACHE_DIR", "HOME", "XDG_CACHE_HOME"])
    return unset | {"LD_PRELOAD": shim, "ASAN_OPTIONS": "verify_asan_link_order=0"}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "there is no home directory"),
        ({"HOME": "/proc"}, "the home directory is not writable"),
        ({"HOME": "/run/lustre"}, "the home directory is on a network file system"),
        ({"HOME": "/run/nfs"}, "the home directory is on a network file system"),
        ({"GCD_CACHE_DIR": "/run/nfs/gcd"}, "the chosen directory is on a network file system"),
    ],
)
def test_cache_moves_to_a_local_disk(host, mounts, imitation, settings, reason):
    """/tmp is read-only here, so the socket moves as well."""
    host.settings |= imitation | settings
    assert host.compile(graph(0), graph(0)) == ["miss", "hit"]
    assert (reason in host.warnings) == ("GCD_CACHE_DIR" in settings)
    shown = host.stats("settings")
    assert shown["GCD_CACHE_DIR"] == {"value": "/var/tmp/gcd-0", "origin": reason}
    assert shown["GCD_SOCKET"]["value"].startswith("/var/tmp/gcd-0/")
    assert reason in mounts("cat /var/tmp/gcd-0/gcdd.log") and mounts("ls /run") == ""


FUSE = 0x65735546


@pytest.mark.parametrize(
    ("name", "number", "is_local"),
    [
        ("wekafs", 0x18031977, False),
        ("panfs", 0xAAD7AAEA, False),
        ("fuse.glusterfs", FUSE, False),
        ("fuse.fuse-overlayfs", FUSE, True),
        ("fuseblk", FUSE, True),
    ],
)
def test_kinds_of_file_system(host, mounts, imitation, name, number, is_local):
    device = host.directory.stat().st_dev
    (host.directory / ".cache/gcd").mkdir(parents=True)
    table = f"1 1 0:999 / /a rw - fuseblk a rw\n2 1 {os.major(device)}:{os.minor(device)} / /b rw"
    (file := host.directory / "mounts").write_text(f"{table} - {name} b rw\n")
    host.settings |= imitation | {"HOME": host.directory, "MOUNTS": file}
    host.settings |= {"FS_PATH": host.directory, "FS_TYPE": number}
    assert host.stats()["cache"].startswith(str(host.directory) if is_local else "/var/tmp/")


def test_cache_does_not_move_from_one_network_to_another(host, mounts, imitation):
    host.settings |= imitation | {"HOME": "/run/nfs", "FS_PATH": "/var/tmp", "FS_TYPE": 0x6969}
    assert host.stats()["cache"] == "/dev/shm/gcd-0/cache.db"


@pytest.mark.full
def test_a_frozen_writer_costs_the_cache_and_no_compile(host):
    host.compile(graph(0))
    with closing(sqlite3.connect(host.cache / "cache.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert (
            host.compile(*map(graph, range(20)), env={"GCD_TIMEOUT": 15}) == ["hit"] + ["miss"] * 19
        )
        assert "locked" in host.warnings
    assert host.compile(graph(1), graph(1)) == ["miss", "hit"]
