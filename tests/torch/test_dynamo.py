"""Dynamo's features under this backend, op rules, and the backend that only records."""

import pytest
import torch
import torch.nn.functional as F
import torch_gcd
from support import oracle, suite
from support.checks import DEVICE, Counting, compare, leaf, rand, tensor
from support.gradients import compare_gradients
from torch.autograd import forward_ad


def inference_region(x):
    with torch.inference_mode():
        return x.sin() + 1


def inference_region_by_argument(x):
    with torch.inference_mode(False):
        y = x.cos()
    with torch.inference_mode(True):
        return y * 2


def forward_mode(x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2).sin()))


def builds_a_module(x):
    layer = torch.nn.Softplus(beta=2)
    layer.threshold = 1
    return torch.nn.Sequential(layer, torch.nn.Tanh())(x)


@torch.compiler.allow_in_graph
def allowed(x):
    return x.exp() if x.shape[0] > 2 else x


@torch.compiler.disable
def disabled(x):
    return x + x.sum().item()


def around_a_disabled_call(x):
    return disabled(x.sin()).cos()


def data_dependent_sizes(x):
    kept = x[x > 0]
    return kept.sum() / kept.shape[0], (x > 1).nonzero() * 2


FEATURES = [
    inference_region,
    inference_region_by_argument,
    forward_mode,
    builds_a_module,
    around_a_disabled_call,
    data_dependent_sizes,
    pytest.param(lambda x: torch.func.jvp(torch.tanh, (x,), (x + 1,)), id="jvp"),
    pytest.param(
        lambda x: torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x), id="vmap_grad"
    ),
    pytest.param(lambda x: allowed(x * 2) + 1, id="allow_in_graph"),
    pytest.param(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), id="cond"),
]


@pytest.mark.parametrize("function", FEATURES)
def test_feature(function):
    counts, is_whole = Counting(), function is not around_a_disabled_call
    compiled = torch.compile(function, backend="gcd", fullgraph=is_whole)
    for sign in (1, -1):
        compare(compiled, function, rand(4, 8) + sign)
    assert counts["direct"] + counts["via_aot"] >= 1


def test_is_compiling():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="gcd")
    assert compiled(tensor([1.0])).item() == 2


def test_a_module_that_changes_itself():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, device=DEVICE))

        def forward(self, x):
            self.last, self.total = x * 2, self.total + x
            return self.total

    module = Counter()
    compiled = torch.compile(module, backend="gcd")
    assert [compiled(tensor([1.0, 2, 3]))[2].item() for _ in range(3)] == [3, 6, 9]
    assert module.last.tolist() == [2, 4, 6]


@pytest.mark.gpu
def test_a_branch_on_the_devices_properties():
    def function(x):
        return x + 1 if torch.cuda.get_device_properties(x.device).major >= 8 else x - 1

    compare(torch.compile(function, backend="gcd", fullgraph=True), function, rand(4))


def test_an_exported_program():
    model, x = suite.build("vit-infer", DEVICE, torch.float32, small=True)
    exported, counts = torch.export.export(oracle.perturb(model), (x,)).module(), Counting()
    with torch.no_grad():
        compare(torch.compile(exported, backend="gcd"), model, x)
    assert counts["direct"] + counts["via_aot"] == 1


def test_what_eager_rejects_is_rejected():
    for function in (
        lambda x: x @ x,
        lambda x: x.view(5),
        lambda x: x.long().softmax(0),
        lambda x: x.expand(3, 2, 3).add_(1),
    ):
        for callee in (function, torch.compile(function, backend="gcd")):
            with pytest.raises(RuntimeError):
                callee(rand(2, 3))


class Nested(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()) for _ in range(2)
        )

    def forward(self, x):
        return F.layer_norm(self.blocks[1](self.blocks[0](x)), (8,))


@pytest.mark.parametrize(
    ("rules", "opaque"),
    [
        ({"aten.gelu": "pytorch"}, 2),
        ({"aten.gelu.default": "pytorch", "aten.linear": "expand"}, 2),
        ({"blocks.1": "pytorch"}, 2),
        ({"blocks": "pytorch", "blocks.0.0": "compile"}, 3),
    ],
    ids=str,
)
def test_op_rules(rules, opaque, graphs):
    model, counts = Nested().to(DEVICE), Counting()
    with torch.no_grad():
        compare(torch.compile(model, backend="gcd", options={"op_rules": rules}), model, rand(4, 8))
    assert counts["opaque_steps"] == opaque
    assert ("aten.linear" in graphs[0][0]) == ("aten.linear" not in rules)


@pytest.mark.parametrize("key", ["my-block", "it's", "a b", "7"])
def test_op_rules_take_any_name_of_a_module(key):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.d = torch.nn.ModuleDict({key: torch.nn.Tanh(), "other": torch.nn.Tanh()})

        def forward(self, x):
            return self.d["other"](self.d[key](x))

    counts, options = Counting(), {"op_rules": {f"d.{key}": "pytorch"}}
    compare(torch.compile(Model(), backend="gcd", options=options), Model(), rand(4))
    assert counts["opaque_steps"] == 1


def test_op_rules_reach_attention_and_say_why(caplog):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x).sin()

    counts, rules = Counting(), {"aten.scaled_dot_product_attention": "pytorch"}
    compiled = torch.compile(function, backend="gcd", options={"op_rules": rules})
    with caplog.at_level("DEBUG", "torch_gcd"):
        compare(compiled, function, rand(2, 2, 8, 8))
    assert counts["opaque_steps"] == 1
    assert "pytorch, as op_rules says so for aten.scaled_dot_product_attention" in caplog.text
    assert "compile, as the daemon has a rule for it" in caplog.text


@pytest.mark.parametrize(
    ("key", "ending"), [("block.1", r"path\. Is it 'blocks\.1'\?"), ("aten.gleu", "path")]
)
def test_a_key_of_op_rules_that_names_nothing_is_warned_of(key, ending):
    options = {"op_rules": {key: "pytorch"}}
    with pytest.warns(
        torch_gcd.GcdWarning, match=f"op_rules has '{key}', which is no op, .*{ending}$"
    ):
        torch.compile(Nested().to(DEVICE), backend="gcd", options=options)(rand(4, 8))


@pytest.mark.filterwarnings("error::torch_gcd.GcdWarning")
def test_a_key_of_op_rules_may_be_for_another_graph():
    class Broken(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.early, self.late = torch.nn.Tanh(), torch.nn.Tanh()

        def forward(self, x):
            x = self.early(x)
            torch._dynamo.graph_break()
            return self.late(x)

    counts, options = Counting(), {"op_rules": {"late": "pytorch", "aten.sort": "pytorch"}}
    compare(torch.compile(Broken(), backend="gcd", options=options), Broken(), rand(4))
    assert counts["opaque_steps"] == 1


def test_an_unknown_rule_lists_the_known():
    with pytest.raises(Exception, match=r"unknown rule 'fast' for aten\.sin; known: 'compile'"):
        torch.compile(torch.sin, backend="gcd", options={"op_rules": {"aten.sin": "fast"}})(rand(3))


def test_an_error_names_op_module_line_and_reason():
    model = torch.nn.Sequential(torch.nn.Embedding(4, 8, sparse=True)).to(DEVICE)
    compiled = torch.compile(lambda i: model(i), backend="gcd", options={"route": "direct"})
    wanted = r"aten\.embedding.*its gradient is sparse.*\(0, .*test_dynamo\.py:\d+\)"
    with pytest.raises(Exception, match=wanted) as caught:
        compiled(tensor([1, 2]))
    error = caught.value.inner_exception
    assert isinstance(error, torch_gcd.GcdError)
    while error.__cause__:
        error = error.__cause__
    assert isinstance(error, torch_gcd._native.Error) and "its gradient is sparse" in str(error)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_recording_replayed_in_eager(dynamic):
    def function(x, w, scale):
        with torch.no_grad():
            bias = w.sum(0)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y = F.linear(x, w, bias)
        y[0] = 1
        return y.t() * scale / x.shape[0], x.cummin(-1).values

    counts = Counting()
    compiled = torch.compile(function, backend="gcd_pre_dispatch_eager", dynamic=dynamic)
    for rows, scale in [(4, 0.5), (6, 1.5)]:
        args = leaf(rows, 8, dtype=torch.float32), leaf(8, 8, dtype=torch.float32), scale
        compare_gradients(compiled, function, *args, narrowest=torch.bfloat16)
    assert counts["hits"] + counts["misses"] == 0
