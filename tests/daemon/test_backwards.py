"""Graphs in text form that spell out a backward, or say what forward is to save."""

import pytest
from support.printed import results

OPEN = """
%x = input f32[4] requires_grad
%y = no_grad aten.round(%x)
%g = gcd.backward([%y])
"""
CLOSE = "%z = gcd.attach([%y], [%x], [%gx])\n"


def test_a_stated_gradient_need_not_be_linear(shared):
    graph = OPEN + "%gx = aten.full_like(%g, 7)\n" + CLOSE + "output %z\n"
    assert "gradient of input 0: f32[4]{1} = 7 7 7 7 (sum 28)" in results(shared.emulate(graph))


def test_a_source_may_get_no_gradient(shared):
    graph = OPEN + "%z = gcd.attach([%y], [%x], [none])\noutput %z\n"
    assert "gradient of input 0: none" in results(shared.emulate(graph))


NEGATE = "%gx = aten.neg(%g)\n"
MISTAKES = {
    "output %y": "no gcd.attach closes the last backward",
    "%h = gcd.backward([%y])\noutput %y": "another backward is still open",
    NEGATE + CLOSE + "output %gx": "a value of a backward is used outside it",
    NEGATE + CLOSE + CLOSE.replace("%z", "%w") + "output %w": "it must close a gcd.backward",
    "%gx = aten.sum(%g)\n" + CLOSE + "output %z": "gradient 0 may have other sizes than its source",
    "%gx = aten.gt.Scalar(%g, 0)\n" + CLOSE + "output %z": "must have the dtype of its source",
    "%z = gcd.attach([%y], [%x], [%g, %g])\noutput %z": "a gradient, or none, for each source",
    "%gx = aten.mul_.Tensor(%y, %g)\n" + CLOSE + "output %z": "writes to a tensor of forward",
    "save 101 percent": "line 5: forward cannot save more than 100 percent",
}


@pytest.mark.parametrize("rest", MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_named(shared, rest):
    assert MISTAKES[rest] in shared.emulate(OPEN + rest + "\n", status=1)


@pytest.mark.parametrize(
    ("head", "prefix", "saved"),
    [
        ("", "", 1),
        ("", "recompute 1", 0),
        ("", "recompute 1 keep", 1),
        ("save 0 percent", "", 0),
        ("save 100 percent", "", 1),
    ],
)
def test_whether_a_product_is_saved(shared, head, prefix, saved):
    graph = f"""{head}
        %x = input f32[64, 64] requires_grad
        %y = {prefix} aten.mm(%x, %x)
        %z = {prefix.removesuffix("keep")} aten.sin(%y)
        output %z
    """
    lines = shared.emulate(graph, "--dump").splitlines()
    assert sum(line.startswith("save      b") and "# input" not in line for line in lines) == saved
