"""max-autotune: a client times the alternatives, and everybody adopts the daemon's winner."""

from itertools import product

import pytest
import torch
import torch_gcd
from support.checks import DEVICE, Counting, compare, rand, sweep
from support.plans import shown
from support.tuning import choices_of, rig, tuned, vote
from torch_gcd import _daemon, _native

pytestmark = pytest.mark.sanitized(False)


def layers(x, first, second):
    return ((x @ first).sin() @ second).cos() @ first


def operands(rows):
    return rand(rows, 32), rand(32, 32), rand(32, 32)


def test_layers_share_a_choice_and_a_later_job_adopts_its_winner(graphs, own_daemon):
    compare(tuned(layers), layers, *operands(40))
    source, first = graphs[-1]
    (choice,) = choices_of(own_daemon, source)
    assert vote(own_daemon, choice) is not None and first["times"].count("winner") == 1
    torch.compiler.reset()
    counts = Counting()
    compare(tuned(layers), layers, *operands(40))
    assert graphs[-1][1]["times"] == first["times"] and counts["misses"] == 0


MEMORY_BOUND = {
    "row": (lambda x: (x.softmax(1), x.sum(1)), (2051, 520)),
    "long_row": (lambda x: x.log_softmax(1), (300, 5000)),
    "column": (lambda x: x.softmax(0), (130, 8200)),
    "tile": (lambda x: x.sin(), (1031, 1024)),
    "channels": (lambda x: x * x[0].float() + x[1].float(), (5501, 192)),
}


@pytest.mark.parametrize(
    ("name", "way"), list(sweep(product(MEMORY_BOUND, range(4)), 4, lambda name, way: name))
)
def test_each_share_of_a_kernels_work(name, way, graphs, own_daemon, monkeypatch):
    function, shape = MEMORY_BOUND[name]
    rig(monkeypatch, own_daemon, way)
    compare(tuned(function), function, rand(*shape, dtype=torch.bfloat16))
    (count,) = choices_of(own_daemon, graphs[-1][0]).values()
    assert count > 1 and graphs[-1][1]["times"].count("winner") == 1


def test_a_kernels_shares_are_timed(graphs, own_daemon):
    function, shape = MEMORY_BOUND["row"]
    compare(tuned(function), function, rand(*shape))
    assert "twice the work for each thread" in graphs[-1][1]["times"]


def test_a_kernel_that_takes_indices_is_not_timed(graphs, daemon):
    def function(x, rows):
        return x[rows].softmax(1)

    compare(tuned(function), function, rand(8, 512), torch.arange(2048, device=DEVICE) % 8)
    assert not choices_of(daemon, graphs[-1][0])


def test_a_winner_is_run_whatever_it_is(graphs, daemon, monkeypatch):
    rig(monkeypatch, daemon, 2)
    compare(tuned(layers), layers, *operands(48))
    assert shown(graphs, daemon).count("# algorithm 2") == 3


def test_a_winner_that_does_not_exist_is_no_harm(daemon, monkeypatch):
    monkeypatch.setattr("support.tuning.choices_of", lambda *a: dict.fromkeys(choices_of(*a), 64))
    rig(monkeypatch, daemon, 63)
    compare(tuned(layers), layers, *operands(56))


def test_the_default_mode_ignores_winners(graphs, daemon, monkeypatch):
    rig(monkeypatch, daemon, 1)
    for compiled in (tuned(layers), torch.compile(lambda *a: layers(*a), backend="gcd")):
        compare(compiled, layers, *operands(64))
    assert "algorithm" not in shown(graphs, daemon) and not graphs[-1][1]["times"]


def test_tensors_and_the_random_stream_are_left_alone():
    args = operands(72)
    before, state = [x.clone() for x in args], torch.manual_seed(1) and rand(4)
    torch.manual_seed(1)
    tuned(layers)(*args)
    assert torch.equal(rand(4), state) and all(map(torch.equal, args, before))


def test_determinism_leaves_nothing_to_choose(graphs, daemon):
    torch.use_deterministic_algorithms(True)
    try:
        tuned(layers)(*operands(80))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not choices_of(daemon, graphs[-1][0]) and not graphs[-1][1]["times"]


@pytest.mark.parametrize("options", [{"route": "aot"}, {"wait": False}], ids=str)
def test_with_other_options(options, graphs):
    compare(tuned(layers, **options), layers, *operands(88))
    assert "winner" in graphs[-1][1]["times"]


def test_with_the_cache_off_nothing_is_stored(graphs, own_daemon, monkeypatch):
    monkeypatch.setenv("GCD_CACHE", "off")
    compare(tuned(layers), layers, *operands(40))
    assert "winner" in graphs[-1][1]["times"] and own_daemon.stats()["entries"] == 0


def test_explain_and_show_give_the_times(capsys, graphs, daemon):
    torch_gcd.explain(tuned(layers), *operands(96))
    assert "winner" in capsys.readouterr().out
    offer = _native.compile(None, graphs[-1][0], graphs[-1][1]["target"], _daemon.nvrtc_dir())[1]
    assert "winner" in daemon.run("gcd-stat", "show", offer["key"])
