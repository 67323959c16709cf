"""Seeded programs of views, writes and reductions. One that fails is first cut down."""

import math
import random
from itertools import zip_longest

import pytest
import torch
from support.checks import check, copies, rand, sweep
from support.gradients import check_gradients, differentiate

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
EVEN_SHAPES = [(4, 6, 8), (12, 24), (16, 3, 12)]
SHAPES = {
    "integers": EVEN_SHAPES,
    "training": EVEN_SHAPES,
    "mixed": [(5, 7, 9), (13, 24), (6, 1, 35)],
    "large": [(12, 129, 680), (1031, 1032), (2048, 512)],  # where a GPU's races show
}
MOST_ELEMENTS = 2**23


def is_affordable(x, y):
    pairs = zip_longest(x.shape[::-1], y.shape[::-1], fillvalue=1)
    return math.prod(map(max, pairs)) <= MOST_ELEMENTS


def random_step(rng, values, kind):
    """A line of Python over the values so far."""
    a, b = (rng.randrange(len(values)) for _ in range(2))
    x = values[a]
    b = b if is_affordable(x, values[b]) else a
    d, e = (rng.randrange(max(x.dim(), 1)) for _ in range(2))
    start, step = rng.randrange(3), rng.randrange(1, 3)
    forms = [
        f"v[{a}].transpose({d}, {e})",
        f"v[{a}].reshape({rng.choice([2, 3, 4, 8])}, -1)",
        f"v[{a}].reshape(-1, {rng.choice([2, 4])}, {rng.choice([2, 3, 6])})",
        f"v[{a}][{':, ' * d}{start}::{step}]",
        f"v[{a}].select({d}, -1)",
        f"v[{a}].flip({d})",
        f"v[{a}] * 3 + v[{b}]",
        f"v[{a}] - v[{a}].amax({d}, keepdim=True)",
        f"v[{a}].sum({d}, keepdim={step == 1})",
        f"v[{a}].cumsum({d})",
        f"torch.cat([v[{a}], v[{a}] + 1], {d})",
        f"torch.nn.functional.pad(v[{a}], ({start}, {step}))",
        f"v[{a}].mul_(2)",
        f"v[{a}].add_(v[{b}].clone())",
        f"v[{a}].copy_(v[{a}].flip({d}) % 7)",
    ]
    if kind == "training":
        forms += [
            f"v[{a}].detach()",
            f"v[{a}].sin() * v[{b}].mean()",
            f"v[{a}].float().double()",
            f"v[{a}].softmax({d})",
            f"v[{a}].unsqueeze({d}).expand({'-1, ' * d}2{', -1' * (x.dim() - d)}).sum({e})",
            f"v[{a}].roll({start}, {d})",
            f"v[{a}].zero_()",
        ]
    elif kind != "integers":
        forms += [
            f"v[{a}].to({rng.choice(INTEGERS)})",
            f"v[{a}] > v[{b}]",
            f"torch.where(v[{a}] > 1, v[{b}], v[{a}])",
            f"((v[{a}] % 5).to(torch.{rng.choice(['bfloat16', 'half'])}) * 1.5 + v[{b}] % 3).int()",
        ]
    return rng.choice(forms)


def make_inputs(rng, kind):
    """Integers make every comparison exact."""
    shape, trains = rng.choice(SHAPES[kind]), kind == "training"
    dtypes = {"integers": [torch.int64] * 2, "training": [torch.float64] * 2}
    first, second = dtypes.get(kind) or rng.sample(INTEGERS, 2)
    a, b = rand(*shape, dtype=first), rand(*shape[::-1], dtype=second)
    return [x.requires_grad_(trains) for x in (a, b.permute(*reversed(range(len(shape)))))]


def source_of(lines, results, trains):
    body = "".join(f"    v.append({line})\n" for line in lines)
    first = "a * 1, b * 1" if trains else "a, b"
    returned = "".join(f"v[{min(result, len(lines) + 1)}], " for result in results)
    return (
        f"def program(a, b):\n    v = [{first}]\n{body}    return {returned}v[-1] + 1, v[0] * 2\n"
    )


def define(source):
    scope = {"torch": torch}
    exec(source, scope)
    return scope["program"]


def eager_takes(source, inputs, trains):
    try:
        differentiate(define(source), copies(inputs)) if trains else define(source)(*copies(inputs))
    except (RuntimeError, IndexError):
        return False
    return True


def failure_of(source, inputs, trains, dynamic):
    torch.compiler.reset()
    try:
        if trains:
            check_gradients(
                define(source), *inputs, dynamic=dynamic, route="auto", narrowest=torch.float32
            )
        else:
            check(define(source), *inputs, dynamic=dynamic, route="auto", opaque=None)
    except (AssertionError, RuntimeError) as error:
        return error
    return None


def shrink(lines, fails):
    """A line is replaced, not removed, so that the values keep their numbers."""
    for position in reversed(range(len(lines))):
        simpler = [*lines[:position], "v[0]", *lines[position + 1 :]]
        lines = simpler if fails(simpler) else lines
    return lines


def seeds(kind, first, end):
    return sweep([(seed, kind) for seed in range(first, end)], 30)


@pytest.mark.parametrize(
    ("seed", "kind"),
    [
        *seeds("integers", 0, 240),
        *seeds("training", 240, 400),
        *seeds("mixed", 400, 480),
        *(pytest.param(seed, "large", marks=pytest.mark.gpu) for seed in range(480, 512)),
    ],
)
def test_random_program(seed, kind, graphs):
    rng, dynamic, trains = random.Random(seed), seed % 4 == 3, kind == "training"
    inputs, lines = make_inputs(rng, kind), []
    values = [x.detach().clone() for x in inputs]
    while len(lines) < 14:
        line = random_step(rng, values, kind)
        if eager_takes(source_of([*lines, line], range(len(lines) + 3), trains), inputs, trains):
            values.append(eval(line, {"torch": torch, "v": values}))
            lines.append(line)
    results = [rng.randrange(8, len(values)) for _ in range(3)]

    def fails(lines):
        source = source_of(lines, results, trains)
        return eager_takes(source, inputs, trains) and failure_of(source, inputs, trains, dynamic)

    if error := failure_of(source_of(lines, results, trains), inputs, trains, dynamic):
        raise AssertionError(source_of(shrink(lines, fails), results, trains)) from error
    if kind == "large":
        graphs.clear()  # the emulator would take minutes over each under the sanitizers
