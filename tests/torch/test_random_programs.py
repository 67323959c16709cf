"""Seeded programs of views, writes, no-ops and reductions."""

import pytest
from support import random_programs
from support.checks import sweep


def seeds(kind, count, one_in):
    return sweep([(seed, kind) for seed in range(count)], one_in, kind_of=lambda _, kind: kind)


@pytest.mark.parametrize(
    ("seed", "kind"),
    [
        *seeds("integers", 240, 60),
        *seeds("training", 160, 40),
        *seeds("mixed", 80, 40),
        *seeds("aliasing", 240, 30),
        *seeds("aliased_training", 240, 30),
        *seeds("cut_aliased_training", 60, 30),
        *(pytest.param(seed, "large", marks=pytest.mark.gpu) for seed in range(32)),
    ],
)
def test_random_program(seed, kind, graphs):
    random_programs.check(seed, kind)
    if kind == "large":
        graphs.clear()  # the emulator would take minutes over each under the sanitizers
