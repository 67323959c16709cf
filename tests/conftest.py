import ctypes
from collections import Counter

import pytest

LEAST_COMPILED_ENTRIES = 300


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


def _count_entries(config):
    """An entry of the op database counts by its worst dtype."""
    outcomes = {}
    for report in config.pluginmanager.get_plugin("terminalreporter").stats.get("passed", []):
        for name, outcome in (value for key, value in report.user_properties if key == "opinfo"):
            outcomes[name] = max(outcomes.get(name, ""), outcome)
    return Counter(outcomes.values())


def pytest_sessionfinish(session):
    config = session.config
    is_whole = config.getoption("--opinfo") and not config.getoption("-k")
    if is_whole and not hasattr(config, "workerinput"):
        counts = _count_entries(config)
        if counts and counts["compiled"] < LEAST_COMPILED_ENTRIES:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _report_frames(reporter):
    """Under GCD_RESTORE=verify every frame is traced, whether or not it was restored."""
    restored, traced = Counter(), Counter()
    for report in reporter.stats.get("", []):
        for module, *counts in (value for key, value in report.user_properties if key == "frames"):
            restored[module] += counts[0]
            traced[module] += counts[1]
    for module in sorted(+traced):
        reporter.write_line(f"{module}: restored {restored[module]} of {traced[module]} frames")


def pytest_terminal_summary(terminalreporter, config):
    _report_frames(terminalreporter)
    if config.getoption("--opinfo"):
        terminalreporter.write_line(
            f"entries of the op database: {dict(_count_entries(config))}; "
            f"at least {LEAST_COMPILED_ENTRIES} of all must be compiled"
        )
