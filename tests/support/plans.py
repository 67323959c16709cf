"""What the daemon has made of the last graph that a test compiled."""

import re


def shown(graphs, daemon):
    return daemon.run("gcd-stat", "show", graphs[-1][1]["key"])


def launched(graphs, daemon):
    """The schedules of its kernels."""
    return sorted(re.findall(r"^EXPORT\(([a-z]+)", shown(graphs, daemon), re.MULTILINE))


def largest_buffer(graphs, daemon):
    """In elements, of those that it allocates."""
    sizes = re.findall(r"allocate +b\d+ \w+\[(\d+)\]", shown(graphs, daemon))
    return max(map(int, sizes), default=0)


def applications(graphs, name):
    return next(count for known, count, *_ in graphs[-1][1]["passes"] if known == name)
