"""What libgcd asks of the driver and its libraries, for which fakes stand in without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import fakes, programs, wire
from support.programs import chain

CAPTURES = ["free_during_a_capture", "compile_during_a_capture", "free_before_a_replay"]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """NVIDIA's wheels as CUDA 12 lays them out, and the driver."""
    root = tmp_path_factory.mktemp("wheels")
    nvrtc = fakes.build("daemon/fake_nvrtc.c", root / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    nvrtc.with_name("libnvrtc-builtins.so.12.8").symlink_to(nvrtc.name)
    fakes.build("daemon/fake_cublas.c", root / "nvidia/cublas/lib/libcublasLt.so.12")
    fakes.build("daemon/fake_cudnn.c", root / "nvidia/cudnn/lib/libcudnn.so.9")
    fakes.build("daemon/fake_driver.c", root / "libcuda.so.1")
    return root


@pytest.fixture(scope="module")
def machine(tmp_path_factory, wheels):
    """Two fake GPUs."""
    site = programs.Site(tmp_path_factory.mktemp("machine"), programs.installed_dir() / "bin")
    site.settings |= {"GCD_NVRTC_DIR": wheels / "nvidia/cuda_nvrtc/lib", "LD_LIBRARY_PATH": wheels}
    site.settings["FAKE_NVRTC"] = site.directory
    yield site
    site.close()


def use_driver(site, ordinal, function, **settings):
    script, library = Path(__file__).with_name("driver_user.py"), "lib/libgcd.so"
    arguments = script, programs.installed_dir() / library, ordinal, function
    return site.run(sys.executable, *arguments, env={"GCD_CUDAGRAPHS": 1} | settings)


@pytest.mark.parametrize("function", [*CAPTURES, "leak_nothing", "work_from_another_gpus_context"])
def test_on_the_second_of_two_fake_gpus(machine, function):
    use_driver(machine, 1, function)


@pytest.mark.gpu
@pytest.mark.parametrize("function", CAPTURES)
def test_beside_the_users_own_capture(site, function):
    use_driver(site, 0, function)


# The fake's times are orders of magnitude from each limit, so the machine's speed does not matter.
@pytest.mark.parametrize(
    ("gpu", "replays"),
    [
        pytest.param({"FAKE_LAUNCH_US": 5}, 38, id="short kernels"),
        pytest.param({"FAKE_LAUNCH_US": 5, "FAKE_BEHIND": 1}, 37, id="short kernels, and late"),
        pytest.param({"FAKE_LAUNCH_US": 1e7}, 0, id="long kernels"),
        pytest.param({"FAKE_LAUNCH_US": 50, "FAKE_HOST_US": 500}, 37, id="a slow host"),
        pytest.param(
            {"FAKE_LAUNCH_US": 50, "FAKE_HOST_US": 500, "FAKE_BEHIND": 1}, 0, id="a full queue"
        ),
    ],
)
def test_the_first_calls_decide_whether_to_replay(machine, gpu, replays):
    said = use_driver(machine, 1, "replays_of_many_launches", GCD_CUDAGRAPHS="auto", **gpu)
    assert int(said) == replays


PRODUCTS = """
%a = input f16[8, 8]
%b = input bf16[8, 8]
%c = aten.mm(%a, %a)
%d = aten.mm(%b, %b)
output %c, %d
"""
EXACT, FREE, NEVER = (f"f32, splits {how}" for how in ("in full precision", "freely", "never"))
FLAGS = {
    "": [EXACT, EXACT],
    "allow reduced_precision_sums": [FREE, FREE],
    "allow reduced_precision_f16_sums": [FREE, EXACT],
    "allow reduced_precision_bf16_sums": [EXACT, FREE],
    "allow f16_accumulation": ["f16, splits in full precision", EXACT],
    "require no_f16_split_k": [NEVER, EXACT],
    "require no_bf16_split_k": [EXACT, NEVER],
}


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_reaches_the_products_of_its_dtype(machine, flag):
    """They share a cache, so this also shows that each flag is part of the key."""
    machine.run("gcd-run", "-", text=flag + PRODUCTS)
    assert machine.warnings.splitlines() == [f"adds in {how}" for how in FLAGS[flag]]


@pytest.mark.parametrize("flag", ["allow f16_accumulation", "require no_f16_split_k"])
def test_an_earlier_daemon_is_spared_a_permission_and_refused_a_requirement(host, flag):
    def answer(request):
        if 1 in wire.fields(request):
            return wire.message((2, wire.message((1, 1))))
        assert max(wire.fields(wire.fields(wire.fields(request)[3])[1])) <= 9
        return wire.message((4, "a dump"))

    with wire.Mock(host.socket, answer):
        is_required = flag.startswith("require")
        said = host.emulate(flag + PRODUCTS, "--dump", status=int(is_required))
    assert ("lacks the ability product_flags" if is_required else "a dump") in said


def test_a_full_gpu_is_reported_in_pytorchs_words(machine):
    said = machine.run("gcd-run", "-", text=PRODUCTS, env={"FAKE_FULL": 1}, status=1)
    assert "CUDA out of memory. cuBLASLt cannot start" in said


def test_what_cudnn_is_told(machine):
    text = """allow cudnn
        %x = input bf16[1, 4, 6, 6]
        %w = input bf16[8, 2, 3, 3]
        %a = input f32[1, 1, 3]
        %y = aten.convolution(%x, %w, none, [2, 1], [1, 0], [1, 2], false, [0], 2
            ) : bf16[1, 8, 3, 2]{48, 1, 16, 8}
        %b = aten.convolution(%a, %a, none, [1], [0], [1], true) : f32[1, 1, 5]
        output %y, %b"""
    machine.run("gcd-run", "-", text=text)
    for told in (
        "tensor 9; sizes 1 4 6 6; strides 144 1 24 4; tensor 9; sizes 1 8 3 2; strides 48 1 16 8;",
        "filter 9 1; sizes 8 2 3 3; padding 1 0; stride 2 1; dilation 1 2; groups 2; math 1;",
        "Forward of TensorDescriptor, FilterDescriptor",
        "sizes 1 1 5 1; strides 5 5 1 1; filter 0 0; sizes 1 1 3 1;",
        "math 3; BackwardData of FilterDescriptor, TensorDescriptor",
    ):
        assert told in machine.warnings


@pytest.mark.parametrize("capability", [88, 110, 130])
def test_a_card_without_a_row_in_the_table(machine, capability):
    said = machine.run("gcd-run", "-", text=chain("exp"), env={"FAKE_CAPABILITY": capability})
    assert f"for sm_{capability}" in said


@pytest.mark.parametrize(
    ("cuda", "folder"), [("12.8", "cuda_nvrtc"), ("13.0", "cu13"), (None, "cu13")]
)
def test_the_nvrtc_is_the_one_that_pytorch_brought(tmp_path, cuda, folder):
    for library in ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"):
        (tmp_path / "nvidia" / library).parent.mkdir(parents=True)
        (tmp_path / "nvidia" / library).touch()
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('that would take seconds')")
    (tmp_path / "torch/version.py").write_text(f"cuda = {cuda!r}")
    script = "import runpy, sys; print(runpy.run_path(sys.argv[1])['nvrtc_dir']())"
    command = [sys.executable, "-S", "-c", script, programs.installed_dir() / "_install.py"]
    found = subprocess.check_output(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True
    )
    assert found == f"{tmp_path}/nvidia/{folder}/lib\n"
