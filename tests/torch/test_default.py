"""gcd in Inductor's place: as the default, with Inductor's options, and under torch.compiler."""

import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch_gcd
from support.checks import DEVICE, Counting, leaf, rand
from torch_gcd._private import inductor

compile_imported_earlier = torch.compile


@pytest.fixture(autouse=True)
def default(monkeypatch):
    monkeypatch.setattr(inductor, "_replacement", None)
    torch_gcd.set_default()


def wave(x):
    return x.sin() * 2


def in_place(module):
    module.compile()
    return module


def backend_of(compiled_module):
    backend = compiled_module.dynamo_ctx.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return backend.compiler_name


@pytest.mark.parametrize(
    "compile",
    [
        torch.compiler.compile,
        compile_imported_earlier,
        in_place,
        lambda f: torch.compile(f, backend="inductor"),
        lambda f: torch.compile(dynamic=True, fullgraph=True, mode="reduce-overhead")(f),
        lambda f: pickle.loads(pickle.dumps(torch.compile(f))),
    ],
    ids=["compiler", "imported", "method", "named", "decorator", "pickled"],
)
def test_what_inductor_would_get_goes_to_gcd(compile):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).to(DEVICE)
    model, x, counts = Wrapped(model), rand(3, 4), Counting()
    expected = model(x)
    torch.testing.assert_close(compile(model)(x), expected)
    assert counts["direct"] == 1


class Wrapped(torch.nn.Module):
    """Dynamo skips the forward of PyTorch's own modules under Module.compile()."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def test_other_backends_are_left_alone():
    module = torch.nn.Tanh()
    assert backend_of(torch.compile(module)) == "gcd"
    assert backend_of(torch.compile(module, backend="aot_eager")) == "aot_eager"
    assert backend_of(torch.compile(module, options={"use_aoti": True})) == "aotinductor"
    assert torch._TorchCompileInductorWrapper(None, None, None).compiler_name == "inductor"


@pytest.mark.skipif(not hasattr(torch.compiler, "set_default_backend"), reason="an early PyTorch")
def test_a_default_of_the_users_own_is_left_alone():
    torch.compiler.set_default_backend("eager")
    try:
        assert backend_of(torch.compile(torch.nn.Tanh())) == "eager"
        assert backend_of(torch.compile(torch.nn.Tanh(), backend="inductor")) == "gcd"
    finally:
        torch.compiler.set_default_backend(None)


@pytest.mark.skipif("name" not in torch.compile.__kwdefaults__, reason="an early PyTorch")
def test_a_compile_may_have_a_name():
    x, counts = rand(4), Counting()
    torch.testing.assert_close(torch.compile(wave, name="wave")(x), wave(x))
    assert counts["direct"] == 1


@pytest.mark.parametrize(
    ("setting", "program", "loaded"),
    [
        ("1", "pass", []),
        ("1", "import torch", ["_torch_gcd_autoload", "torch_gcd"]),
        ("0", "import torch", ["_torch_gcd_autoload"]),
    ],
)
def test_the_setting_loads_no_more_than_it_needs(setting, program, loaded):
    names = ["_torch_gcd_autoload", "torch_gcd", "torch._dynamo"]
    program += f"\nimport sys; print([name for name in {names} if name in sys.modules])"
    environment = os.environ | {"GCD_DEFAULT": setting}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == str(loaded)


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("GCD_DEFAULT", "false")
    with pytest.raises(RuntimeError) as failure:
        torch._import_device_backends()
    assert "GCD_DEFAULT must be 0 or 1, not 'false'" in str(failure.value.__cause__)


# Inductor's options and modes


def warnings_of(**how):
    """Of a function that is two graphs."""

    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    x, counts = rand(4), Counting()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(torch.compile(function, **how)(x), x.sin().cos())
    assert counts["direct"] == 2
    return [str(found.message) for found in caught if found.category is torch_gcd.GcdWarning]


def test_options_without_a_meaning_get_one_warning():
    options = {"max-autotune": True, "epilogue_fusion": True, "triton.cudagraphs": True}
    said = warnings_of(options=options | {"route": "direct"})
    assert said == ["gcd: ignoring Inductor's options: epilogue_fusion"]


def test_all_of_inductors_options_are_accepted():
    assert len(warnings_of(options=torch._inductor.config.get_config_copy())) == 1


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_all_of_inductors_modes_are_accepted(mode):
    is_ignored = mode == "lite"
    assert warnings_of(mode=mode) == [f"gcd: ignoring Inductor's mode '{mode}'"] * is_ignored


@pytest.mark.parametrize("name", ["max_autotun", "triton.cudagraph", "triton", 3])
def test_a_misspelt_option_is_an_error(name):
    with pytest.raises(Exception, match=f"unknown option {name!r}; known: 'route'.*Inductor's"):
        torch.compile(wave, options={name: True})(rand(4))


@pytest.mark.parametrize(
    ("options", "replays"),
    [
        ({"triton.cudagraphs": True}, True),
        ({"triton.cudagraphs": False}, False),
        ({"triton.cudagraphs": True, "cudagraphs": False}, False),
        ({"cudagraphs": True, "triton.cudagraphs": False}, True),
    ],
)
def test_inductors_option_chooses_cuda_graphs(options, replays, monkeypatch):
    monkeypatch.setenv("GCD_CUDAGRAPHS", str(int(not replays)))
    x, counts, compiled = rand(8), Counting(), torch.compile(wave, options=options)
    for _ in range(5):
        torch.testing.assert_close(compiled(x), wave(x))
    assert (counts["cudagraph_replays"] > 0) == replays


@torch.no_grad()
def test_inductors_limit_on_recordings_holds():
    options = {"triton.cudagraphs": True, "triton.cudagraph_unexpected_rerecord_limit": 0}
    model, x, old = Wrapped(torch.nn.LayerNorm(8)).to(DEVICE), rand(2, 8), []
    compiled = torch.compile(model, options=options)
    with pytest.warns(torch_gcd.GcdWarning, match="goes on without CUDA graphs"):
        for _ in range(6):
            old.append(model.inner.weight.data)
            model.inner.weight.data = rand(8)
            torch.testing.assert_close(compiled(x), model(x))


def test_inductors_pre_grad_pass_runs():
    def to_cosine(graph):
        graph.find_nodes(op="call_method", target="sin")[0].target = "cos"

    x, compiled = rand(4), torch.compile(wave, options={"pre_grad_custom_pass": to_cosine})
    torch.testing.assert_close(compiled(x), x.cos() * 2)


# torch.compiler


def test_reset_forgets_what_was_compiled():
    x, counts, compiled = rand(8), Counting(), torch.compile(wave, mode="reduce-overhead")
    for resets in range(2):
        for _ in range(4):
            torch.testing.assert_close(compiled(x), wave(x))
        assert counts["direct"] == resets + 1
        torch.compiler.reset()
    assert counts["hits"] >= 1


def test_marking_a_step_leaves_earlier_outputs_whole():
    inputs, outputs = [rand(8) for _ in range(5)], []
    counts, compiled = Counting(), torch.compile(wave, mode="reduce-overhead")
    for x in inputs:
        torch.compiler.cudagraph_mark_step_begin()
        outputs.append(compiled(x))
    torch.testing.assert_close(outputs, list(map(wave, inputs)))
    assert counts["direct"] == 1 and counts["cudagraph_replays"] > 0


def test_stances():
    x, counts, compiled = rand(8), Counting(), torch.compile(wave)
    with torch.compiler.set_stance("force_eager"):
        compiled(x)
    assert counts["direct"] == 0
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x), wave(x))
        with pytest.raises(RuntimeError, match="recompile"):
            compiled(x.double())
    assert counts["direct"] == 1


@pytest.mark.parametrize(
    "mark",
    [
        torch.compiler.disable,
        torch.compiler.allow_in_graph,
        torch.compiler.nested_compile_region,
    ],
)
def test_a_marked_function_agrees_with_eager(mark):
    marked = mark(lambda x: wave(x))

    def function(x):
        return marked(marked(x + 1)).sum() + torch.compiler.is_compiling()

    x, counts = leaf(8), Counting()
    got, expected = torch.compile(function)(x), wave(wave(x + 1)).sum() + 1
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(torch.autograd.grad(got, x), torch.autograd.grad(expected, x))
    assert counts["direct"] + counts["via_aot"] >= 1


def test_saved_cache_artifacts_spare_aot_autograd(monkeypatch, tmp_path):
    counters = torch._dynamo.utils.counters["aot_autograd"]
    x, compiled = rand(8), torch.compile(lambda x: x.erf() * 3, options={"route": "aot"})
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "here"))
    compiled(x)
    artifacts, _ = torch.compiler.save_cache_artifacts()
    torch.compiler.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "there"))
    torch.compiler.load_cache_artifacts(artifacts)
    hits = counters["autograd_cache_hit"]
    torch.testing.assert_close(compiled(x), x.erf() * 3)
    assert counters["autograd_cache_hit"] == hits + 1
