"""Beyond one host: bundles, and a real Redis on loopback."""

import hashlib
import os
import signal
import socket
import struct
import threading
import time
from contextlib import suppress

import pytest
from support import wire
from support.fleet import key_file
from support.programs import SAMPLE, chain, wait_until

GRAPHS = [chain("exp"), chain("sin"), chain("exp", "sin")]


def test_bundle_moves_a_cache(site, hosts, tmp_path):
    right = site.emulate(SAMPLE.read_text())
    site.emulate(chain("exp"))
    assert site.run("gcd-ctl", "export", tmp_path / "bundle").startswith("2 exported")
    other = (hosts(), hosts())[1]
    for _ in range(2):
        assert (
            other.run("gcd-ctl", "import", "-", text=(tmp_path / "bundle").read_bytes())
            == "2 imported\n"
        )
    again = other.emulate(SAMPLE.read_text())
    assert "hit" in again and again.partition("\n")[2] == right.partition("\n")[2]
    key = other.stats("list")[0]["key"]
    assert other.run("gcd-stat", "show", key) == site.run("gcd-stat", "show", key)
    assert (other.stats()["entries"], other.stats()["kernels_compiled"]) == (2, 0)


def bundle_of(record):
    sealed = hashlib.blake2b(record, digest_size=32).digest() + record
    return b"gcd bundle 1\n" + struct.pack("<I", len(sealed)) + sealed + bytes(4)


def test_bad_bundles(host):
    host.compile(*GRAPHS)
    host.run("gcd-ctl", "export", file := host.directory / "bundle")
    good = file.read_bytes()
    for data, complaint, kept in [
        (b"", "not a bundle", 0),
        (good[:13] + b"\xff" * 4, "passes the limit", 0),
        (bundle_of(wire.message((1, "../../x"))), "malformed key", 0),
        (good[:-100], "after 2 sound entries: the bundle is cut short", 2),
        (good[:-4], "cut short", 3),
        (good[:-100] + bytes([good[-100] ^ 1]) + good[-99:], "checksum is wrong", 2),
        (good + good, "something follows the bundle's end", 3),
    ]:
        host.run("gcd-ctl", "clear")
        assert complaint in host.run("gcd-ctl", "import", "-", text=data, status=1)
        assert host.stats()["entries"] == kept
    assert "No such file" in host.run("gcd-ctl", "import", "missing", status=1)
    assert "No space left" in host.run("gcd-ctl", "export", "/dev/full", status=1)


def compile_count(tmp_path):
    return len((tmp_path / "compiled").read_text().split())


def test_four_daemons_compile_once(member, redis, tmp_path):
    fleet = [member(GCD_REMOTE_EXPIRY=5000) for _ in range(4)]
    (tmp_path / "hang").write_text("exp")
    clients = [host.start(*host.compiling(GRAPHS[0])) for host in fleet]
    wait_until(lambda: all(host.stats()["queued"] for host in fleet), "all have missed")
    wait_until(lambda: "cmdstat_pexpire" in redis("INFO", "commandstats"), "the lease is renewed")
    (tmp_path / "hang").unlink()
    outcomes = sorted(client.communicate()[0].split()[1] for client in clients)
    assert outcomes == [b"hit,"] * 3 + [b"miss,"] and compile_count(tmp_path) == 1
    wait_until(lambda: not redis.keys("lease"), "the lease is given back")
    assert 4000 < int(redis("TTL", *redis.keys("entry"))) <= 5000
    assert sum(host.stats()["remote_hits"] for host in fleet) == 3
    redis.stop()
    assert [host.compile(GRAPHS[0]) for host in fleet] == [["hit"]] * 4


def test_fetched_entry_runs(member, redis):
    first, second = member(), member()
    right = first.emulate(chain("exp"))
    first.run("gcd-ctl", "stop")  # it publishes before it goes
    fetched = second.emulate(chain("exp"))
    assert "hit" in fetched and fetched.partition("\n")[2] == right.partition("\n")[2]


@pytest.mark.parametrize("forgery", ["other secret", "flipped byte", "other graph", "junk"])
def test_entry_with_a_wrong_signature_is_ignored(member, redis, tmp_path, forgery):
    other = {"GCD_REMOTE_KEY_FILE": key_file(tmp_path / "other", "o" * 32)}
    first, second = member(**other if forgery == "other secret" else {}), member()
    with wire.Client(first) as client:
        right, decoy = (wire.compiled(client.ask(wire.gpu_request(n)))[1] for n in (8, 9))
    first.run("gcd-ctl", "stop")
    name = f"gcd:entry:{right[0].decode()}"
    if forgery == "flipped byte":
        redis("SETRANGE", name, "200", "\x01")
    elif forgery == "other graph":
        redis("RENAME", f"gcd:entry:{decoy[0].decode()}", name)
    elif forgery == "junk":
        redis("SET", name, "x")
    with wire.Client(second) as client:
        assert wire.compiled(client.ask(wire.gpu_request(8))) == (False, right)
    assert second.stats()["remote_rejected"] == 1 and "ignoring the remote entry" in second.log()


def test_lease_of_a_dead_daemon_runs_out(member, redis, tmp_path):
    first, second = member(), member()
    (tmp_path / "hang").write_text("exp")
    with wire.Client(first) as client:
        client.send(wire.gpu_request(8, "exp"))
        wait_until(lambda: redis.keys("lease"), "it has the lease")
        os.kill(client.daemon_pid(), signal.SIGKILL)
    (tmp_path / "hang").unlink()
    assert 0 < int(redis("PTTL", *redis.keys("lease"))) <= 10_000
    redis("PEXPIRE", *redis.keys("lease"), "500")
    with wire.Client(second) as client:
        assert not wire.compiled(client.ask(wire.gpu_request(8, "exp")))[0]


def test_failed_compile_gives_its_lease_back(member, redis, tmp_path):
    host = member()
    (tmp_path / "fail").write_text("exp")
    host.run(*host.compiling(GRAPHS[0]), status=1)
    host.run("gcd-ctl", "stop")
    assert redis.keys("*") == [] and "cmdstat_del" in redis("INFO", "commandstats")


@pytest.mark.parametrize("fault", ["dead", "suspended", "wrong password"])
def test_bad_server_is_tried_once_and_then_skipped(member, redis, fault):
    host = member(GCD_REMOTE_TIMEOUT=0.3 if fault == "suspended" else 60)
    if fault == "dead":
        redis.stop()
    elif fault == "suspended":
        redis.process.send_signal(signal.SIGSTOP)
    else:
        host.settings["GCD_REMOTE"] = redis.url.replace("rd@", "rong@")
    assert host.compile(*GRAPHS, *GRAPHS) == ["miss"] * 3 + ["hit"] * 3
    assert host.stats()["remote_errors"] == 1 == host.log().count("doing without the remote cache")
    assert "ss%2Fw" not in host.log() + host.run("gcd-stat", "settings") + host.warnings


def test_server_that_trickles_holds_up_no_compile(hosts, tmp_path):
    def trickle():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.sendall(b"$1000000\r\n")
            while not enough.wait(0.02):
                connection.sendall(b"x")

    enough, key = threading.Event(), key_file(tmp_path / "key", "k" * 32)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        url = f"redis://127.0.0.1:{listener.getsockname()[1]}"
        host = hosts(GCD_REMOTE=url, GCD_REMOTE_KEY_FILE=key, GCD_REMOTE_TIMEOUT=0.5)
        assert host.compile(*GRAPHS) == ["miss"] * 3 and host.stats()["remote_errors"] == 1
        enough.set()


@pytest.mark.full
def test_server_is_tried_again_after_its_rest(member, redis):
    host, sizes = member(), iter(range(1, 1000))
    redis.stop()
    host.compile(GRAPHS[0])
    redis.start()
    while not redis.keys("entry"):
        host.compile(chain("sin", size=next(sizes)))
        time.sleep(0.5)
    assert host.stats()["remote_errors"] == 1


def test_reconnects_and_reads_as_a_user_who_may_not_write(member, redis):
    writer = member()
    writer.compile(GRAPHS[0])
    wait_until(lambda: not redis.keys("lease"), "it has published")
    redis("CLIENT", "KILL", "TYPE", "normal")
    writer.compile(GRAPHS[1])
    wait_until(lambda: len(redis.keys("entry")) == 2, "it has published again")
    assert writer.stats()["remote_errors"] == 0
    redis("ACL", "SETUSER", "reader", "on", ">word", "~gcd:*", "+get", "+select")
    reader = member(GCD_REMOTE=f"redis://reader:word@127.0.0.1:{redis.port}/3")
    assert reader.compile(*reversed(GRAPHS)) == ["miss", "hit", "hit"]


@pytest.mark.parametrize(
    ("url", "key", "mode", "complaint"),
    [
        ("rediss://:secret@127.0.0.1", "k" * 32, 0o600, "GCD_REMOTE must be redis://"),
        ("redis://:secret@127.0.0.1:99999", "k" * 32, 0o600, "GCD_REMOTE must be redis://"),
        ("redis://127.0.0.1:1/one", "k" * 32, 0o600, "GCD_REMOTE must be redis://"),
        ("redis://[::1]:1", None, 0, "GCD_REMOTE needs GCD_REMOTE_KEY_FILE"),
        ("redis://127.0.0.1:1", "short", 0o600, "fewer than 32 bytes"),
        ("redis://127.0.0.1:1", "k" * 32, 0o644, "open to all users"),
    ],
)
def test_bad_remote_settings(hosts, tmp_path, url, key, mode, complaint):
    host = hosts(GCD_REMOTE=url, GCD_REMOTE_KEY_FILE=key and key_file(tmp_path / "key", key, mode))
    said = host.run("gcd-stat", status=1)
    assert complaint in said and "secret" not in said and not host.socket.exists()
