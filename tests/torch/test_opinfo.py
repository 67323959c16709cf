"""PyTorch's own database of ops and samples, against eager. --opinfo runs all of it."""

import random
import zlib
from contextlib import nullcontext

import pytest
import torch
from support import oracle
from support.checks import DEVICE, Counting, copies
from support.gradients import differentiate
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves
from torch_gcd import GcdError
from torch_gcd._debug.ties import SORTS, Stably

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]
ONE_IN, SMALL, TOGETHER = 120, 64, 24
# Their values are not defined, or depend on what lies outside their arguments.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "as_strided.partial_views")

# gcd gives NaN where float64 does. Eager in bf16 does not: on the CPU a quotient overflows, and a
# power's gradient rounds the exponent, perhaps to a whole number.
OTHER_NANS = ("fmod", "remainder", "pow", "__rpow__")
# PyTorch traces other strides than it computes, and gcd gives those that it traced.
OTHER_STRIDES = ("nn.functional.max_unpool2d",)
# On the CPU, PyTorch traces a result with another dtype than it computes, and gcd raises.
MISTRACED = ("nn.functional.embedding_bag",)
# They leave the direct route for their gradient alone. docs/ops.md gives the reasons.
INDIRECT_GRADIENTS = ("native_layer_norm",)


def cases():
    for entry in op_db:
        for dtype in DTYPES:
            name = f"{entry.full_name}-{str(dtype).removeprefix('torch.')}"
            marks = [pytest.mark.opinfo] if zlib.crc32(name.encode()) % ONE_IN else []
            if (DEVICE.type, dtype) == ("cpu", torch.bfloat16) and entry.full_name in MISTRACED:
                marks.append(pytest.mark.xfail(raises=GcdError, strict=True))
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

    def __init__(self, entry, dtype):
        self.mends_eager = dtype == torch.bfloat16 and entry.full_name in OTHER_NANS
        self.narrowest = dtype if dtype.is_floating_point else None
        self.pools = {}
        self.checks_strides = entry.name not in OTHER_STRIDES

    def add(self, roles, got, eager, exact, has_values):
        for role, a, b, c in zip(roles, got, eager, exact, strict=True):
            if b is None:
                # AOTAutograd gives a tensor of no elements a gradient where eager may not.
                assert a is None or (role[0] == "gradient" and not a.numel()), role
            elif not isinstance(b, torch.Tensor):
                assert a == b or not has_values or b != b, role
            else:
                assert (a.dtype, a.shape, a.requires_grad) == (b.dtype, b.shape, b.requires_grad)
                if self.checks_strides and b.layout == torch.strided and role[0] == "output":
                    assert oracle.strides_of(a) == oracle.strides_of(b), role
                if has_values:
                    self.add_values(role, a, b, b if c is None or c.shape != b.shape else c)

    def add_values(self, role, *tensors):
        got, eager, exact = (x.detach().to_dense() for x in tensors)
        if self.mends_eager:
            eager = torch.where(eager.isnan() != exact.isnan(), exact.to(eager.dtype), eager)
        if eager.is_floating_point() and eager.numel() < SMALL:
            pool = self.pools.setdefault((role, eager.dtype), [])
            pool.append([x.flatten() for x in (got, eager, exact.double())])
        else:
            self.compare(got, eager, exact)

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


def is_accepted(op, sample):
    """By eager, and by these tests' way of copying arguments."""
    try:
        return all(map(is_strided, tree_leaves(sample))) and bool(
            run_eagerly(calling(op), [sample])
        )
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return False


def calling(op):
    def function(*samples):
        return [op(first, *args, **kwargs) for first, args, kwargs in samples]

    return function


def run_eagerly(function, args):
    outputs = tree_leaves(function(*copies(args)))
    gradients = any(getattr(y, "requires_grad", False) and y.is_floating_point() for y in outputs)
    return results_of(function, args, gradients), gradients


def roles_of(function, args, with_gradients):
    """What each of the results is to its own sample."""
    parts = {"output": function(*copies(args)), "argument": args}
    if with_gradients:
        parts["gradient"] = [
            [x for x in tree_leaves(s) if getattr(x, "requires_grad", False)] for s in args
        ]
    return [
        (kind, i)
        for kind, samples in parts.items()
        for s in samples
        for i in range(len(tree_leaves(s)))
    ]


def is_direct_without_gradients(function, args):
    counts = Counting()
    with torch.no_grad():
        torch.compile(function, backend="gcd", fullgraph=True)(*copies(args))
    return not counts["via_aot"]


def check_samples(entry, args, comparison):
    """Compiles the samples as one graph, and returns how it went."""
    function = calling(entry.op)
    with Stably() if f"aten.{entry.name}" in SORTS else nullcontext():
        eager, gradients = run_eagerly(function, args)
        try:
            exact = results_of(function, args, gradients, widen=True)
        except (RuntimeError, TypeError):
            exact = eager
    torch.compiler.reset()
    counts = Counting()
    try:
        got = results_of(torch.compile(function, backend="gcd", fullgraph=True), args, gradients)
    except RuntimeError as error:
        is_untraceable = dynamo_fails(function, args, gradients)
        # One sample can send the others through AOTAutograd, which may then mistrace them.
        if len(args) > 1 and (is_untraceable or "than when it was traced" in str(error)):
            return max(check_samples(entry, [sample], comparison) for sample in args)
        if is_untraceable:
            return "untraceable"
        raise
    has_values = not entry.full_name.startswith(UNDEFINED) and not draws(function, args)
    comparison.add(roles_of(function, args, gradients), got, eager, exact, has_values)
    outcome = "opaque" if counts["opaque_steps"] else "compiled"
    if gradients and counts["via_aot"] and entry.full_name not in INDIRECT_GRADIENTS:
        assert not is_direct_without_gradients(function, args)
    return outcome


@pytest.mark.parametrize(("entry", "dtype"), list(cases()))
def test_entry(entry, dtype, request, record_property, graphs):
    wanted = entry.supports_autograd and dtype in entry.supported_backward_dtypes(DEVICE.type)
    samples = list(
        entry.sample_inputs(DEVICE.type, dtype, requires_grad=wanted and dtype.is_floating_point)
    )
    most = request.config.getoption("--samples") or (
        len(samples) if request.config.getoption("--opinfo") else 3
    )
    chosen = random.Random(0).sample(samples, min(most, len(samples)))
    accepted = [
        copies(s) for s in ((x.input, x.args, x.kwargs) for x in chosen) if is_accepted(entry.op, s)
    ]
    comparison, outcomes = Comparison(entry, dtype), set()
    # Most of the time goes to Dynamo's fixed costs.
    together = min(1 + len(accepted) // 4, TOGETHER)
    for first in range(0, len(accepted), together):
        outcomes.add(check_samples(entry, accepted[first : first + together], comparison))
    if request.config.getoption("--opinfo"):
        graphs.clear()  # NVRTC and the sanitizers would take hours over them all
    comparison.finish()
    worst = next((word for word in ("untraceable", "opaque", "compiled") if word in outcomes), None)
    if not worst:
        pytest.skip("eager takes none of these samples")
    record_property("opinfo", (entry.full_name, worst))
