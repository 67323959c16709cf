import ctypes
from collections import Counter

import pytest


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run whole sweeps, not seeded slices")
    parser.addoption("--opinfo", action="store_true", help="run all of PyTorch's op database")
    parser.addoption("--samples", type=int, help="at most this many samples of each of its entries")


def _has_gpu():
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0 < count.value


def pytest_collection_modifyitems(config, items):
    for mark in ("full", "opinfo"):
        if not config.getoption(f"--{mark}"):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(mark)])
            items[:] = [item for item in items if not item.get_closest_marker(mark)]
    if not _has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="there is no GPU"))


def pytest_terminal_summary(terminalreporter, config):
    """An entry of the op database counts by its worst dtype."""
    outcomes = {}
    for report in terminalreporter.stats.get("passed", []):
        for name, outcome in (value for key, value in report.user_properties if key == "opinfo"):
            outcomes[name] = max(outcomes.get(name, ""), outcome)
    if config.getoption("--opinfo"):
        terminalreporter.write_line(
            f"entries of the op database: {dict(Counter(outcomes.values()))}"
        )
