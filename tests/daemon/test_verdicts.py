"""The daemon keeps one winner for each choice and card."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wire
from support.programs import chain
from support.wire import ballot, vote


def test_the_first_times_decide_for_each_card(host):
    assert vote(host, "ab01") is None
    assert vote(host, "ab01", [3, math.inf, 1]) == vote(host, "ab01", [1, 2, 3]) == 2
    assert vote(host, "ab01", [1, 0.995], card="another") == 0


@pytest.mark.parametrize(
    "request_",
    [
        ballot("no key"),
        ballot("ab", [math.nan]),
        ballot("ab", [1], subject="\x1b[2J"),
        ballot("ab", [1] * 65),
    ],
    ids=["key", "time", "escape", "count"],
)
def test_a_malformed_ballot_is_refused(request_, host):
    with wire.Client(host) as client:
        assert b"malformed" in client.ask(request_)


def test_a_winner_travels_in_a_bundle(hosts, tmp_path):
    first, second = hosts(), hosts()
    vote(first, "ab02", [2, 1])
    first.run("gcd-ctl", "export", tmp_path / "bundle")
    second.run("gcd-ctl", "import", tmp_path / "bundle")
    assert vote(second, "ab02", [1, 2]) == 1


def test_ranks_that_vote_at_once_agree(member):
    fleet = [member(), member()]
    for host in fleet:
        host.stats()

    def cast(rank):
        return vote(fleet[rank % 2], "ab03", [1 if i == rank else 2 for i in range(6)])

    with ThreadPoolExecutor(6) as ranks:
        (winner,) = set(ranks.map(cast, range(6)))
    assert vote(member(), "ab03") == winner


def test_the_tools_take_a_verdict_as_an_entry(host):
    vote(host, "ab04", [2, 1])
    (entry,) = host.stats("list")
    assert "winner" in host.run("gcd-stat", "show", entry["key"])
    host.compile(chain("exp"))
    assert "ab04" not in host.run("gcd-stat", "why")
    host.run("gcd-ctl", "verify")
    host.run("gcd-ctl", "evict", entry["key"])
    assert vote(host, "ab04") is None
