"""What must give a graph an entry of its own in the cache, and what must not."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from support.checks import DEVICE, Counting, compare, leaf, rand, tensor
from support.flags import matmul_flag
from torch_gcd._graph.flags import math_flags

BF16 = torch.bfloat16


def test_numbers_that_compare_equal_have_their_own_entries():
    x = tensor([True, False])
    for number in (1, 1.0, True, 0.0, -0.0):
        torch.compiler.reset()
        got = torch.compile(lambda x, number=number: 1 / (x * number), backend="gcd")(x)
        torch.testing.assert_close(got, 1 / (x * number))
        assert (
            torch.compile(lambda x, n=number: x * n, backend="gcd")(x).dtype == (x * number).dtype
        )


@pytest.mark.parametrize("route", ["direct", "aot"])
def test_each_mode_has_its_own_entry(route):
    def function(x, w):
        return x @ w, x.detach().long() / 3

    modes = [torch.enable_grad(), torch.no_grad()]
    modes += [torch.autocast(DEVICE.type, dtype) for dtype in (BF16, torch.float16)]
    x, w = rand(8, 8), leaf(8, 8, dtype=torch.float32)
    for mode in modes:
        torch.compiler.reset()
        with mode:
            got, eager = (
                torch.compile(function, backend="gcd", options={"route": route})(x, w),
                function(x, w),
            )
        torch.testing.assert_close(got, eager)
        assert got[0].requires_grad == eager[0].requires_grad


def test_an_edited_backward_is_not_served_from_a_cache():
    @torch.library.custom_op("gcd_test::edited", mutates_args=())
    def edited(x: torch.Tensor) -> torch.Tensor:
        return x * 1

    edited.register_fake(torch.empty_like)
    for factor in (2, 3):
        torch.compiler.reset()
        edited.register_autograd(lambda ctx, g, factor=factor: g * factor)
        x = leaf(4)
        torch.compile(lambda x: edited(x).sum(), backend="gcd")(x).backward()
        assert x.grad.tolist() == [factor] * 4


def test_a_renamed_module_is_a_hit():
    counts = Counting()
    for name in ("First", "Second"):
        kind = type(name, (torch.nn.Sequential,), {})
        model = kind()
        model.add_module(name.lower(), torch.nn.Linear(8, 13))
        torch.compiler.reset()
        latest = Counting()
        with torch.no_grad():
            compare(torch.compile(model.to(DEVICE), backend="gcd"), model, rand(3, 8))
    assert (counts["direct"], latest["hits"]) == (2, 1)


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


SETTINGS = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "determinism": (
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
        True,
    ),
    "tf32": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
}


@pytest.mark.parametrize("route", ["direct", "aot"])
@pytest.mark.parametrize(
    "name", ["dtype", "determinism", pytest.param("tf32", marks=pytest.mark.gpu)]
)
def test_each_setting_has_its_own_entry(name, route, graphs):
    def function(x):
        return x @ x, x.long() / 3

    def key():
        torch.compiler.reset()
        compiled = torch.compile(function, backend="gcd", options={"route": route})
        got, eager = compiled(x), function(x)
        torch.testing.assert_close(got, eager)
        return graphs[-1][1]["key"]

    x = rand(64, 64).bfloat16().float()  # TF32 holds these exactly
    before = key()
    with setting(*SETTINGS[name]):
        assert key() != before
    assert key() == before


PRODUCT_FLAGS = {
    ("allow_fp16_reduced_precision_reduction", False): ["allow reduced_precision_bf16_sums"],
    ("allow_bf16_reduced_precision_reduction", False): ["allow reduced_precision_f16_sums"],
    ("allow_fp16_reduced_precision_reduction", (False, False)): [
        "allow reduced_precision_bf16_sums",
        "require no_f16_split_k",
    ],
    ("allow_bf16_reduced_precision_reduction", (False, False)): [
        "allow reduced_precision_f16_sums",
        "require no_bf16_split_k",
    ],
    ("allow_fp16_accumulation", True): ["allow reduced_precision_sums", "allow f16_accumulation"],
}


@pytest.mark.parametrize(("name", "value"), PRODUCT_FLAGS)
def test_a_flag_of_products_is_stated_and_makes_dynamo_compile_again(name, value):
    compiled = torch.compile(lambda x: x + 1, backend="gcd")
    x, counts = rand(4, dtype=torch.float16), Counting()
    compiled(x)
    with matmul_flag(name, value):
        compiled(x)
        assert math_flags(torch.device("cuda"))[:-1] == PRODUCT_FLAGS[name, value]
    compiled(x)
    assert counts["direct"] == 2


JOB = """
import sys, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
layer = torch.nn.TransformerEncoderLayer(16, 2, 24).to(device)
x = torch.randn(5, 3, 16, device=device)
torch.compile(layer, backend="gcd", dynamic=True)(x).sum().backward()
print(sys.modules["torch_gcd"].stats()["misses"])
"""


@pytest.mark.full
def test_another_user_rank_directory_and_hash_seed_hit(tmp_path):
    for number in ("1", "2"):
        home = tmp_path / number
        home.mkdir()
        (home / f"job{number}.py").write_text(JOB)
        settings = dict.fromkeys(("PYTHONHASHSEED", "RANK", "LOCAL_RANK", "USER"), number)
        misses = subprocess.check_output(
            [sys.executable, f"job{number}.py"],
            cwd=home,
            env=os.environ | settings | {"HOME": str(home)},
            text=True,
        )
    assert int(misses) == 0
