"""docs/ops.md follows the daemon's table. Run this file as a script to rewrite its lists."""

import textwrap
from pathlib import Path

import pytest
from torch_gcd import _daemon

PAGE = Path(__file__).resolve().parents[2] / "docs/ops.md"
HEADINGS = {"library": "## Sent to a library", "compile": "## Compiled into kernels"}


def current_page():
    text = PAGE.read_text().partition(HEADINGS["library"])[0]
    for way, heading in HEADINGS.items():
        names = sorted(
            op.removeprefix("aten.")
            for op, (known, *flags) in _daemon.op_table().items()
            if known == way and op.startswith("aten.") and not {"in_place", "on_lists"} & set(flags)
        )
        text += f"{heading}\n\n```\n{textwrap.fill(' '.join(names), 100)}\n```\n\n"
    return text[:-1]


def test_the_manual_lists_every_rule():
    assert PAGE.read_text() == current_page()


@pytest.mark.parametrize(
    ("op", "facts"),
    [
        ("add.Tensor", "compile"),
        ("add_.Tensor", "compile in_place"),
        ("_foreach_add_.*", "compile in_place on_lists"),
        ("linear", "library"),
        ("detach", "compile view detached"),
        ("dropout_", "compile draws drops in_place"),
        ("randn_like.*", "pytorch detached"),
        ("empty.memory_format", "compile uninitialized"),
        ("_scaled_dot_product_cudnn_attention", "library drops tokens"),
        ("t_", None),
    ],
)
def test_a_client_is_sent_each_ops_flags(op, facts):
    assert _daemon.op_table().get(f"aten.{op}") == (facts and facts.split())


if __name__ == "__main__":
    PAGE.write_text(current_page())
