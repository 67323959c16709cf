"""gcd-stat why, GCD_CACHE, and the files that help to debug a graph without Python."""

import sqlite3
import struct
from contextlib import closing

import pytest
from support.programs import SAMPLE, chain


def why(host, *key):
    return host.run("gcd-stat", "why", *key)


def graph(first="f32[64, 8]", call="aten.sum.dim_IntList(%a, [0])", setting=""):
    return f"{setting}\n%a = input {first}\n%b = {call}\noutput %b"


@pytest.mark.parametrize(
    ("changed", "told"),
    [
        (graph("f32[128, 8]"), "input 0: size 128, was 64, in dimension 0"),
        (graph("f32[64, 8]{1, 64}"), "input 0: strides {1, 64}, was contiguous"),
        (graph("f16[64, 8]"), "input 0: dtype f16, was f32"),
        (graph(call="aten.amax(%a, [0])"), "call 0: %1 = aten.amax(%0, [0]), was %1 = aten.sum"),
        (graph(setting="allow tf32"), "setting: allow tf32, was absent"),
    ],
    ids=["size", "stride", "dtype", "call", "setting"],
)
def test_a_new_graph_is_compared_with_the_nearest_earlier_one(host, changed, told):
    assert "none of your misses" in why(host)
    host.compile(graph(), chain("cos", "cos", "cos"), changed)
    latest, _, first = (entry["key"][:12] for entry in host.stats("list"))
    headline, difference = why(host).splitlines()
    assert headline == f"{latest} missed: it is new. The nearest earlier entry is {first}"
    assert difference.startswith(f"  {told}")
    assert "no earlier entry" in why(host, first)


def test_a_further_setting_does_not_make_later_ones_differ(host):
    later = "require determinism"
    host.compile(graph(setting=later), graph(setting=f"allow tf32\n{later}"))
    assert why(host).splitlines()[1:] == ["  setting: allow tf32, was absent"]


def edit(host, script):
    host.close()
    with closing(sqlite3.connect(host.cache / "cache.db")) as database:
        database.executescript(script)


def test_a_lost_entry_is_told_from_a_new_one(host):
    """The cache is as a release without the table of losses has left it."""
    host.compile(graph())
    edit(host, "DROP TABLE losses")
    assert host.compile(graph()) == ["hit"]
    host.run("gcd-ctl", "evict", host.stats("list")[0]["key"])
    assert host.compile(graph()) == ["miss"] and "was evicted" in why(host)
    edit(host, "UPDATE kernels SET binary = x'00'")
    assert host.compile(graph()) == ["miss"] and "was damaged" in why(host)


def test_off_bypasses_the_cache_and_require_fails_on_a_miss(host):
    def go(setting, **how):
        return host.run(*host.compiling(graph()), env={"GCD_CACHE": setting}, **how)

    assert "is not cached" in go("require", status=1)
    assert "miss" in go("off") and host.stats()["entries"] == 0
    assert "miss" in go("on") and "hit" in go("require") and "miss" in go("off")
    assert (host.stats()["kernels_compiled"], host.stats()["kernels_reused"]) == (3, 0)
    host.run(*host.compiling(graph("f32[32, 8]")), env={"GCD_CACHE": "require"}, status=1)
    assert "input 0: size 32, was 64" in why(host)
    assert "must be on, off or require" in go("maybe", status=1)


def test_a_dump_that_cannot_be_written_is_only_a_warning(host, tmp_path):
    host.compile(SAMPLE.read_text(), env={"GCD_DUMP": tmp_path / "dump"})
    (folder,) = (tmp_path / "dump").iterdir()
    assert host.compile((folder / "graph.gcd").read_text()) == ["hit"]
    assert (folder / "fusion.dot").read_text().startswith("digraph")
    assert host.compile(graph(), env={"GCD_DUMP": folder / "plan.txt"}) == ["miss"]
    assert "GCD_DUMP" in host.warnings and "Not a directory" in host.warnings


def vector(*values):
    return struct.pack(f"<4q{len(values)}f", 9, 1, len(values), 1, *values)


NOTHING = struct.pack("<3q", 0, 0, 0)
HEAD = b"gcd data 1\n"


@pytest.mark.parametrize(
    ("data", "status", "told"),
    [
        (HEAD + vector(1, 2) + NOTHING, 0, "= -1 -2 (sum -3)"),
        (HEAD + vector(1, 2) + NOTHING + vector(-1, 5), 0, "largest difference: 7"),
        (HEAD + vector(1, 2) + NOTHING + vector(1), 1, "the data expects f32[1]"),
        (HEAD + vector(1, 2, 3) + NOTHING, 1, "the graph takes f32[2]"),
        (HEAD + vector(1, 2)[:-1], 1, "ends too early"),
        (HEAD + struct.pack("<4q", 9, 1, 1 << 62, 1 << 62), 1, "ends too early"),
        (HEAD + struct.pack("<2q", 9, 13), 1, "cannot be"),
        (b"", 1, "does not start with"),
    ],
    ids=range(8),
)
def test_data_for_gcd_run(shared, tmp_path, data, status, told):
    (file := tmp_path / "inputs.bin").write_bytes(data)
    assert told in shared.emulate(chain("neg", size=2), "--data", file, status=status)
