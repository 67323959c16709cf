"""Random lines of Python. Each makes one more value from those so far, which are the list `v`."""

import math
from itertools import zip_longest

import torch

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
MOST_ELEMENTS = 2**23


def put(target, where, value):
    target[where] = value
    return target


def without_grad(function):
    with torch.no_grad():
        return function()


def inferring(function):
    with torch.inference_mode():
        return function()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, g: -2 * g)


class Lopsided(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, y: x + y.sum())
    backward = staticmethod(lambda ctx, g: (g * 3, None))


hide = torch.compiler.allow_in_graph(lambda x, name: getattr(x, name)())
hide_reversed = torch.compiler.allow_in_graph(lambda x: Reversed.apply(x))

SCOPE = {"torch": torch, "F": torch.nn.functional, "hide": hide, "hide_reversed": hide_reversed}
SCOPE |= {helper.__name__: helper for helper in (put, without_grad, inferring, Reversed, Lopsided)}


def _is_affordable(x, y):
    pairs = zip_longest(x.shape[::-1], y.shape[::-1], fillvalue=1)
    return math.prod(map(max, pairs)) <= MOST_ELEMENTS


def _overlaps_itself(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return places.unique().numel() < x.numel()


class Draw:
    """The random choices that lines are made of: two values, two dimensions and a few numbers."""

    def __init__(self, rng, values):
        a, b = (rng.randrange(len(values)) for _ in range(2))
        self.rng, self.tensor = rng, values[a]
        self.x, self.y = f"v[{a}]", f"v[{b if _is_affordable(values[a], values[b]) else a}]"
        self.d, self.e = (rng.randrange(max(self.tensor.dim(), 1)) for _ in range(2))
        self.start, self.step = rng.randrange(3), rng.randrange(1, 3)
        self.before = ":, " * self.d

    def parts(self):
        return self.x, self.y, self.d, self.e


def common(r):
    x, y, d, e = r.parts()
    return [
        f"{x}.transpose({d}, {e})",
        f"{x}.reshape({r.rng.choice([2, 3, 4, 8])}, -1)",
        f"{x}.reshape(-1, {r.rng.choice([2, 4])}, {r.rng.choice([2, 3, 6])})",
        f"{x}[{r.before}{r.start}::{r.step}]",
        f"{x}.select({d}, -1)",
        f"{x}.flip({d})",
        f"{x} * 3 + {y}",
        f"{x} - {x}.amax({d}, keepdim=True)",
        f"{x}.sum({d}, keepdim={r.step == 1})",
        f"{x}.cumsum({d})",
        f"torch.cat([{x}, {x} + 1], {d})",
        f"F.pad({x}, ({r.start}, {r.step}))",
        f"{x}.mul_(2)",
        f"{x}.add_({y}.clone())",
        f"{x}.copy_({x}.flip({d}) % 7)",
    ]


def floats(r):
    x, y, d, e = r.parts()
    return [
        f"{x}.detach()",
        f"{x}.sin() * {y}.mean()",
        f"{x}.float().double()",
        f"{x}.softmax({d}).square()",  # its own sum has a gradient of rounding errors alone
        f"{x}.unsqueeze({d}).expand({'-1, ' * d}2{', -1' * (r.tensor.dim() - d)}).sum({e})",
        f"{x}.roll({r.start}, {d})",
        f"{x}.zero_()",
    ]


def casts(r):
    x, y, _, _ = r.parts()
    return [
        f"{x}.to({r.rng.choice(INTEGERS)})",
        f"{x} > {y}",
        f"torch.where({x} > 1, {y}, {x})",
        f"(({x} % 5).to(torch.{r.rng.choice(['bfloat16', 'half'])}) * 1.5 + {y} % 3).int()",
    ]


def views(r):
    x, _, d, e = r.parts()
    piece = r.rng.choice([0, 1, -1])
    return [
        f"{x}.movedim({d}, {e})",
        f"{x}.flatten()",
        f"{x}.unflatten({d}, (2, -1))",
        f"{x}.unsqueeze({d})",
        f"{x}.squeeze()",
        f"{x}[{r.before}{r.start}::{r.step}]",
        f"{x}[{r.before}:{-r.step}]",
        f"{x}.narrow({d}, 1, {x}.shape[{d}] // 2)",
        f"{x}.select({d}, {piece})",
        f"{x}.chunk({r.step + 1}, {d})[{piece}]",
        f"{x}.split({x}.shape[{d}] // 2, {d})[{piece}]",
        f"{x}.split([1, {x}.shape[{d}] - 1], {d})[{piece}]",
        f"{x}.tensor_split({r.step + 1}, {d})[{piece}]",
        f"{x}.unbind({d})[{piece}]",
        f"{x}.diagonal({piece}, {d}, {e})",
        f"{x}.unfold({d}, {r.start + 1}, {r.rng.randrange(1, 4)})",
        f"{x}.unfold({d}, 2, 2)",
        f"{x}.expand(2, *{x}.shape)",
        f"{x}[{r.before}:1].expand_as({x})",
        f"{x}.as_strided({x}.shape[::-1], {x}.stride()[::-1])",
        f"{x}.view(torch.int64).view({x}.dtype)",
        f"{x}.detach()",
    ]


def idle(r):
    """Ops with nothing to do. Some give their operand, and some a copy."""
    x, y, d, _ = r.parts()
    return [
        f"F.dropout({x}, 0.5, training=False)",
        f"F.dropout({x}, 0.0)",
        f"torch.dropout({x}, 0.5, False)",
        f"F.alpha_dropout({x}, 0.5)",
        f"F.dropout1d({x}, 0.5, training=False)",
        f"{x}.contiguous()",
        f"{x}.to({y}.dtype)",
        f"{x}.type_as({y})",
        f"{x}.conj_physical()",
        f"{x}.real",
        f"{x}.flatten({d}, {d})",
        f"+{x}",
        f"{x}[...]",
        f"torch.atleast_1d({x})",
        f"torch.einsum('...->...', {x})",
        f"{x}.sum_to_size({x}.shape)",
        f"{x}.reshape_as({x})",
        f"{x} * 1",
        f"{x} + 0",
        f"{x}.clone()",
        f"F.pad({x}, (0, 0))",
        f"torch.cat([{x}], {d})",
        f"{x}.repeat([1] * {x}.dim())",
    ]


def unrecorded(r):
    return [f"without_grad(lambda: {line})" for line in (*idle(r), *views(r))]


def stated(r):
    """Their gradients are a user's, or PyTorch's."""
    x, y, d, _ = r.parts()
    return [
        f"Reversed.apply({x})",
        f"hide_reversed({x})",
        *(f"hide({x}, {name!r})" for name in ("detach", "flatten", "sin", "contiguous", "neg_")),
        f"Lopsided.apply({x}, {y})",
        f"{x}.cummin({d}).values",
        f"torch.complex({x}, {x} * 2).imag",
        f"{x}.hypot_({x} + 1)" if not _overlaps_itself(r.tensor) else f"+{x}",
    ]


def cuts(r):
    x, y, _, _ = r.parts()
    return [
        f"{x} + {y}[{y} > 0].sin().sum()",
        f"{x} * ({y} > 1).nonzero().shape[0]",
        f"{x} - ({y} > 0).sum().item()",
        f"torch.cond({y}.sum() > 0, torch.sin, torch.neg, ({x},))",
    ]


def writes(r):
    """Where the target's elements share memory, eager defines only a fill."""
    x, y, d, _ = r.parts()
    fills = [f"{x}.zero_()", f"{x}.fill_({r.step})"]
    first = f"torch.zeros(1, dtype=torch.int64, device={x}.device)"
    turned = f"((torch.arange({x}.shape[{d}], device={x}.device) + 1) % {x}.shape[{d}]).flip(0)"
    others = [
        f"{x}.neg_()",
        f"{x}.mul_(2)",
        f"{x}.relu_()",
        f"{x}.fill_diagonal_(2)",
        f"{x}.tril_()",
        f"{x}.add_({y}.sum())",
        f"{x}.copy_({x}.flip({d}))",
        f"{x}.masked_fill_({x} > 1, 3)",
        f"{x}.index_add_({d}, {first}, {x}.sum({d}, keepdim=True))",
        f"{x}.index_copy_({d}, {turned}, {x} * 2)",
        f"put({x}, slice({r.start}, None, {r.step}), {y}.sum())",
        f"put({x}, {x} > 1, {y}.sum())",
        f"put({x}, {first}, {x}[-1] * 2)",
        f"torch.add({x}, 1, out={x})",
        f"without_grad(lambda: {x}.add_(1))",
    ]
    return fills if _overlaps_itself(r.tensor) else fills + others


def functions(r):
    x, y, d, e = r.parts()
    return [
        f"{x} * 3 + {y}",
        f"{x} * {y}.sum()",
        f"{x}.sum({d})",
        f"{x}.select_scatter({x}.select({d}, 0) + {y}.sum(), {d}, -1)",
        f"{x}.slice_scatter({x}[{r.before}1::{r.step}] * 2, {d}, 1, None, {r.step})",
        f"{x}.diagonal_scatter({x}.diagonal(0, {d}, {e}) * 2, 0, {d}, {e})",
        f"{x}.as_strided_scatter({x}.flatten()[:2] * 2, [2], [{x}.stride(-1)])",
        f"({x} + 1)[1:].as_strided_scatter({x}.flatten()[:2], [2], [1], {r.start + 1})",
        f"torch.as_strided_copy(({x} + 1)[1:], [2], [2], {r.start})",
        f"{x}.masked_scatter({x} > 1, {x} * 2)",
        f"{x}.sort(dim={d}, stable=True).values",
        f"without_grad(lambda: {x}[{r.before}1:])",
        f"inferring(lambda: {x} + 1)",
    ]


FORMS = {
    "integers": [common],
    "training": [common, common, floats],
    "mixed": [common, common, common, casts],
    "aliasing": [views, views, views, idle, writes, writes, functions, functions],
}
FORMS["cut_aliased_training"] = [*FORMS["aliasing"], unrecorded, cuts, cuts]
FORMS["large"] = FORMS["mixed"]
FORMS["aliased_training"] = [*FORMS["aliasing"], unrecorded, stated]


def random_step(rng, values, kind):
    return rng.choice(rng.choice(FORMS[kind])(Draw(rng, values)))
