"""An exported directory: sound, damaged, replaced, or made for another card or release."""

import json
import os
import re
import shutil

import pytest
import torch
import torch_gcd
from safetensors.torch import load_file, save, save_file
from support import fakes, programs, wire
from support.exported import read_manifest, replace_file, sign_manifest
from torch_gcd import _install

X = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
PRINTED = """output x: f32[2, 2]{2, 1} = 11 42 31 82 (sum 166)
input x: f32[2, 2]{2, 1} = 2 3 4 5 (sum 14)
"""


class Scale(torch.nn.Module):
    def __init__(self, weight=(10.0, 20.0)):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(weight))

    def forward(self, x):
        result = x * self.weight + self.weight / 10
        x.add_(1)
        return {"x": result}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model"
    torch_gcd.export(Scale(), (X,), path, targets=["emu", "sm_90"])
    return path


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def site(tmp_path):
    """It can start no daemon, and has no compiler."""
    site = programs.Site(tmp_path, programs.sanitized_dir() or programs.installed_dir() / "bin")
    site.settings |= {"GCD_AUTOSTART": 0, "GCD_TARGET": "emu", "PATH": "/nowhere"}
    yield site
    site.close()


def with_daemon(site):
    site.settings |= {"GCD_AUTOSTART": 1, "PATH": os.environ["PATH"]}


def file_of(model, role):
    return next(model.glob(f"{role}*"))


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_it_runs_on_the_example(site, model):
    assert site.run("gcd-run", model) == PRINTED
    assert site.warnings == "" and not site.cache.exists()


def test_the_tensors_are_safetensors(model):
    assert load_file(file_of(model, "weights"))["weight"].tolist() == [10, 20]
    assert torch.equal(load_file(file_of(model, "example"))["x"], X)


def test_other_inputs_and_expected_outputs(site, tmp_path):
    torch_gcd.export(torch.nn.ReLU(), (X,), tmp_path / "relu", targets=["emu"])
    save_file({"input": X - 2, "output": X}, tmp_path / "data", metadata={"format": "pt"})
    assert site.run("gcd-run", "--data", tmp_path / "data", tmp_path / "relu").splitlines() == [
        "output output: f32[2, 2]{2, 1} = 0 0 1 2 (sum 3)",
        "  expected: f32[2, 2]{2, 1} = 1 2 3 4 (sum 10)",
        "  largest difference: 2",
    ]


def with_header(**entry):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]} | entry})
    return len(header).to_bytes(8, "little") + header.encode() + bytes(16)


WRONG_DATA = {
    "it lacks the input 'x'": save({"y": X}),
    "input 'x' is f64[2, 2], and the model takes f32[2, 2]": save({"x": X.double()}),
    "is cut short": save({"x": X})[:-1],
    "it is not a whole safetensors file": b"gcd data 1\n" + bytes(64),
    "'x' has the dtype C64": with_header(dtype="C64"),
    "does not fit its shape": with_header(shape=[2**62, 4]),
    "the data of 'x'": with_header(data_offsets=[-16, 0]),
    "no list of up to 12 sizes": with_header(shape=[1] * 13),
    "its JSON is not as expected": with_header(shape=["2", 2]),
}


@pytest.mark.parametrize("complaint", WRONG_DATA)
def test_wrong_data(site, model, tmp_path, complaint):
    (data := tmp_path / "data").write_bytes(WRONG_DATA[complaint])
    said = site.run("gcd-run", "--data", data, model, status=1)
    assert said.startswith(f"gcd-run: {data}: ") and complaint in said


def test_misuse(site, model, tmp_path):
    assert "takes only --target and --data" in site.run("gcd-run", "--dump", model, status=1)
    assert f"{tmp_path}/manifest.json: No such file" in site.run("gcd-run", tmp_path, status=1)


def change_a_byte(path):
    data = path.read_bytes()
    at = data.index(b'"x"') + 1 if path.suffix == ".json" else len(data) - 2
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


DAMAGE = {
    "missing": os.unlink,
    "empty": lambda path: os.truncate(path, 0),
    "short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "changed": change_a_byte,
    "folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("role", ["manifest", "graph", "emu", "weights", "example"])
def test_a_damaged_file_is_named(site, model, role, damage):
    DAMAGE[damage](path := file_of(model, role))
    assert site.run("gcd-run", model, status=1).startswith(f"gcd-run: {path}: ")


def test_weights_of_another_export_are_named(site, model, tmp_path):
    torch_gcd.export(Scale((1.0, 2.0)), (X,), tmp_path / "other", targets=["emu"])
    path = shutil.copy(file_of(tmp_path / "other", "weights"), file_of(model, "weights"))
    assert f"{path}: it is damaged or from another export" in site.run("gcd-run", model, status=1)


@pytest.mark.parametrize(
    ("role", "data", "complaint"),
    [
        ("weights", save({"weight": torch.ones(3)}), "'weight' is f32[3]{1}, and the graph takes"),
        ("weights", save({}), "'weight' is missing"),
        ("graph", b"%x = input f32[2]\noutput %x\n", "its inputs or outputs are not those of"),
    ],
    ids=["shape", "missing", "graph"],
)
def test_files_with_right_checksums_must_still_fit(site, model, role, data, complaint):
    with_daemon(site)
    name = replace_file(model, file_of(model, role).name, data)
    assert f"{model / name}: {complaint}" in site.run("gcd-run", model, status=1)


def test_text_files_as_an_editor_saves_them(site, model):
    for path in file_of(model, "graph"), model / "manifest.json":
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert site.run("gcd-run", model) == PRINTED


def test_a_later_format_is_refused_and_a_new_field_is_not(site, model):
    sign_manifest(model, read_manifest(model) | {"author": "someone"})
    assert site.run("gcd-run", model) == PRINTED
    sign_manifest(model, read_manifest(model) | {"gcd_export": 2})
    assert "manifest.json: it has format 2, which needs a later gcd" in site.run(
        "gcd-run", model, status=1
    )


def test_kernels_of_a_later_release_are_compiled_again(site, model):
    path = file_of(model, "emu")
    name = replace_file(model, path.name, path.read_bytes() + wire.message((15, 1)))
    assert re.search(f"{name} cannot be used.*daemon", site.run("gcd-run", model, status=1))
    with_daemon(site)
    assert site.run("gcd-run", model) == PRINTED
    assert f"{name} cannot be used" in site.warnings


def test_only_a_card_without_kernels_needs_a_daemon(site, model, tmp_path):
    """The driver is a stand-in, which loads kernels and runs nothing."""
    fakes.build("daemon/fake_driver.c", tmp_path / "driver/libcuda.so.1")
    site.programs = programs.installed_dir() / "bin"
    site.settings |= {"GCD_TARGET": None, "LD_LIBRARY_PATH": tmp_path / "driver"}
    assert "output x: f32[2, 2]" in site.run("gcd-run", model, env={"FAKE_CAPABILITY": 90})
    site.settings |= {"FAKE_CAPABILITY": 80, "GCD_NVRTC_DIR": _install.nvrtc_dir()}
    assert re.search("no kernels for sm_80.*daemon", site.run("gcd-run", model, status=1))
    with_daemon(site)
    assert "output x: f32[2, 2]" in site.run("gcd-run", model)
    assert [entry["target"] for entry in site.stats("list")] == ["sm_80"]


def test_a_new_export_replaces_only_what_the_last_one_wrote(site, model, original):
    (model / "weights.safetensors").write_text("the user's")
    torch_gcd.export(Scale((0.0, 10.0)), (X,), model, targets=["emu"])
    assert site.run("gcd-run", model).startswith("output x: f32[2, 2]{2, 1} = 0 21 0 41 ")
    assert len(os.listdir(model)) == 6
    torch_gcd.export(Scale(), (X,), model, targets=["emu", "sm_90"])
    assert contents(model) == contents(original) | {"weights.safetensors": b"the user's"}


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failure_at_any_file_leaves_the_earlier_export(model, original, monkeypatch, failure):
    def replace(source, to):
        if not next(allowed):
            raise failure
        os.rename(source, to)

    monkeypatch.setattr(os, "replace", replace)
    for count in range(5):
        allowed = iter([True] * count + [False])
        with pytest.raises(failure):
            torch_gcd.export(Scale((1.0, 2.0)), (X[:1],), model, targets=["emu"])
        assert contents(model) == contents(original)


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(torch_gcd.GcdError, match=r"manifest\.json is not an export's"):
        torch_gcd.export(Scale(), (X,), tmp_path, targets=["emu"])
    assert contents(tmp_path) == {"manifest.json": b"{}"}
