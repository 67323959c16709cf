"""These tests drive the real programs, built with the sanitizers where tests/run has built them."""

import pytest
from support import programs


def _site(directory):
    site = programs.Site(directory, programs.sanitized_dir() or programs.installed_dir() / "bin")
    yield site
    site.close()


@pytest.fixture
def site(tmp_path):
    """An empty cache, and no daemon yet."""
    yield from _site(tmp_path)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """For tests that do not care what the daemon has seen before."""
    yield from _site(tmp_path_factory.mktemp("shared"))
