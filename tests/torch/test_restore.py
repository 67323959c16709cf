"""GCD_RESTORE: whole jobs, what is refused, the reasons given, and the folder of entries."""

import os
import re
import stat
import sys

import pytest
import torch
from support import programs
from support.changes.programs import NET, returning
from support.checks import Counting, rand, sweep
from support.fresh import write_program
from torch_gcd import GcdWarning, _frames

MLP = """
def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4)).to(DEVICE)
def train(model, optimizer, step, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        step()
    return [p for group in optimizer.param_groups for p in group["params"] if p.dim() == 2]
"""
LLAMA = """
import transformers
config = transformers.LlamaConfig(
    vocab_size=99, hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, intermediate_size=48, pad_token_id=0, eos_token_id=None)
model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
tokens = torch.randint(1, 99, (2, 5)).to(DEVICE)
"""
OPTIMIZED = (
    MLP
    + """
def main(compile):
    model = mlp()
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 0.02}]
    optimizer = torch.optim.%s
    return train(compile(model), optimizer, compile(optimizer.step), [x, x * x, x + 1])
"""
)
JOBS = {
    "training": MLP
    + """
def main(compile):
    model = mlp()
    optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), compile(model)
    weights = train(compiled, optimizer, optimizer.step, [x, x * x])
    with torch.no_grad():
        return weights, compiled.eval()(x), model[1].running_mean
""",
    "breaks": """
seen = []
def in_a_loop(y):
    for _ in range(2):
        y = y + y.sum().item()
    return y
def f(x):
    with torch.no_grad():
        y = x.sin()
        print("a break")
        seen.append(y)
    scale = 2 if y.sum() > 0 else 3
    y = (lambda z: z * scale)(y)
    return {"y": in_a_loop(y), "seen": len(seen)}
def main(compile):
    return compile(f)(x), seen
""",
    "automatic dynamic shapes": """
def f(x, n):
    return x.softmax(0) * n
def main(compile):
    return [compile(f)(x.repeat(n, 1), n) for n in (1, 2, 3, 4)]
""",
    "requested dynamic shapes": """
def f(x):
    return x.flatten()[: x.size(0)] * 2
def main(compile):
    return [compile(f, dynamic=True)(x.repeat(n, 1)) for n in (2, 3)]
""",
    "recompiles": """
def f(x, act):
    return getattr(torch, act)(x)
def main(compile):
    return [compile(f)(y, act) for y in (x, x.double()) for act in ("sin", "cos")]
""",
    "blocks": NET
    + """
def main(compile):
    for i, block in enumerate(f.to(DEVICE)):
        f[i] = compile(block)
    f(x).sum().backward()
    return [p.grad for p in f.parameters()]
""",
    "checkpoints": """
from torch.utils.checkpoint import checkpoint
def f(x):
    return checkpoint(lambda y: y.sin() * y, x, use_reentrant=False).sum()
def main(compile):
    return torch.autograd.grad(compile(f)(x.requires_grad_()), x)
""",
    "a default device": """
torch.set_default_device(DEVICE)
def f(x):
    return x + torch.ones(4)
""",
    "inference mode": """
def f(x):
    with torch.inference_mode():
        return x + 1
""",
    "adamw": OPTIMIZED % "AdamW(groups, 0.01, foreach=True)",
    "sgd": OPTIMIZED % "SGD(groups, 0.1, momentum=0.9)",
    "generate": LLAMA
    + """
def main(compile):
    model.forward = compile(model.forward)
    return model.generate(tokens, max_new_tokens=4, do_sample=False)
""",
    "generate with a static cache": LLAMA
    + """
def main(compile):
    model.forward = compile(model.forward)
    how = dict(cache_implementation="static", disable_compile=True)
    return model.generate(tokens, max_new_tokens=4, do_sample=False, **how)
""",
}
QUICK_JOBS = ("training", "breaks", "automatic dynamic shapes", "adamw")


def frames(report):
    return report.stats["frames_restored"], report.stats["frames_traced"]


def entries(folder):
    return sorted((folder / "saved" / f"frames-{os.geteuid()}").iterdir())


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK_JOBS else pytest.mark.full) for n in JOBS]
)
def test_a_second_process_traces_nothing(run, tmp_path, name):
    if name == "a default device" and torch.__version__ >= "2.16":
        pytest.skip("Dynamo wraps the graph in a closure of its own, so the frame is traced")
    write_program(tmp_path, JOBS[name])
    eager, first, second = run(eager=True), run(), run()
    assert first.agrees_with(eager) and second.result == first.result
    assert frames(second) == (sum(frames(first)), 0), first.log + second.log
    assert second.stats["direct"] == first.stats["direct"] and not second.stats["record_seconds"]
    assert frames(run(GCD_RESTORE="verify")) == (sum(frames(first)),) * 2


RANKS = """
import multiprocessing, tempfile, torch_gcd
import torch.distributed as dist
WORLD = 1 if DEVICE == "cuda" else 2
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x)
def rank(number):
    torch.manual_seed(0)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}/s", rank=number, world_size=WORLD)
    layers = [nn.Linear(4, 512), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512)]
    model = Net(*layers).to(DEVICE)
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    compiler(ddp)(x + number).square().mean().backward()
    dist.destroy_process_group()
    stats = torch_gcd.stats()
    counts = [str(stats[name]) for name in ("direct", "frames_restored", "frames_traced")]
    os.write(1, f"rank {' '.join(counts)}.".encode())
    return model[0].weight.grad.tolist()
def main(compile):
    global compiler, store
    with tempfile.TemporaryDirectory() as store:
        compiler = compile
        if WORLD == 1:
            return [rank(0)]
        with multiprocessing.get_context("fork").Pool(WORLD) as pool:
            return pool.map(rank, range(WORLD), chunksize=1)
"""


def test_ranks_that_start_together(run, tmp_path):
    write_program(tmp_path, RANKS)
    eager, first, second = run(eager=True), run(), run()
    assert first.agrees_with(eager) and second.result == first.result
    ranks = re.findall(r"rank (\d+) (\d+) (\d+)", second.log)
    assert ranks and all(int(graphs) > 1 and traced == "0" for graphs, _, traced in ranks), (
        second.log
    )
    assert len(entries(tmp_path)) == int(ranks[0][1]), "the ranks share their entries"


def test_a_restored_frame_is_guarded_and_recompiles_as_a_traced_one(run, tmp_path):
    program = """
    N, SIZES = 2, [1]
    def f(x):
        y = x * N
        print("a break")
        return y + N
    def main(compile):
        global N
        results = [compile(f)(x.repeat(n, 1)) for n in SIZES]
        N += len(SIZES) > 1
        return results, compile(f)(x)
    """
    write_program(tmp_path, program)
    run()
    more = "SIZES = [1, 2, 3, 4]"
    later = run(then=more)
    assert later.agrees_with(run(then=more, eager=True))
    assert frames(later) == (2, 4), "each frame is traced once for all sizes, and once for N"


def test_a_job_of_one_size_does_not_get_symbolic_sizes(run, tmp_path):
    write_program(tmp_path, JOBS["automatic dynamic shapes"])
    run()
    assert frames(run(then="main = lambda compile: compile(f)(x.repeat(3, 1), 3)")) == (0, 1)


def test_a_restored_graph_can_run_uncompiled(run, tmp_path):
    program = (
        JOBS["checkpoints"]
        + """
def main(compile):
    pool = lambda y: F.max_pool1d(y, 2)[:, ::2] * 3
    g = compile(lambda x: checkpoint(pool, x, use_reentrant=False))
    if REFUSES:
        import torch_gcd._assembly
        torch_gcd._assembly.has_tangent = lambda args: True
    return g(x)
REFUSES = False
"""
    )
    write_program(tmp_path, program)
    first, second = run(), run(then="REFUSES = True", GCD_STRICT="0")
    assert second.agrees_with(first) and frames(second) == (1, 0) and second.stats["fallbacks"] == 1


def test_a_restore_keeps_no_tensor_alive(run, tmp_path):
    program = """
    def f(y):
        y = y + 1
        print("a break")
        return y * 2
    def main(compile):
        import gc
        gc.disable()
        reference = weakref.ref(y := x.clone())
        compile(f)(y)
        del y
        return reference() is None
    """
    write_program(tmp_path, program)
    run()
    second = run()
    assert frames(second) == (2, 0) and second.result == ["True"]


def test_a_restore_repeats_the_imports_of_the_trace(run, tmp_path):
    program = """
    def f(x):
        import xml.dom
        from wsgiref import headers
        return x + 1
    def main(compile):
        return compile(f)(x), "xml.dom" in sys.modules, "wsgiref.headers" in sys.modules
    """
    write_program(tmp_path, program)
    first, second = run(), run()
    assert frames(second) == (1, 0) and second.result == first.result, second.log


def test_comments_change_nothing(run, tmp_path):
    write_program(tmp_path, JOBS["checkpoints"])
    run()
    write_program(tmp_path, "# a comment\n\n" + JOBS["checkpoints"])
    assert frames(run()) == (1, 0)


REASONS = {
    "an edit": (("y * by", "y / by"), "", "model.py: Block.scale has changed"),
    "an attribute": (None, "f[1].shift = 2", "1.shift has changed"),
    "a setting": (
        None,
        "torch._dynamo.config.specialize_int = True",
        "torch._dynamo.config.specialize_int has changed",
    ),
    "a package": (
        None,
        "os.mkdir(sys.path[0] + '/extra-1.0.dist-info')",
        "the set of installed packages has changed",
    ),
}


@pytest.mark.parametrize("name", list(sweep([(name,) for name in REASONS], 4, lambda name: "any")))
def test_the_log_says_why_a_frame_is_traced(run, tmp_path, name):
    edit, then, reason = REASONS[name]
    write_program(tmp_path, NET)
    assert "it has no entry" in run().log
    write_program(tmp_path, NET.replace(*edit or ("", "")))
    if sys.version_info < (3, 11):
        reason = reason.replace("Block.", "")
    assert reason in run(then=then).log


CUSTOM_OP = """
@torch.library.custom_op("own::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2
double.register_fake(torch.empty_like)
"""
REFUSED = {
    "AOTAutograd": "f = torch.sin\nmain = lambda c: c(f, options={'route': 'aot'})(x)",
    "pre_grad_passes": "f = torch.sin\nmain = lambda c: c(f, options={'pre_grad_passes': [id]})(x)",
    "custom op": returning("double(x)", CUSTOM_OP),
    "id()": returning("x + (id(f) > 0)"),
    "GCD_CACHE": returning("x + 1", "os.environ['GCD_CACHE'] = 'off'"),
    "debugging": returning("x + 1", "os.environ['GCD_VERIFY'] = '1'"),
}


@pytest.mark.parametrize("reason", list(sweep([(r,) for r in REFUSED], 6, lambda reason: "any")))
def test_what_cannot_be_saved_is_traced(run, tmp_path, reason):
    write_program(tmp_path, REFUSED[reason])
    first, second = run(), run()
    assert first.result == second.result and frames(second) == (0, 1)
    assert re.search(f"not saving .*{re.escape(reason)}", first.log), first.log


def test_verify_reports_a_difference(run, tmp_path):
    """No fact is about gcd's own recorder."""
    write_program(tmp_path, returning("x.sin()"))
    run()
    then = """
    from torch_gcd import _pipeline
    write = _pipeline.write_text
    def write_other(*arguments):
        text = write(*arguments)
        source = text.source.replace("aten.sin", "aten.cos")
        return dataclasses.replace(text, source=source)
    _pipeline.write_text = write_other
    """
    report = run(then=then, GCD_RESTORE="verify", GCD_STRICT="0")
    assert "model.py: f was restored, and differs from its trace, in its graphs" in report.log
    assert not entries(tmp_path)


def test_verify_passes_a_guard_that_only_the_first_trace_of_a_process_has(run, tmp_path):
    body = "x + torch.utils._pytree.tree_is_leaf(x)"
    write_program(tmp_path, returning(body))
    run()
    then = f"torch.compile(lambda x: {body}, backend='eager')(x)"
    assert frames(run(then=then, GCD_RESTORE="verify")) == (1, 1)


def _flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def _replace_by(make):
    def replace(file):
        file.rename(file.parent.parent / "moved")
        make(file)

    return replace


DAMAGE = {
    "a flipped bit": _flip_a_bit,
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 2),
    "empty": lambda file: os.truncate(file, 0),
    "another version": lambda f: f.write_bytes(f.read_bytes().replace(b"frame 1", b"frame 2", 1)),
    "another name": lambda file: file.rename(f"{file}0"),
    "open to others": lambda file: file.chmod(0o666),
    "in an open folder": lambda file: file.parent.chmod(0o777),
    "a link": _replace_by(lambda file: file.symlink_to(file.parent.parent / "moved")),
    "a pipe": _replace_by(os.mkfifo),
    "a folder": _replace_by(os.mkdir),
}


@pytest.mark.parametrize("name", list(sweep([(name,) for name in DAMAGE], 4, lambda name: "any")))
def test_a_bad_entry_means_a_trace(run, tmp_path, name):
    write_program(tmp_path, returning("x + 1"))
    first = run()
    DAMAGE[name](*entries(tmp_path))
    second = run()
    assert second.result == first.result and frames(second) == (0, 1)


def test_entries_are_private_and_hold_no_value_of_the_environment(run, tmp_path):
    secret = "correct-horse"
    program = """
    def compares(x):
        return x + len(os.environ["TOKEN"])
    def returns(x):
        return x + 1, "Bearer " + os.environ["TOKEN"]
    def main(compile):
        return compile(compares)(x), compile(returns)(x)
    """
    write_program(tmp_path, program)
    assert "would hold the value of an environment variable" in run(TOKEN=secret).log
    [entry] = entries(tmp_path)
    assert secret.encode() not in entry.read_bytes()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry, entry.parent)] == [0o600, 0o700]


def test_the_folder_is_bounded(run, tmp_path):
    write_program(tmp_path, returning("x + 1"))
    run()
    [used] = entries(tmp_path)
    for age in range(1, 4):
        (other := used.with_name(f"other-{age}")).write_bytes(bytes(30_000))
        os.utime(other, (0, 100 - age))
    run(then="x = x[:3]", GCD_MAX_SIZE="1M")
    left = entries(tmp_path)
    assert sum(file.stat().st_size for file in left) <= 100_000
    assert used in left and used.with_name("other-3") not in left


def test_the_tools(run, own_daemon, tmp_path):
    write_program(tmp_path, returning("x + 1"))
    run(), run()
    assert own_daemon.stats()["frames_restored"] == 1
    assert own_daemon.stats()["restore_seconds_saved"] >= 0
    assert re.search(r"frames +1 restored, which saved [\d.]+ s", own_daemon.run("gcd-stat"))
    assert "gcd_frames_restored_total 1\n" in own_daemon.run("gcd-stat", "--prometheus")
    own_daemon.run("gcd-ctl", "export", tmp_path / "bundle")
    assert b"gcd frame" not in (tmp_path / "bundle").read_bytes()
    own_daemon.run("gcd-ctl", "clear", env={"GCD_RESTORE_DIR": tmp_path / "saved"})
    assert not entries(tmp_path)


def test_a_restored_frame_need_not_wait_for_its_kernels(run, own_daemon, tmp_path):
    write_program(tmp_path, "f = torch.sin\nmain = lambda c: c(f, options={'wait': False})(x)")
    gate = programs.gated_compiler(own_daemon)
    own_daemon.stats()
    try:
        first, second = run(), run()
    finally:
        gate.touch()
    assert second.agrees_with(first) and frames(second) == (1, 0)
    assert second.stats["early_calls"] == 1 or torch.cuda.is_available()


def test_entries_lie_beside_the_cache_by_default(run, own_daemon, tmp_path):
    write_program(tmp_path, returning("x + 1"))
    run(GCD_RESTORE_DIR="")
    [entry] = own_daemon.cache.glob(f"frames-{os.geteuid()}/*")
    own_daemon.run("gcd-ctl", "clear")
    assert not entry.exists()


def test_it_is_off_by_default(run, tmp_path):
    write_program(tmp_path, returning("x + 1"))
    run(GCD_RESTORE="")
    assert not (tmp_path / "saved").exists()


def test_a_setting_that_makes_no_sense(monkeypatch):
    monkeypatch.setenv("GCD_RESTORE", "yes")
    with pytest.raises(ValueError, match="must be 0, 1 or verify"):
        torch.compile(lambda x: x + 1, backend="gcd")(rand(4))


def test_on_another_release_it_says_once_that_it_is_off(monkeypatch):
    monkeypatch.setenv("GCD_RESTORE", "1")
    monkeypatch.setattr(_frames, "RELEASES", ("1.0",))
    counts = Counting()
    with pytest.warns(GcdWarning, match="needs PyTorch 1.0") as caught:
        for function in (lambda x: x + 1, lambda x: x + 2):
            torch.compile(function, backend="gcd")(rand(4))
    assert [w.category for w in caught].count(GcdWarning) == 1 and counts["frames_traced"] == 2


@pytest.mark.gpu
def test_a_restored_frame_replays_cuda_graphs_as_a_traced_one(run, tmp_path):
    """Buffers are static only by the mark that a trace leaves on them."""
    program = """
    def main(compile):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        how = dict(options={"cudagraphs": True})
        return train(compile(model, **how), optimizer, compile(optimizer.step, **how), [x] * 8)
    """
    write_program(tmp_path, MLP + program.replace("\n    ", "\n"))
    first, second = run(), run()
    assert second.agrees_with(first) and second.stats["frames_traced"] == 0, first.log + second.log
    for name in ("cudagraph_records", "cudagraph_replays", "cudagraph_skips"):
        assert second.stats[name] == first.stats[name]
    assert second.stats["cudagraph_replays"] > 0


@pytest.mark.gpu
def test_another_attention_kernel_means_a_trace(run, tmp_path):
    program = (
        "x = x.repeat(2, 2, 4, 16).half()\nf = lambda q: F.scaled_dot_product_attention(q, q, q)"
    )
    write_program(tmp_path, program)
    run()
    assert frames(run()) == (1, 0)
    then = "kept = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH); kept.__enter__()"
    assert frames(run(then=then)) == (0, 1)
