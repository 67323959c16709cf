"""docs/ops.md follows the daemon's table. Run this file as a script to rewrite its lists."""

import textwrap
from pathlib import Path

from torch_gcd import _daemon

PAGE = Path(__file__).resolve().parents[2] / "docs/ops.md"
HEADINGS = {"library": "## Sent to a library", "compile": "## Compiled into kernels"}


def current_page():
    text = PAGE.read_text().partition(HEADINGS["library"])[0]
    for way, heading in HEADINGS.items():
        names = sorted(
            op.removeprefix("aten.") for op, known in _daemon.known_ops().items() if known == way
        )
        text += f"{heading}\n\n```\n{textwrap.fill(' '.join(names), 100)}\n```\n\n"
    return text[:-1]


def test_the_manual_lists_every_rule():
    assert PAGE.read_text() == current_page()


if __name__ == "__main__":
    PAGE.write_text(current_page())
