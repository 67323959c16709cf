"""Graphs in text form: how they are read, what is said of mistakes, and the compiler's stages."""

import random
import re
import subprocess

import pytest
from support import programs, wire
from support.printed import numbers_in, results
from support.programs import SAMPLE

HEAD = "%x = input f32[4, 8]\n"

# Between them these reach every schedule, every dtype's conversions and every pass.
TOUR = """
symbol n from 1 to 4096
%x = input bf16[n, 1032]
%w = input f16[70001]
%i = input i64[5]
%k = input u8[6, 40]
%s = aten.softmax.int(%x, 1)
%again = aten.softmax.int(%x, 1)
%c = aten.sum.dim_IntList(%again, [0], false, f32)
%m = aten.amax(%w)
%e = aten.embedding(%k, %i)
%r = aten.cumsum(%e, 1)
%unused = aten.cos(%w)
%a = aten.argmax(%k, 0)
%d = aten._to_copy(%k, f64)
%t = aten.t(%d)
%p = aten.mm(%d, %t)
%q = aten.mm(%p, %p)
%u = aten.mm(%q, %p)
%v = aten.mm(%u, %p)
%b = aten.any.dim(%k, 1)
%h = aten.slice.Tensor(%k, 1, 3, 30, 2)
aten.mul_.Scalar(%h, 3)
output %s, %c, %m, %r, %a, %v, %b, n * 2
"""


def test_known_values(shared):
    text = """
        %a = aten.arange(12)
        %b = aten.view(%a, [3, -1])
        %c = aten.mul.Scalar(%b, 0.5)
        %sums = aten.sum.dim_IntList(%c, [1])
        %last = aten.select.int(%b, 1, -1)
        output %sums, %last, 7
    """
    assert results(shared.emulate(text)).splitlines() == [
        "output 0: f32[3]{1} = 3 11 19 (sum 33)",
        "output 1: i64[3]{1} = 3 7 11 (sum 21)",
        "output 2: 7",
    ]


@pytest.mark.parametrize(("flag", "large"), [("", "nan"), ("require saturating_e4m3", "448")])
def test_what_is_too_large_for_e4m3(shared, flag, large):
    text = f"""{flag}
        %a = aten.arange(3)
        %b = aten.mul.Scalar(%a, 300.0)
        %c = aten._to_copy(%b, e4m3)
        output %c
    """
    assert results(shared.emulate(text)).startswith(f"output 0: e4m3[3]{{1}} = 0 288 {large} ")


def test_sample_prints_plausible_probabilities(shared):
    shown = re.search(r" = (.*) \.\.\.", shared.emulate(SAMPLE.read_text()))[1].split()
    assert shown and all(1e-4 < float(value) < 0.5 for value in shown), shown


SPELLINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace(" ", "\t"),
    "blank_lines": lambda text: text.replace("\n", "\n \n\n").rstrip(),
    "comments": lambda text: text.replace("\n", " # ünïcode, %x = (\n"),
    "broken_lines": lambda text: text.replace("(", "(\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_does_not_change_the_graph(shared, spelling):
    texts = SAMPLE.read_text(), SPELLINGS[spelling](SAMPLE.read_text())
    assert len({re.search(r"key \w+", shared.emulate(text))[0] for text in texts}) == 1


MISTAKES = {
    "%y = aten.relu(%z)": "line 2: %z is not defined",
    "%x = aten.relu(%x)": "line 2: %x is defined twice",
    "%y = input f33[2]": "line 2: expected a dtype",
    "\n\n%y = aten.relu(%x) %x": "line 4: expected the end of the line",
    "%y = aten.sum.dim_IntList(%x, [99999999999999999999])": "line 2: 9+ does not fit in 64 bits",
    "%y = aten.frobnicate(%x)": r"line 2: node 0 \(aten.frobnicate\): there is no rule",
    "%y = aten.cummin(%x) : f32[4, 8]": r"line 2: node 0 \(aten.cummin\): there is no rule",
    "%t = aten.t(%x)\n%y = aten.add.Tensor(%x, %t)": r"line 3: node 1 .*\[4, 8\] and \[8, 4\]",
    "%y = aten.mm(%x, %x)": "line 2: .* cannot be multiplied",
    "%y = aten.softmax.int(%x, 2)": "dimension 2 is out of range for a tensor of rank 2",
    "%y = aten.view(%x, [5, -1])": "cannot be reshaped",
    "%y = aten.relu(3)": "argument 0 must be a tensor",
    "%y = aten.relu(%x, %x)": "takes at most 1 arguments",
    "%y = aten.relu(%x) : f16[4, 8]": r"stated to be f16\[4, 8\], and works out as f32\[4, 8\]",
    "%y = input i64[2] requires_grad": "input 1: only a float tensor can require a gradient",
    "%y = input i64[2] seed": r"input 1: a seed must be an i64\[\]",
    "%y = aten.dropout(%x, 0.5, true)": "line 2: .* the graph has no seed",
    "%y = recompute 0 aten.relu(%x)": "line 2: regions are numbered from 1",
    "symbol n\n%y = aten.zeros([n])": "symbol 0 is no input's size",
}


@pytest.mark.parametrize("lines", MISTAKES)
def test_mistake_is_named(shared, lines):
    assert re.search(MISTAKES[lines], shared.emulate(f"{HEAD}{lines}\noutput %y\n", status=1))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("", "no 'output' line"), (b"\0\xff", "line 1"), (HEAD + "output (", "line 2")],
)
def test_not_a_graph(shared, text, complaint):
    assert complaint in shared.emulate(text, status=1)


@pytest.mark.parametrize(
    "role",
    [pytest.param("", marks=pytest.mark.full), " requires_grad"],
    ids=["inference", "training"],
)
def test_any_call_gets_a_plan_or_a_plain_refusal(shared, role):
    """Calls every rule with arguments drawn at random, nearly all of them wrong."""
    rng, pid = random.Random(0), shared.stats()["pid"]
    inputs = "symbol n from 0\n%b = input i64[4]\n%c = input bool[]\n%seed = input i64[] seed\n"
    floats = {"a": "f32[2, 3, 4, 4]", "d": "bf16[n, 4]", "e": "f32[4, 4]", "f": "f32[0, 4]"}
    inputs += "".join(f"%{name} = input {kind}{role}\n" for name, kind in floats.items())
    tensors = ["%a", "%a", "%b", "%c", "%d", "%e", "%e", "%f"]
    others = "0 1 -1 2 n 0.5 nan true false none f32 i8"
    others += " [] [0] [1] [4] [2,2] [-1,n] [1,0] [%e,%f] [none,%b]"
    others = [*others.split(), str(2**63 - 1), str(-(2**63))]
    paths = []
    with wire.Client(shared) as client:
        ops = re.findall(r"aten\.[\w.]+", client.ask(wire.message((4, b""))).decode("latin-1"))
    for op in ops:
        for _ in range(12):
            arguments = [
                rng.choice(tensors if rng.random() < 0.9 / (1 + i * i / 2) else others)
                for i in range(rng.randrange(1, 6))
            ]
            paths.append(shared.directory / f"{len(paths)}.gcd")
            paths[-1].write_text(f"{inputs}%y = {op}({', '.join(arguments)})\noutput %y")
    complaints = shared.run("gcd-run", "--dump", "--target", "emu", *paths, status=1).splitlines()
    assert len(paths) / 2 < len(complaints) < len(paths) * 0.95
    assert [line for line in complaints if "internal error" in line or "daemon" in line] == []
    assert shared.stats()["pid"] == pid


def test_dump_shows_every_stage(shared):
    stages = re.findall(r"^== (\w+)", shared.emulate(SAMPLE.read_text(), "--dump"), re.M)
    assert stages[:3] == ["graph", "lower", "fold"] and stages[-6:] == [
        "fuse",
        "picture",
        "plan",
        *["kernel"] * 3,
    ]


def passes_in(dump):
    return {name: int(count) for name, count in re.findall(r"^pass +(\w+): (\d+)", dump, re.M)}


def by_default(*names, in_full):
    return [*names, *(pytest.param(name, marks=pytest.mark.full) for name in in_full.split())]


@pytest.mark.parametrize(
    "name",
    by_default(
        "fold",
        "fuse",
        "post_grad",
        in_full="cse dead_code split_reductions elide_copies inline vectorize "
        "reuse_buffers pre_grad fusion",
    ),
)
def test_skipping_a_pass_changes_the_plan_and_not_the_results(shared, name):
    whole = shared.emulate(TOUR, "--dump")
    assert passes_in(whole)[name] > 0
    assert shared.emulate(TOUR, "--dump", f"--skip={name}") != whole
    assert shared.emulate(TOUR, "--dump", f"--skip={name}:{passes_in(whole)[name]}-99999") == whole
    expected = numbers_in(shared.emulate(TOUR))
    assert numbers_in(shared.emulate(TOUR, f"--skip={name}")) == pytest.approx(expected, rel=1e-3)


TRAINING = """
%seed = input i64[] seed
%x = input f16[256, 257] requires_grad
%w = input f16[256, 257] requires_grad
%table = input f32[2, 256] requires_grad
%rows = input i64[256]
%idle = input f32[24] requires_grad
%y = aten.linear(%x, %w)
%e = aten.embedding(%table, %rows)
%sum = aten.add.Tensor(%y, %e)
%normal = recompute 1 aten.layer_norm(%sum, [256])
%active = recompute 1 aten.gelu(%normal)
%kept = aten.dropout(%active, 0.25, true)
%logs = aten.log_softmax.int(%kept, 1)
%loss = aten.nll_loss(%logs, %rows, none, 2)
%first, %a, %b = aten.split_with_sizes(%table, [8, 56, 192], 1)
%c, %d = aten._foreach_exp([%a, %b])
output %loss, %c, %d
"""


@pytest.mark.parametrize(
    "name",
    by_default(
        "recompute",
        in_full="pad_products fold cse dead_code elide_copies inline fuse share_sources "
        "batch_kernels pre_grad post_grad",
    ),
)
def test_skipping_a_pass_keeps_the_gradients(shared, name):
    whole = shared.emulate(TRAINING)
    assert "gradient of input 5: none" in whole
    dump = shared.emulate(TRAINING, "--dump")
    assert (
        passes_in(dump)[name] > 0 and shared.emulate(TRAINING, "--dump", f"--skip={name}") != dump
    )
    for skipped in (name, f"{name}:0-{passes_in(dump)[name] // 2}"):
        printed = shared.emulate(TRAINING, f"--skip={skipped}")
        assert numbers_in(printed) == pytest.approx(numbers_in(whole), rel=1e-3, abs=1e-3)


def test_unknown_pass(shared):
    assert "the passes are: lower fold" in shared.emulate(TOUR, "--skip=folding", status=1)


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_nvrtc_compiles_for(shared, target):
    for text in (TOUR, TRAINING):
        assert f"kernels for {target}" in shared.run(
            "gcd-run", "--compile-only", "--target", target, "-", text=text
        )


def test_huge_tensors_get_wide_indices(shared):
    def index_type(size):
        dump = shared.emulate(f"%x = input u8[{size}]\n%y = aten.neg(%x)\noutput %y", "--dump")
        return re.search(r"typedef (\w+) index", dump)[1], "require " in dump

    assert [index_type(2**20), index_type(2**31 + 8)] == [("i32", False), ("i64", False)]
    assert "require   s0 <= 1073741824" in shared.emulate(
        "symbol n\n%x = input u8[n]\n%y = aten.neg(%x)\noutput %y", "--dump"
    )


def test_long_chain(shared):
    lines = [f"%{i + 1} = aten.add.Scalar(%{i}, 1)" for i in range(5000)]
    text = "\n".join(["%0 = aten.arange(4)", *lines, "output %5000"])
    assert "= 5000 5001 5002 5003 " in shared.emulate(text)


@pytest.mark.skipif(not programs.sanitized_dir(), reason="a wheel has no unit tests")
@pytest.mark.parametrize("name", ["algebra", "formats", "min_cut", "verify"])
def test_unit(name):
    subprocess.run([programs.sanitized_dir() / f"tests/unit/test_{name}"], check=True)


@pytest.mark.gpu
def test_gpu_and_emulator_agree(site):
    on_gpu = site.run("gcd-run", "-", text=TOUR)
    assert numbers_in(on_gpu) == pytest.approx(numbers_in(site.emulate(TOUR)), rel=1e-2)
