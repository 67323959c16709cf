"""The calls for tensor cores and asynchronous copies, and their twins on the emulator."""

import os

import pytest
from support.printed import numbers_in


def attention(size=64, length=650, dtype="bf16", role=" requires_grad"):
    """It prints sums over the positions, in which every element has a part."""
    lines = [f"%{x} = input {dtype}[1, 1, {length}, {size}]{role}" for x in "qkv"]
    return "\n".join(
        [
            *lines,
            "%products = gcd.scores(%q, %k)",
            "%small = aten.mul.Tensor(%products, 0.125)",
            "%scores = aten.tanh(%small)",
            "%y, %log_sum, %top = gcd.attend(%scores, %v)",
            "%sums = aten.sum.dim_IntList(%y, [2], false, f32)",
            "output %y, %sums",
        ]
    )


WAITS = {
    "for_a_copy": ("shared.residents_full.wait(item_round);", "--skip=hopper"),
    "for_a_box": ("shared.residents_full.wait(item_round);", "--skip=overlap_launches"),
    "for_the_readers": ("shared.residents_empty.wait(item_round ^= 1);", "--skip=overlap_launches"),
    "for_a_product": ("wait_for_products<LEFT>();", "--skip=overlap_launches"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "for_a_box" else pytest.mark.full) for n in WAITS]
)
def test_a_missing_wait_shows(name, shared, site):
    wait, flag = WAITS[name]
    text, compiler = attention(16, 260, role=""), site.directory / "c++"
    compiler.write_text(
        "#!/bin/bash\nunit=$(cat)\n"
        f"PATH='{os.environ['PATH']}' exec c++ \"$@\" <<<\"${{unit/'{wait}'/}}\"\n"
    )
    compiler.chmod(0o755)
    site.settings["PATH"] = f"{site.directory}:{os.environ['PATH']}"
    run = site.start("gcd-run", "--target=emu", flag, "-")
    printed, complaint = (said.decode() for said in run.communicate(text.encode()))
    assert "nan" not in shared.emulate(text, flag)
    assert "nan" in printed or "wait" in complaint


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flag", ["--skip=hopper", "--skip=overlap_launches"], ids=["warps", "hopper"]
)
@pytest.mark.parametrize(("size", "dtype"), [(64, "f16"), (128, "bf16")])
def test_the_gpu_agrees_with_the_twins(size, dtype, flag, shared):
    text = attention(size, 330, dtype)
    on_gpu = numbers_in(shared.run("gcd-run", flag, "-", text=text))
    assert on_gpu == pytest.approx(numbers_in(shared.emulate(text, flag)), rel=0.02, abs=2e-3)


@pytest.mark.parametrize(
    "target",
    [
        "sm_86",
        *(pytest.param(t, marks=pytest.mark.full) for t in ("sm_80", "sm_90", "sm_100", "sm_120")),
    ],
)
def test_nvrtc_compiles_attention_for(target, shared):
    said = shared.run("gcd-run", "--compile-only", f"--target={target}", "-", text=attention(32))
    assert f"kernels for {target}" in said


@pytest.mark.parametrize(("target", "is_fused"), [("sm_80", True), ("sm_86", False)])
def test_a_head_too_large_for_shared_memory_is_spelled_out(target, is_fused, shared):
    dump = shared.run(
        "gcd-run", "--dump", f"--target={target}", "-", text=attention(192, 64, "f32")
    )
    assert ("flash.forward" in dump) == is_fused


MISTAKES = {
    "gcd.scores(%m, %x)": "argument 0 must be floats [batch, heads, length, size]",
    "gcd.attend(%x, %x, %x)": "the mask must be of bool",
    "gcd.attend(%x, %x, %m, [128, 128], [%n])": "one or two lists of blocks",
    "gcd.attend(%x, %x, %m, [0, 128], [%n, %i])": "a block's sizes must be positive constants",
    "gcd.attend(%x, %x, %m, [128, 128], [%n, %x])": "a list of blocks needs integer counts",
}


@pytest.mark.parametrize("call", MISTAKES)
def test_a_mistake_is_named(call, shared):
    inputs = {
        "x": "f32[1, 1, 8, 8]",
        "m": "bool[8, 8]",
        "n": "i32[1, 1, 1]",
        "i": "i32[1, 1, 1, 1]",
    }
    text = "".join(f"%{name} = input {kind}\n" for name, kind in inputs.items())
    assert MISTAKES[call] in shared.emulate(f"{text}%y = {call}\noutput %y", status=1)
