"""CUDA graphs for a program in C."""

import subprocess
from pathlib import Path

import pytest
from support import programs

STEPS = 12


@pytest.fixture
def program(site, tmp_path):
    if site.programs == programs.sanitized_dir():
        return site.programs / "tests/daemon/replays"
    package, source = programs.installed_dir(), Path(__file__).with_name("replays.c")
    flags = [f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-lgcd"]
    subprocess.run(["cc", source, *flags, "-o", tmp_path / "replays"], check=True)
    return tmp_path / "replays"


@pytest.mark.parametrize("ordinal", [-1, pytest.param(0, marks=pytest.mark.gpu)])
def test_replays_give_the_same_bits_by_default(site, program, ordinal):
    plain = site.run(program, ordinal, env={"GCD_CUDAGRAPHS": 0, "GCD_LOG": "debug"})
    assert "recorded" not in site.warnings and len(set(plain.split())) > 2 * STEPS
    assert site.run(program, ordinal, env={"GCD_LOG": "debug"}) == plain
    assert 4 <= site.warnings.count("launches as a CUDA graph") < STEPS


def test_a_bad_setting_is_named(site, program):
    complaint = site.run(program, -1, env={"GCD_CUDAGRAPHS": "yes"}, status=1)
    assert "GCD_CUDAGRAPHS must be auto, 0 or 1" in complaint
