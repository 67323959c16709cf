"""Hits, joined requests and kernels shared between graphs."""

import json
import os
import signal

from support import wire
from support.programs import SAMPLE, chain, gated_compiler, wait_until


def outputs(printed):
    return printed.partition("\n")[2]


def test_second_client_hits_even_after_a_restart(site):
    first = site.emulate(SAMPLE.read_text())
    second = site.emulate(SAMPLE.read_text())
    pid = site.stats()["pid"]
    site.run("gcd-ctl", "stop")
    third = site.emulate(SAMPLE.read_text())
    assert ["miss" in first, "hit" in second, "hit" in third] == [True] * 3
    assert outputs(first) == outputs(second) == outputs(third)
    stats = site.stats()
    assert stats["pid"] != pid and stats["seconds_saved"] > 0 and stats["bytes"] > 0
    names = ("requests", "hits", "misses", "joined", "kernels_compiled", "entries", "evictions")
    assert [stats[name] for name in names] == [3, 2, 1, 0, 3, 1, 0]


def test_eight_clients_at_once_cause_one_compile(site):
    gate = gated_compiler(site)
    clients = [site.start("gcd-run", "--target", "emu", SAMPLE) for _ in range(8)]
    wait_until(lambda: site.stats()["requests"] == 8, "all have asked")
    gate.touch()
    printed = [client.communicate()[0].decode() for client in clients]
    assert len({outputs(text) for text in printed}) == 1
    stats = site.stats()
    assert (stats["misses"], stats["joined"], stats["kernels_compiled"]) == (1, 7, 3)


def test_hits_do_not_wait_for_compiles_and_outlive_the_first_requester(site):
    gate = gated_compiler(site)
    site.run("gcd-run", "--compile-only", "--target", "sm_90", SAMPLE)
    with wire.Client(site) as first:
        first.send(wire.compile_request(wire.relu_graph()))
        wait_until(gate.with_suffix(".reached").exists, "the compile has begun")
    with wire.Client(site) as second:
        second.send(wire.compile_request(wire.relu_graph()))
        assert "hit" in site.run("gcd-run", "--compile-only", "--target", "sm_90", SAMPLE)
        gate.touch()
        assert b"pointwise_relu" in second.receive()
    assert site.stats()["joined"] == 1


def test_client_starts_another_daemon_if_one_dies_in_mid_compile(site):
    gate = gated_compiler(site)
    client = site.start("gcd-run", "--target", "emu", SAMPLE)
    wait_until(gate.with_suffix(".reached").exists, "the compile has begun")
    os.kill(site.stats()["pid"], signal.SIGKILL)
    gate.touch()
    assert b"output 0" in client.communicate()[0]


def test_graphs_share_kernels(site):
    layer = "%{1} = aten.mm(%{0}, %w)\n%{2} = aten.tanh(%{1})\n"
    for layers in (12, 5):
        body = "".join(layer.format(2 * i, 2 * i + 1, 2 * i + 2) for i in range(layers))
        site.emulate(f"%0 = input f32[8, 8]\n%w = input f32[8, 8]\n{body}output %{2 * layers}")
    stats = site.stats()
    assert (stats["misses"], stats["kernels_compiled"], stats["kernels_reused"]) == (2, 1, 1)


def test_key_covers_what_the_compiler_reads(shared):
    def key(text, *flags):
        printed = shared.run("gcd-run", "--compile-only", "--target=sm_90", *flags, "-", text=text)
        return printed.split("key ")[1][:12]

    def scaled(number):
        return f"%x = input i32[4]\n%y = aten.mul.Scalar(%x, {number})\noutput %y"

    settings = ["allow tf32", "allow reduced_precision_sums", "default f64", "require determinism"]
    settings += ["symbol n from 1 to 1", "symbol n from 2 to 2"]
    keys = [key(scaled(number)) for number in ("1", "1.0", "true", "0.0", "-0.0")]
    keys += [key(f"{flag}\n{scaled('1')}") for flag in settings]
    keys += [key(scaled("1"), flag) for flag in ("--target=sm_80", "--skip=fold")]
    assert len(set(keys)) == len(keys)
    assert key(scaled("1").replace("%x", "%renamed") + "  # and a comment") == keys[0]


def test_key_follows_each_option_and_not_protobufs_bytes(host):
    def key(*options, graph=None):
        parts = (1, graph or wire.relu_graph()), (2, wire.message((1, "sm_90"), *options))
        return wire.compiled(client.ask(wire.message((2, wire.message(*parts)))))[1][0]

    with wire.Client(host) as client:
        keys = [key(), key((2, 1)), key((3, 0)), key((4, 1))]
        assert len(set(keys)) == len(keys)
        backwards = wire.message(*reversed(wire.fields(wire.relu_graph()).items()))
        assert key((2, 0), graph=backwards + wire.message((6, 0))) == keys[0]


def test_reports(site):
    for _ in range(2):
        site.emulate(chain("exp", "tanh"))
    assert "hit rate    50.0%" in site.run("gcd-stat") and "time saved" in site.run("gcd-stat")
    (entry,) = json.loads(site.run("gcd-stat", "--json", "list"))
    assert (entry["target"], entry["nodes"], entry["kernels"], entry["hits"]) == ("emu", 2, 1, 1)
    assert entry["key"][:12] in site.run("gcd-stat", "list")
    shown = site.run("gcd-stat", "show", entry["key"][:6])
    assert all(part in shown for part in ("aten.tanh", "pointwise_exp_tanh<<<", "tanhf("))
    assert "no key starts with" in site.run("gcd-stat", "show", entry["key"] + "0", status=1)


def test_a_repeated_hit_is_the_same_and_ends_with_its_entry(site):
    with wire.Client(site) as client:
        replies = [wire.compiled(client.ask(wire.gpu_request(8))) for _ in range(4)]
        assert replies == [(False, replies[0][1])] + [(True, replies[0][1])] * 3
        assert (site.stats()["requests"], site.stats()["hits"]) == (4, 3)
        site.run("gcd-ctl", "clear")
        assert wire.compiled(client.ask(wire.gpu_request(8))) == replies[0]
