"""Seeded programs of views, writes and reductions. One that fails is first cut down."""

import random

import pytest
import torch
from support.checks import check, copies, rand, sweep
from support.gradients import check_gradients, differentiate


def random_step(rng, values, trains):
    """A line of Python over the values so far."""
    a, b = (rng.randrange(len(values)) for _ in range(2))
    x = values[a]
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
    if trains:
        forms += [
            f"v[{a}].detach()",
            f"v[{a}].sin() * v[{b}].mean()",
            f"v[{a}].float().double()",
            f"v[{a}].softmax({d})",
            f"v[{a}].unsqueeze({d}).expand({'-1, ' * d}2{', -1' * (x.dim() - d)}).sum({e})",
            f"v[{a}].roll({start}, {d})",
            f"v[{a}].zero_()",
        ]
    return rng.choice(forms)


def make_inputs(rng, trains):
    """Integers make every comparison exact."""
    shape, dtype = (
        rng.choice([(4, 6, 8), (12, 24), (16, 3, 12)]),
        torch.float64 if trains else torch.int64,
    )
    a, b = rand(*shape, dtype=dtype), rand(*shape[::-1], dtype=dtype)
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


@pytest.mark.parametrize(
    ("seed", "trains"), list(sweep([(seed, seed >= 240) for seed in range(400)], 30))
)
def test_random_program(seed, trains):
    rng, dynamic = random.Random(seed), seed % 4 == 3
    inputs, lines = make_inputs(rng, trains), []
    values = [x.detach().clone() for x in inputs]
    while len(lines) < 14:
        line = random_step(rng, values, trains)
        if eager_takes(source_of([*lines, line], range(len(lines) + 3), trains), inputs, trains):
            values.append(eval(line, {"torch": torch, "v": values}))
            lines.append(line)
    results = [rng.randrange(8, len(values)) for _ in range(3)]

    def fails(lines):
        source = source_of(lines, results, trains)
        return eager_takes(source, inputs, trains) and failure_of(source, inputs, trains, dynamic)

    if error := failure_of(source_of(lines, results, trains), inputs, trains, dynamic):
        raise AssertionError(source_of(shrink(lines, fails), results, trains)) from error
