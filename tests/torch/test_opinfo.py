"""PyTorch's own database of ops and samples, against eager. --opinfo runs all of it."""

import random
import zlib

import pytest
import torch
from support import oracle
from support.checks import DEVICE, Counting, copies
from support.gradients import differentiate
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]
ONE_IN, SMALL = 40, 64
# Their values are not defined, or depend on what lies outside their arguments.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "as_strided.partial_views")


def cases():
    for entry in op_db:
        for dtype in DTYPES:
            name = f"{entry.full_name}-{str(dtype).removeprefix('torch.')}"
            marks = pytest.mark.opinfo if zlib.crc32(name.encode()) % ONE_IN else ()
            if dtype in entry.supported_dtypes(DEVICE.type):
                yield pytest.param(entry, dtype, id=name, marks=marks)


def is_strided(x):
    return not isinstance(x, torch.Tensor) or (x.layout == torch.strided and not x.is_conj())


def draws(function, args):
    """Some entries seed the generator themselves, which also shows here."""
    state = torch.cuda.get_rng_state if DEVICE.type == "cuda" else torch.get_rng_state
    torch.manual_seed(1)
    before = state()
    function(*copies(args))
    return not torch.equal(before, state())


def results_of(callee, args, with_gradients, widen=False):
    given = copies(args, widen)
    return differentiate(callee, given) if with_gradients else tree_leaves((callee(*given), given))


class Comparison:
    """Small float results are pooled over the samples, since one rounding can swing them."""

    def __init__(self, dtype):
        self.narrowest = dtype if dtype.is_floating_point else None
        self.pools = {}

    def add(self, got, eager, exact, has_values):
        for position, (a, b, c) in enumerate(zip(got, eager, exact, strict=True)):
            if not isinstance(b, torch.Tensor):
                assert a is None if b is None else a == b or not has_values or b != b, (
                    position,
                    a,
                    b,
                )
                continue
            assert (a.dtype, a.shape, a.requires_grad) == (b.dtype, b.shape, b.requires_grad)
            a, b, c = (
                x.detach().to_dense() for x in (a, b, b if c is None or c.shape != b.shape else c)
            )
            if has_values and b.is_floating_point() and b.numel() < SMALL:
                self.pools.setdefault((position, b.dtype), []).append(
                    [x.flatten() for x in (a, b, c.double())]
                )
            elif has_values:
                self.compare(a, b, c)

    def compare(self, got, eager, exact):
        is_narrower = (
            self.narrowest
            and eager.is_floating_point()
            and self.narrowest.itemsize < eager.dtype.itemsize
        )
        oracle.assert_values_agree(got, eager, exact, self.narrowest if is_narrower else None)

    def finish(self):
        for pool in self.pools.values():
            self.compare(*map(torch.cat, zip(*pool, strict=True)))


def dynamo_fails(function, args, with_gradients):
    torch.compiler.reset()
    try:
        results_of(torch.compile(function, backend="eager", fullgraph=True), args, with_gradients)
    except RuntimeError:
        return True
    return False


def check_sample(entry, sample, comparison):
    """Returns how it went, unless eager itself rejects it."""
    op = entry.op

    def function(first, args, kwargs):
        return op(first, *args, **kwargs)

    args = sample.input, sample.args, sample.kwargs
    if not all(map(is_strided, tree_leaves(args))):
        return None
    try:
        outputs = tree_leaves(function(*copies(args)))
        gradients = any(
            getattr(y, "requires_grad", False) and y.is_floating_point() for y in outputs
        )
        eager = results_of(function, args, gradients)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    try:
        exact = results_of(function, args, gradients, widen=True)
    except (RuntimeError, TypeError):
        exact = eager
    torch.compiler.reset()
    counts = Counting()
    try:
        got = results_of(torch.compile(function, backend="gcd", fullgraph=True), args, gradients)
    except RuntimeError:
        if dynamo_fails(function, args, gradients):
            return "untraceable"
        raise
    comparison.add(
        got, eager, exact, not entry.full_name.startswith(UNDEFINED) and not draws(function, args)
    )
    return "opaque" if counts["opaque_steps"] else "compiled"


@pytest.mark.parametrize(("entry", "dtype"), list(cases()))
def test_entry(entry, dtype, request, record_property):
    wanted = entry.supports_autograd and dtype in entry.supported_backward_dtypes(DEVICE.type)
    samples = list(
        entry.sample_inputs(DEVICE.type, dtype, requires_grad=wanted and dtype.is_floating_point)
    )
    most = request.config.getoption("--samples") or (
        len(samples) if request.config.getoption("--opinfo") else 3
    )
    comparison, outcomes = Comparison(dtype), set()
    for sample in random.Random(0).sample(samples, min(most, len(samples))):
        print(sample.summary())
        outcomes.add(check_sample(entry, sample, comparison))
    comparison.finish()
    worst = next((word for word in ("untraceable", "opaque", "compiled") if word in outcomes), None)
    if not worst:
        pytest.skip("eager takes none of these samples")
    record_property("opinfo", (entry.full_name, worst))
