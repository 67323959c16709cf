"""Makes a program from a seed, holds it against eager, and cuts it down if it fails.

As a script it tries fresh seeds: python -m support.random_programs SECONDS [KIND]...
"""

import dataclasses
import itertools
import os
import random
import sys
import time
import warnings

import torch

from support.checks import DEVICE, Counting, compare, copies, rand
from support.gradients import assert_all_agree, differentiate, three_runs
from support.random_steps import INTEGERS, SCOPE, random_step

EVEN_SHAPES = [(4, 6, 8), (12, 24), (16, 3, 12)]
SMALL_SHAPES = [(7,), (8,), (4, 5), (6, 3), (2, 5, 4)]
SHAPES = {
    "integers": EVEN_SHAPES,
    "training": EVEN_SHAPES,
    "mixed": [(5, 7, 9), (13, 24), (6, 1, 35)],
    "large": [(12, 129, 680), (1031, 1032), (2048, 512)],  # where a GPU's races show
    "aliasing": SMALL_SHAPES,
    "aliased_training": SMALL_SHAPES,
    "cut_aliased_training": SMALL_SHAPES,
}

# Larger inputs can make windows overlap, and a graph break can make inputs of views.
STATED_LIMITS = ("whose elements share memory", "overlap, and the graph writes", "lies elsewhere")
STATED_LIMITS += ("shares memory with another tensor, and not its gradient",)


def _litter():
    """Leaves NaNs in free memory, to show up a read of what was never written."""
    return [torch.full((64,), torch.nan, dtype=torch.float64, device=DEVICE) for _ in range(300)]


def _none_for_zeros(got, eager):
    """AOTAutograd gives zeros to an input that only an unused output reaches."""
    return None if eager is None and got is not None and not got.any() else got


@dataclasses.dataclass(frozen=True)
class Program:
    calls: list  # the inputs of each
    trains: bool
    dynamic: bool
    route: str
    is_whole: bool  # so that Dynamo lets sizes depend on data
    lines: tuple = ()
    results: tuple = ()

    @property
    def source(self):
        first = "a * 1, b * 1" if self.trains else "a, b"
        body = "".join(f"    v.append({line})\n" for line in self.lines)
        returned = "".join(f"v[{result}], " for result in self.results)
        end = f"    return {returned}v[-1] + 1, v[0] * 2\n"
        return f"def program(a, b):\n    v = [{first}]\n{body}{end}"

    @property
    def misleads_aot(self):
        """About strides. A scatter's result keeps its operand's gaps, which AOTAutograd closes at a
        write. It also traces a product with a number that depends on data in another layout."""
        return self.is_whole or any("_scatter(" in line for line in self.lines)

    def __str__(self):
        given = [[(*x.shape, x.stride(), x.storage_offset()) for x in call] for call in self.calls]
        return f"{self.source}route={self.route}, dynamic={self.dynamic}, inputs={given}"

    def define(self):
        scope = dict(SCOPE)
        exec(self.source, scope)
        return scope["program"]

    def eager_takes(self, inputs):
        function, given = self.define(), copies(inputs)
        try:
            differentiate(function, given) if self.trains else function(*given)
        except (RuntimeError, IndexError, ValueError, TypeError):
            return False
        return True

    def failure(self, backend="gcd", strides=True):
        torch.compiler.reset()
        function, options = self.define(), {"route": self.route} if backend == "gcd" else None
        how = {"dynamic": self.dynamic, "fullgraph": self.is_whole, "options": options}
        compiled = torch.compile(function, backend=backend, **how)
        counts = Counting()
        try:
            for inputs in filter(self.eager_takes, self.calls):
                _litter()
                if self.trains:
                    runs = three_runs(compiled, function, inputs)
                    got = list(map(_none_for_zeros, *runs[:2])) if counts["via_aot"] else runs[0]
                    assert_all_agree(got, *runs[1:], torch.float32)
                with torch.set_grad_enabled(self.trains):
                    compare(compiled, function, *inputs, narrowest=torch.float32, strides=strides)
        except (AssertionError, RuntimeError) as error:
            is_excused = counts["via_aot"] and self.misleads_aot
            if strides and is_excused and "strides differ" in str(error):
                return self.failure(backend, strides=False)
            return None if any(limit in str(error) for limit in STATED_LIMITS) else error
        return None

    def fault(self):
        """Dynamo gets some programs wrong before any backend sees them, and AOTAutograd
        crashes on others."""
        error = self.failure()
        crashes = isinstance(error, torch._dynamo.exc.InternalTorchDynamoError)
        crashes |= self.route == "aot" and isinstance(
            error, torch._dynamo.exc.BackendCompilerFailed
        )
        return error and not self.failure("aot_eager" if crashes else "eager") and error

    def simpler(self):
        """A line is replaced, not removed, so that the values keep their numbers."""
        for position in range(len(self.results)):
            yield {"results": self.results[:position] + self.results[position + 1 :]}
        for position, line in reversed(list(enumerate(self.lines))):
            operand = line[line.index("v[") :].partition("]")[0] + "]"
            if line != operand:
                yield {"lines": (*self.lines[:position], operand, *self.lines[position + 1 :])}

    def shrunk(self, fails):
        smaller = (dataclasses.replace(self, **change) for change in self.simpler())
        found = next(filter(fails, smaller), None)
        return found.shrunk(fails) if found else self


def _make_inputs(shape, dtypes, trains, offset=0):
    """The second is transposed."""
    size = torch.Size(shape).numel()
    a, b = (rand(offset + size, dtype=dtype)[offset:] for dtype in dtypes)
    b = b.view(shape[::-1]).permute(*reversed(range(len(shape))))
    return [x.detach().requires_grad_(trains) for x in (a.view(shape), b)]


def make(seed, kind):
    """Integers make every comparison exact. Where views matter, a second call has inputs that lie
    elsewhere in their storage, and under dynamic sizes are larger."""
    rng, trains, aliases = random.Random(seed), "training" in kind, "alias" in kind
    torch.manual_seed(seed)
    shape, dynamic = rng.choice(SHAPES[kind]), rng.random() < (0.5 if aliases else 0.25)
    dtypes = [torch.float64 if trains or aliases else torch.int64] * 2
    dtypes = rng.sample(INTEGERS, 2) if kind in ("mixed", "large") else dtypes
    calls = [_make_inputs(shape, dtypes, trains, rng.choice([0, 0, 2]) * aliases)]
    if aliases:
        grown = tuple(n + dynamic * rng.randrange(1, 4) for n in shape)
        calls.append(_make_inputs(grown, dtypes, trains, rng.choice([0, 4])))
    route = rng.choice(["auto", "aot"]) if aliases and "cut" not in kind else "auto"
    program = Program(calls, trains, dynamic, route, "cut" in kind)

    values, length = copies(calls[0]), rng.randrange(4, 10) if aliases else 14
    values = [x.detach() for x in values]
    while len(program.lines) < length:
        line = random_step(rng, values, kind)
        every = tuple(range(len(values) + 1))
        longer = dataclasses.replace(program, lines=(*program.lines, line), results=every)
        if longer.eager_takes(calls[0]):
            values.append(eval(line, SCOPE | {"v": values}))
            program = longer
    later = range(len(values) // 2, len(values))
    return dataclasses.replace(program, results=tuple(rng.choices(later, k=3)))


def check(seed, kind):
    program = make(seed, kind)
    if error := program.fault():
        raise AssertionError(f"{kind} {seed}:\n{program.shrunk(Program.fault)}") from error


def hunt(seconds, kinds):
    os.environ.update(GCD_STRICT="1", GCD_TARGET="emu")
    warnings.simplefilter("ignore")
    end, tried, failed = time.monotonic() + seconds, 0, 0
    for kind in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(kinds)):
        tried += 1
        try:
            check(random.SystemRandom().randrange(1 << 31), kind)
        except AssertionError as error:
            failed += 1
            print(f"{error}\n{error.__cause__!r:.400}\n", flush=True)
    print(f"{failed} of {tried} programs failed")
    return failed


if __name__ == "__main__":
    sys.exit(bool(hunt(float(sys.argv[1]), sys.argv[2:] or sorted(SHAPES.keys() - {"large"}))))
