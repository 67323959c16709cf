"""What bounds a kernel: shared memory, NVRTC's time, and the cards that NVRTC knows."""

import ctypes
import math
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.printed import numbers_in
from support.programs import SAMPLE, chain


def compiles_for(site, target, text):
    return f"for {target}" in site.run(
        "gcd-run", "--compile-only", f"--target={target}", "-", text=text
    )


def kernels_of(site, text):
    return site.run("gcd-run", "--dump", "--target=sm_90", "-", text=text).split("== kernel")[1:]


def many_reductions(rows=64, columns=8192):
    """Eight reductions of the same columns, which make one kernel."""
    lines = [f"%x = input f16[{rows}, {columns}]"]
    for dtype in ("f64", "i64"):
        lines.append(f"%{dtype} = aten._to_copy(%x, {dtype})")
        for op, dims in {
            "sum.dim_IntList": "[0]",
            "prod.dim_int": "0",
            "amax": "[0]",
            "amin": "[0]",
        }.items():
            lines += [f"%{dtype}_{op[:4].strip('.')} = aten.{op}(%{dtype}, {dims})"]
    names = [line.split()[0] for line in lines if "_" in line.split()[0]]
    halves = [f"{name}_half = aten._to_copy({name}, f16)" for name in names]
    return "\n".join([*lines, *halves, f"output {', '.join(f'{name}_half' for name in names)}"])


def test_many_reductions_fit_in_shared_memory(shared):
    assert (
        max(kernel.count("reduce_threads<") for kernel in kernels_of(shared, many_reductions()))
        == 8
    )
    assert compiles_for(shared, "sm_90", many_reductions())


def calls_in(kernel, function):
    """How many times NVRTC meets the function, once the loops are unrolled."""
    total, copies = 0, [1]
    for line in map(str.strip, kernel.splitlines()):
        if line.startswith("}"):
            copies.pop()
        total += copies[-1] * len(re.findall(rf"\b{function}[f<(]", line))
        if line.endswith("{"):
            turns = re.match(r"UNROLLED_BY\((\d+)|UNROLLED for .*?< (\d+)", line)
            copies.append(copies[-1] * (int(turns[1] or turns[2]) if turns else 1))
    return total


def long_chain(op, tensor, last="clone(@)", length=160):
    calls = [*[op] * length, last]
    lines = [f"%{i + 1} = aten.{call.replace('@', f'%{i}')}" for i, call in enumerate(calls)]
    return "\n".join(
        ["symbol n" * ("n" in tensor), f"%0 = input {tensor}", *lines, f"output %{len(calls)}"]
    )


HEAVY = {
    "pointwise": ("sin", long_chain("sin(@)", "f32[4096]")),
    "bf16": ("tan", long_chain("tan(@)", "bf16[4096]")),
    "f64": ("fmod", long_chain("fmod.Tensor(@, %0)", "f64[4096]")),
    "integers": ("power", long_chain("pow.Tensor_Tensor(@, %0)", "i8[4096]")),
    "tile": ("sin", long_chain("sin(@)", "bf16[4096, 4096]{1, 4096}")),
    "row": ("cos", long_chain("cos(@)", "bf16[4096, 1024]", "softmax.int(@, 1)")),
    "long_row": ("sin", long_chain("sin(@)", "f32[n, 50000]", "softmax.int(@, 1)")),
    "short_row": ("sin", long_chain("sin(@)", "f32[4096, 9]", "amax(@, [1])", length=30)),
    "column": ("sin", long_chain("sin(@)", "bf16[512, 8192]", "amax(@, [0])")),
}


@pytest.mark.parametrize("name", HEAVY)
def test_no_kernel_has_many_copies_of_a_costly_function(shared, name):
    function, text = HEAVY[name]
    assert 0 < max(calls_in(kernel, function) for kernel in kernels_of(shared, text)) <= 100


def test_an_ordinary_kernel_stays_whole_and_unrolled(shared):
    (kernel,) = kernels_of(shared, long_chain("sin(@)", "bf16[4096, 512]", "softmax.int(@, 1)", 2))
    assert calls_in(kernel, "sin") == 32 and "UNROLLED_BY(1)" not in kernel


def test_a_chain_that_is_cut_keeps_its_value(shared):
    expected = [0.0, 1.0, 2.0, 3.0]
    for _ in range(160):
        expected = list(map(math.sin, expected))
    text = chain(*["sin"] * 160).replace("input f32[64]", "aten.arange(4, f32)")
    assert numbers_in(shared.emulate(text))[:4] == pytest.approx(expected, rel=1e-4)


def test_a_graph_that_is_far_too_large_is_refused_early(plain):
    text = long_chain("layer_norm(@, [64])", "f32[64, 64] requires_grad", length=50_000)
    said = plain.run(*plain.compiling(text), status=1)
    assert "the graph is too large: its 50001 calls would need at least" in said
    status = Path(f"/proc/{plain.stats()['pid']}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 256 << 10


@pytest.mark.parametrize("target", ["sm_88", "sm_110", "sm_130"])
def test_nvrtc_compiles_for_a_card_that_is_rare_or_later_than_itself(shared, target):
    assert compiles_for(shared, target, chain("exp"))


ON_A_GPU = {
    "shared_memory": many_reductions(),
    "pointwise": long_chain("sin(@)", "bf16[4096]"),
    "tile": long_chain("sin(@)", "bf16[1024, 1024]{1, 1024}", length=40),
    "row": long_chain("sin(@)", "bf16[1024, 1024]", "softmax.int(@, 1)", 30),
    "column": long_chain("sin(@)", "bf16[64, 8192]", "amax(@, [0])", 30),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_large_kernel_gives_the_emulators_values(site, name):
    on_gpu, emulated = site.run("gcd-run", "-", text=ON_A_GPU[name]), site.emulate(ON_A_GPU[name])
    assert numbers_in(on_gpu) == pytest.approx(numbers_in(emulated), rel=1e-2, abs=1e-2)


@pytest.mark.gpu
def test_the_driver_compiles_ptx_for_a_card_that_nvrtc_does_not_know(site):
    """No card is sm_81, so NVRTC writes PTX for sm_80."""
    assert compiles_for(site, "sm_81", SAMPLE.read_text())
    with closing(sqlite3.connect(site.cache / "cache.db")) as database:
        binaries = [row[0] for row in database.execute("SELECT binary FROM kernels")]
    cuda, context, module = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0 and binaries
    for binary in binaries:
        assert b".target sm_80" in binary
        assert cuda.cuModuleLoadData(ctypes.byref(module), binary) == 0
