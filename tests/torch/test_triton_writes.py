"""Which arguments a Triton kernel is taken to write. None of these kernels is ever compiled."""

import pytest
from torch_gcd._triton.writes import written_parameters

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language import store as put  # noqa: E402


@triton.jit
def move(source, target):
    tl.store(target, tl.load(source))


@triton.jit
def fetch(pointer):
    return tl.load(pointer)


@triton.jit
def second(pointer):
    return pointer + 1


@triton.jit
def endless(pointer):
    endless(pointer)


@triton.jit
def plain(a, b, out):
    tl.store(out + tl.load(a), tl.load(b).to(a.dtype.element_ty), mask=b is not None)


@triton.jit
def renamed(a, b, out):
    there = tl.multiple_of(a, 16)
    put(value=1, pointer=there)
    b = tl.load(b)
    tl.atomic_add(out, b)


@triton.jit
def through_helpers(a, b, out):
    move(target=second(out), source=a)
    tl.store(out, fetch(b))


@triton.jit
def in_blocks(a, b, out):
    source = tl.make_block_ptr(a, (8,), (1,), (0,), (8,), (0,))
    target = tl.make_tensor_descriptor(out, [8], [1], [8])
    target.store([0], tl.load(tl.advance(source, (8,))) + b.load([0]))


@triton.jit
def in_a_branch(a, b, out, n):
    there = a
    if n > 1000:
        there = out
    tl.store(there, tl.load(b))


@triton.jit
def in_a_later_turn(a, b, out):
    now, soon, last = out, out, a
    for _ in range(3):
        tl.store(now, tl.load(b))
        now = soon
        soon = last


@triton.jit
def by_choice(a, b, out):
    tl.atomic_max(tl.where(tl.load(b) > 0, a, out), 1)


@triton.jit
def through_memory(a, b, out):
    tl.store(out, a.to(tl.int64) + tl.load(b))


@triton.jit
def in_assembly(a, b, out):
    tl.inline_asm_elementwise("", "", [a, out, tl.load(b)], tl.int32, False, 1)


@triton.jit
def by_a_given_function(a, b, out, function: tl.constexpr):
    function(a, out, tl.load(b))


@triton.jit
def recursive(a, b, out):
    endless(a)


WRITES = {
    "out": [plain, through_helpers, in_blocks],
    "a out": [
        *(renamed, in_a_branch, in_a_later_turn, by_choice),
        *(through_memory, in_assembly, by_a_given_function),
    ],
    "a b out": [recursive],
}


@pytest.mark.parametrize(
    ("kernel", "names"),
    [pytest.param(k, names, id=k.__name__) for names, kernels in WRITES.items() for k in kernels],
)
def test_what_is_written(kernel, names):
    tuned = triton.autotune([triton.Config({})], key=[])(kernel)
    assert written_parameters(kernel) == written_parameters(tuned)
    assert written_parameters(kernel) & {"a", "b", "out"} == set(names.split())
