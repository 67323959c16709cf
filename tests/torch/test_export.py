"""What torch_gcd.export() writes gives eager's results through gcd.h, or the export is refused."""

import copy
import inspect
import itertools
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import torch_gcd
import transformers
from support import oracle, programs, suite
from support.checks import DEVICE, rand, sweep
from support.exported import TARGET, Failure, Model, check_export, module, read_manifest
from torch import nn
from torch.export import Dim

EXAMPLES = programs.ROOT / "client/examples"
COUNT = Dim("count", min=1, max=40)


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_inputs_and_outputs_have_names(tmp_path):
    def forward(self, x, pair, scale, *, extra):
        return {"sum": x + pair[0] * scale, 'a "b"\n\u00e9': (extra["k"].T, None, pair[1])}

    x, extra = rand(3), rand(2, 3)
    args, kwargs = (x, [x, x], 2.0), {"extra": {"k": extra}}
    torch_gcd.export(module(forward), args, tmp_path, targets=[TARGET], kwargs=kwargs)
    with Model(tmp_path) as model:
        assert model.inputs == ["x", "pair.0", "pair.1", "extra.k"]
        assert model.outputs == ["sum", 'a "b"\\n\u00e9.0', 'a "b"\\n\u00e9.2']
        y, z = rand(3), rand(3)
        assert all(map(torch.equal, model(x, y, z, extra), [x + y * 2, extra.T, z]))


def test_weights_of_any_layout_and_dtype(tmp_path):
    def forward(self, x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            low = self.first(x)
        constant = torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)
        constant += self.spread[1] + self.columns.T.view(-1)[:4]
        others = self.small.sum() + self.flags.sum() + self.empty.sum()
        return low.to(x.dtype) + self.second(x) * constant + others

    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    model = module(
        forward,
        first=first,
        second=second,
        columns=nn.Parameter(rand(3, 5).T),
        spread=rand(9)[1::2].expand(2, 4),
        small=rand(3, dtype=torch.int8),
        flags=rand(5, dtype=torch.bool),
        empty=rand(0, 2),
    )
    check_export(model, [(rand(2, 4),), (rand(2, 4),)], tmp_path, narrowest=torch.bfloat16)
    weights = read_manifest(tmp_path)["graphs"][0]["weights"]
    assert "first.weight" in weights and "second.weight" not in weights


def test_state_goes_from_call_to_call_wherever_it_is_kept(tmp_path):
    def forward(self, x, total):
        earlier, self.last_buffer = self.last_buffer, x * 2
        self.before = earlier
        self.steps.add_(1)
        self.box.rows[0][1:] += x[1:]
        self.inner.mean_buffer = self.inner.mean_buffer * 0.5 + x
        F.dropout(total, training=False).add_(x)
        return earlier, self.before * self.steps, self.alias[0] + self.box.rows[0]

    inner = module(None, mean_buffer=rand(3), kept_buffer=rand(3))
    attributes = {"last_buffer": rand(3), "before": rand(3), "steps": rand(dtype=torch.int64)}
    model = module(forward, **attributes, box=Box(rows=[rand(3)]), inner=inner)
    model.alias = [inner.kept_buffer]
    check_export(model, [(rand(3), rand(3)) for _ in range(4)], tmp_path)


def test_a_model_may_have_no_input_and_use_data(tmp_path):
    model = module(lambda self: self.count.data.add_(1) * self.count, count=nn.Parameter(rand(3)))
    check_export(model, [(), ()], tmp_path)


@pytest.mark.full
def test_recurrent_layers(tmp_path):
    x = torch.randn(5, 2, 3)
    assert refusal(tmp_path, nn.LSTM(3, 4), x).startswith("aten.lstm.input cannot be exported")
    check_export(nn.GRU(3, 4, device=DEVICE), [(x.to(DEVICE),)], tmp_path)


def test_a_size_of_one_takes_its_own_way(tmp_path):
    """As a recurrent model does: a prompt sets the state without reading it."""

    def forward(self, x):
        self.state = x.sum(1) if x.shape[1] > 1 else self.state * x[:, 0]
        return self.state.squeeze() * 2

    calls = [(rand(2, n),) for n in (3, 1, 1, 40, 1)]
    check_export(module(forward, state=rand(2)), calls, tmp_path, dynamic_shapes={"x": {1: COUNT}})


def test_sizes_that_depend_on_one_another(tmp_path):
    model = module(lambda self, x, y: (x.sum(0) + y[1:]).squeeze())
    calls = [(rand(b, n), rand(n + 1)) for b, n in [(2, 5), (1, 5), (3, 1), (1, 1), (70, 40)]]
    shapes = {"x": (Dim("batch"), COUNT), "y": {-1: COUNT + 1}}
    check_export(model, calls, tmp_path, dynamic_shapes=shapes)
    with Model(tmp_path) as exported:
        for inputs, complaint in [
            ((rand(2, 41), rand(42)), r"input 'x' is f32\[2, 41\], and the model takes .* 2 to 40"),
            ((rand(0, 4), rand(5)), r"input 'x' is f32\[0, 4\]"),
            ((rand(2, 4), rand(5).double()), r"input 'y' is f64\[5\]"),
            ((rand(2, 4), rand(6)), r"input 1 is f32\[6\].*takes f32\[5\]"),
            ((rand(2, 1), rand(6)), r"input 'y' is f32\[6\].*to suit the inputs before"),
            ((rand(2, 4),), "the model has 2 inputs and 1 outputs, not 1 and 1"),
        ]:
            with pytest.raises(Failure, match=complaint):
                exported(*inputs)


def kernels_for(directory, target):
    graphs = read_manifest(directory)["graphs"]
    return [(directory / graph["kernels"][target]).read_bytes() for graph in graphs]


def test_size_classes_are_compiled_beforehand(tmp_path, own_daemon):
    model = nn.Linear(256, 256, device=DEVICE, dtype=torch.bfloat16)
    calls = [(rand(n, 256, dtype=torch.bfloat16),) for n in (20, 2, 4, 5, 16, 17)]
    shapes = {"input": {0: Dim("rows", min=2)}}
    check_export(model, calls, tmp_path / "model", dynamic_shapes=shapes)
    assert b"product_" in kernels_for(tmp_path / "model", TARGET)[0]
    assert own_daemon.stats()["misses"] == 5
    own_daemon.run("gcd-ctl", "stop")
    with Model(tmp_path / "model", daemon=True) as exported:
        for (x,) in calls:
            exported(x)
    assert not own_daemon.socket.exists()


def test_only_an_unaligned_input_needs_a_daemon(tmp_path):
    x = rand(64)
    torch_gcd.export(nn.ReLU(), (x,), tmp_path, targets=[TARGET])
    with Model(tmp_path) as model, pytest.raises(Failure, match=r"not aligned to 16 bytes.*daemon"):
        model(x, shift=4)
    with Model(tmp_path, daemon=True) as model:
        assert torch.equal(model(x, shift=4)[0], x.relu())


CONVOLUTIONS = {
    "grouped": lambda: (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), 2), rand(2, 4, 7, 8)),
    "depthwise": lambda: (nn.Conv2d(8, 8, 3, groups=8), rand(1, 8, 5, 5)),
    "of_one_channel": lambda: (nn.Conv2d(1, 8, 1), rand(3, 1, 5, 1)),
    "1d": lambda: (nn.Conv1d(3, 5, 4, 3, 1), rand(2, 3, 20)),
    "3d": lambda: (nn.Conv3d(2, 4, 2, padding=1), rand(2, 2, 3, 4, 5)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2), rand(2, 4, 5, 6)),
    "transposed_1d": lambda: (nn.ConvTranspose1d(3, 2, 3, 2, dilation=2), rand(1, 3, 9)),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    list(
        sweep(
            itertools.product(CONVOLUTIONS, [torch.float32, torch.bfloat16]),
            6,
            lambda name, _: "transposed" in name,
        )
    ),
)
def test_a_convolution_calls_cudnn(name, dtype, tmp_path, daemon):
    layer, x = CONVOLUTIONS[name]()
    if dtype == torch.bfloat16 and x.dim() == 4:
        layer.to(memory_format=torch.channels_last)
    check_export(layer.to(DEVICE, dtype), [(x.to(dtype),)], tmp_path)
    (graph,) = tmp_path.glob("*.gcd")
    assert "\nconvolve " in daemon.run("gcd-run", "--dump", "--target=emu", graph)


def test_without_cudnn_a_convolution_is_a_product(tmp_path):
    layer, x = CONVOLUTIONS["grouped"]()
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
        check_export(layer.to(DEVICE), [(x,)], tmp_path)
    assert "cudnn" not in next(tmp_path.glob("*.gcd")).read_text()


def workloads(*names):
    for name in names:
        yield name, torch.float32
        yield pytest.param(name, torch.bfloat16, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "dtype"), list(workloads("resnet50-infer", "bert-infer-b1")), ids=str
)
def test_small_workload(name, dtype, tmp_path):
    model, x = suite.build(name, DEVICE, dtype, small=True)
    calls = [(x.contiguous(),)]
    results = check_export(oracle.perturb(model), calls, tmp_path, targets=["sm_90"])
    oracle.assert_informative(results[0])
    assert b"\x7fELF" in kernels_for(tmp_path, "sm_90")[0]


@pytest.mark.full
def test_padded_bert_of_any_size(tmp_path):
    bert = suite.build("bert-infer-b1", DEVICE, torch.float32, small=True)[0].model
    model = module(lambda self, ids, mask: self.bert(ids, attention_mask=mask), bert=bert).eval()
    shapes = [(2, 16), (1, 9), (3, 1), (5, 40)]
    calls = [(rand(*s, dtype=torch.uint8).long(), rand(*s, dtype=torch.bool)) for s in shapes]
    sizes = dict.fromkeys(("ids", "mask"), (Dim("batch", max=64), COUNT))
    check_export(oracle.perturb(model), calls, tmp_path, dynamic_shapes=sizes)


@pytest.mark.full
def test_resnet_of_any_batch(tmp_path):
    model, _ = suite.build("resnet50-infer", DEVICE, torch.float32, small=True)
    calls = [(rand(n, 3, 64, 64),) for n in (2, 1, 5)]
    check_export(oracle.perturb(model), calls, tmp_path, dynamic_shapes={"x": {0: COUNT}})


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.full)], ids=str
)
def test_a_decoders_logits_agree_at_each_step(dtype, tmp_path):
    llama = oracle.perturb(suite.build("llama-infer", DEVICE, dtype, small=True)[0].model)
    decoder = runpy.run_path(str(EXAMPLES / "export_decoder.py"))["Decoder"]

    def logits_of(model):
        return module(lambda self, tokens: self.inner(tokens)["logits"], inner=decoder(model, 48))

    calls = [(torch.randint(100, (1, n), device=DEVICE),) for n in (19, 1, 1, 3, 1, 1)]
    how = {"widened": logits_of(copy.deepcopy(llama).double()), "narrowest": dtype}
    shapes = {"tokens": {1: COUNT}}
    results = check_export(logits_of(llama), calls, tmp_path, **how, dynamic_shapes=shapes)
    oracle.assert_informative(results[0])


@pytest.mark.full
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="the model hub is out of reach")
def test_c_example_gives_eagers_greedy_tokens(tmp_path, monkeypatch, capsys):
    name, count, package = "distilbert/distilgpt2", 16, programs.installed_dir()
    flags = [
        f"--target={TARGET}",
        f"--model={name}",
        "--length=32",
        "--prompt=At the caf\u00e9, she",
    ]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "model"), *flags])
    runpy.run_path(str(EXAMPLES / "export_decoder.py"), run_name="__main__")
    prompt = capsys.readouterr().out.rpartition(":")[2].split()
    flags = [f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-lgcd"]
    source, program = EXAMPLES / "decode.c", tmp_path / "decode"
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Werror", source, *flags, "-o", program], check=True
    )
    settings = {"GCD_AUTOSTART": "0", "GCD_STRICT": "1", "GCD_SOCKET": str(tmp_path / "absent")}
    settings["GCD_NVRTC_DIR"] = torch_gcd._install.nvrtc_dir()  # cuBLASLt lies beside it
    text = subprocess.check_output([program, tmp_path / "model", str(count), *prompt], env=settings)

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    given = torch.tensor([list(map(int, prompt))])
    tokens = model.generate(given, max_new_tokens=count, do_sample=False)[0]
    assert len(set(tokens[len(prompt) :].tolist())) > count // 2
    assert text.decode() == transformers.AutoTokenizer.from_pretrained(name).decode(tokens) + "\n"


def refusal(tmp_path, model, *args, **how):
    with pytest.raises(torch_gcd.GcdError) as caught:
        torch_gcd.export(model, args, tmp_path / "model", targets=[TARGET], **how)
    assert not (tmp_path / "model").exists()
    return str(caught.value)


NEEDS_PYTORCH = {
    "aten.linalg_qr": lambda x: torch.linalg.qr(x)[0],
    "aten.nonzero": lambda x: x.nonzero(),
    "aten.item": lambda x: x * x.max().item(),
    "aten.dropout": lambda x: F.dropout(F.dropout(x, training=False)),
    "aten.t_": lambda x: x.t_(),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
}


@pytest.mark.parametrize("op", NEEDS_PYTORCH)
def test_an_op_that_needs_pytorch_is_named_with_its_place(op, tmp_path):
    def forward(self, x):
        return NEEDS_PYTORCH[op](x)

    model = nn.Sequential(nn.Identity(), module(forward))
    line = inspect.getsourcelines(forward)[1] + 1
    said = refusal(tmp_path, model, rand(3, 3))
    assert re.match(rf"{op}\S* cannot be exported, in module '1' at {__file__}:{line}: \w", said)


GLOBAL, TICKS = rand(3), itertools.count()


def counts(self, x):
    self.count += 1
    return x * self.count


def grows(self, x):
    self.a = torch.cat([self.a, x])
    return self.a


def appends(self, x):
    self.seen.append(x)
    return sum(self.seen)


def assigns_data(self, x):
    self.a.data = self.a + x
    return x


def joins(self, x):
    self.a = self.b = self.a + self.b.add_(x)
    return x


REFUSED = {
    "changes 'count'": counts,
    "second call differs": lambda self, x: x * next(TICKS),
    "second call differs from": lambda self, x: x * x.new_tensor([next(TICKS)] * 3),
    r"assigns to a tensor's \.data": assigns_data,
    "replaces 'a' with a tensor of another shape": grows,
    "changes 'seen.0'": appends,
    "replaces 'a' with a tensor whose memory": joins,
    "'whole', which shares memory with 'part'": lambda self, x: self.whole.add_(1)[0] + self.part,
    "writes to a tensor outside the model": lambda self, x: GLOBAL.add_(x),
    "the output 'output.1' is a int": lambda self, x: (x, 4),
    r"cannot trace the model at .*test_export.py:\d+": lambda self, x: x if self.a[0] > 0 else -x,
    "'waves' is a .*Complex": lambda self, x: x + self.waves.abs(),
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_what_would_be_lost_is_refused_and_the_model_left_alone(complaint, tmp_path):
    whole = rand(4)
    tensors = {"a": rand(3), "b": rand(3), "whole": whole, "part": whole[1:]}
    model = module(REFUSED[complaint], count=0, seen=[], **tensors, waves=rand(3).cfloat())
    before = copy.deepcopy(tensors)
    assert re.search(complaint, refusal(tmp_path, model, rand(3)))
    assert (model.count, model.seen) == (0, [])
    for name, tensor in tensors.items():
        assert getattr(model, name) is tensor and torch.equal(tensor, before[name])


@pytest.mark.parametrize(
    ("forward", "dim", "complaint"),
    [
        (lambda self, x: x if x.shape[0] % 2 else -x, Dim.AUTO, r"only if .*x.shape"),
        (lambda self, x: x * x.shape[0] ** 0.5, COUNT, r"x.shape\[0\].* needs Python"),
        (lambda self, x: x[1], COUNT, r"with x.shape\[0\] at 1, which a Dim with min=2"),
    ],
    ids=["guard", "float", "one"],
)
def test_what_holds_only_for_some_sizes_is_refused(forward, dim, complaint, tmp_path):
    said = refusal(tmp_path, module(forward), rand(4), dynamic_shapes={"x": {0: dim}})
    assert re.search(complaint, said)


def test_state_that_only_another_graph_reads_is_not_dropped(tmp_path):
    def forward(self, x):
        if x.shape[0] == 1:
            return x + self.prompt.sum()
        self.prompt = x * 2
        return x

    said = refusal(
        tmp_path, module(forward, prompt=rand(4)), rand(4), dynamic_shapes={"x": [COUNT]}
    )
    assert "replaces 'prompt' with a tensor of another shape" in said


@pytest.mark.parametrize(
    ("change", "error", "complaint"),
    [
        ({"model": torch.relu}, TypeError, "must be a torch.nn.Module"),
        ({"args": torch.ones(2)}, TypeError, "args must be a tuple"),
        ({"targets": "emu"}, ValueError, "targets must be a list"),
        ({"targets": ["emu", "h100"]}, torch_gcd.GcdError, "unknown target"),
        ({"targets": ["../emu"]}, torch_gcd.GcdError, "not a word"),
        ({"dynamic_shapes": {"x": {0: COUNT}}}, ValueError, r"among the inputs, \['input'\]"),
        ({"dynamic_shapes": {"input": {1: COUNT}}}, ValueError, "'input' does not have"),
        ({"args": (torch.ones(2).cfloat(),)}, torch_gcd.GcdError, "the input 'input'"),
    ],
)
def test_misuse(change, error, complaint, tmp_path):
    usual = {"model": nn.ReLU(), "args": (torch.ones(2),), "dir": tmp_path, "targets": ["emu"]}
    with pytest.raises(error, match=complaint):
        torch_gcd.export(**usual | change)
    assert not os.listdir(tmp_path)
