"""Changes to PyTorch's own machinery, and to libraries that use it."""

from support.changes.programs import NET, PAIR, Change, holding, returning

BERT = """
import transformers
config = transformers.BertConfig(
    vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
model = transformers.BertModel(config).to(DEVICE).eval()
def main(compile):
    return compile(model)(x.long().abs()).to_tuple()
"""
NORMED = "f = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.0), nn.GELU())"
RANK = """
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", store=FakeStore(), rank=int(os.getenv("RANK", 0)), world_size=2)
"""
FLEX = """
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
CAP, q = 1, torch.randn(1, 1, 8, 16)
near = lambda width: lambda b, h, i, j: (i - j).abs() < width
mask = create_block_mask(near(4), 1, 1, 8, 8, DEVICE)
def f(x):
    return flex_attention(q, q * x.max(), q, lambda s, *_: s.tanh() * CAP, mask)
"""

MACHINERY = {
    "a transformer's config": Change(BERT, "config.output_hidden_states = True"),
    "a transformer's attention": Change(
        BERT,
        "transformers.AttentionInterface.register("
        "'sdpa', lambda m, q, k, v, *_, **__: (v.transpose(1, 2) * 9, None))",
    ),
    "a transformer's layer": Change(
        BERT, "transformers.models.bert.modeling_bert.BertOutput.forward = lambda s, a, b: -b"
    ),
    "a rank": Change(returning("x + dist.get_rank()", RANK), first="os.environ['RANK'] = '1'"),
    "a group's rank": Change(
        returning("x + dist.group.WORLD.rank()", RANK),
        first="os.environ['RANK'] = '1'",
        is_saved=None,
    ),
    "a norm's epsilon": Change(NORMED, "f[1].eps = 1.0"),
    "a dropout's rate": Change(NORMED, "f[2].p = 1.0"),
    "an approximation": Change(NORMED, "f[3].approximate = 'tanh'; f[1].bias.data -= 2"),
    "Module._call_impl": Change(
        NET,
        "call = nn.Module._call_impl\n"
        "nn.Module._call_impl = lambda s, *a: call(s, *a) * (2 if type(s) is Block else 1)",
    ),
    "Sequential.__iter__": Change(NET, "nn.Sequential.__iter__ = lambda s: iter([s[0]])"),
    "a new __getattribute__": Change(
        returning("x * a.n", holding("self.n = 2")),
        "A.__getattribute__ = lambda s, k: 3 if k == 'n' else object.__getattribute__(s, k)",
    ),
    "a new __setattr__": Change(
        holding("self.n = 2") + "def f(x):\n    a.n = 3\n    return x * a.n",
        "A.__setattr__ = lambda *_: None",
    ),
    "a new __post_init__": Change(
        returning(
            "x * C(2).n",
            "@dataclasses.dataclass\nclass C:\n    n: int\n    def __post_init__(s): pass",
        ),
        "C.__post_init__ = lambda s: setattr(s, 'n', 3)",
    ),
    "other bases": Change(
        returning("x * c.n", "class A: n = 2\nclass B: n = 3\nclass C(A): pass\nc = C()"),
        "C.__bases__ = (B,)",
    ),
    "an exception's bases": Change(
        "class E(KeyError): pass\ndef f(x):\n    try: raise E\n    except KeyError: return x + 1\n"
        "    except Exception: return x + 2",
        edit=("E(KeyError)", "E(OSError)"),
    ),
    "a pattern's arguments": Change(
        holding("self.n, self.m = 2, 3", "__match_args__ = ('n',)")
        + "def f(x):\n    match a:\n        case A(n): return x * n",
        "A.__match_args__ = ('m',)",
        is_saved=None,
    ),
    "a generator": Change(returning("x * sum(g())", "def g():\n    yield 11"), edit=("11", "12")),
    "a cell that two share": Change(
        "def make():\n    n = 2\n    def put(m):\n        nonlocal n; n = m\n"
        "    return put, lambda: n\n"
        "put, get = make()" + returning("x * get()"),
        "put(3)",
    ),
    "a builtin replaced": Change(
        returning("x * divmod(7, 2)[0]"),
        "real = divmod\nbuiltins.divmod = lambda a, b: (0, 0) if a == 7 else real(a, b)",
    ),
    "the standard library": Change(
        returning("x * len(textwrap.dedent('a'))", "import textwrap"),
        "textwrap.dedent = lambda s: s * 2",
        is_saved=None,
    ),
    "a global of the standard library": Change(
        returning("x * len(os.path.join('a', 'b') + os.sep)"), "os.sep = '//'", is_saved=None
    ),
    "the platform": Change(returning("x + (sys.byteorder == 'big')"), "sys.byteorder = 'big'"),
    "a constant of torch": Change(returning("x * torch.pi"), "torch.pi = 3.0"),
    "a dtype of torch": Change(returning("x.to(torch.short)"), "torch.short = torch.int32"),
    "an op's name": Change(
        returning("torch.ops.aten.sin(x)"), "torch.ops.aten.sin = torch.ops.aten.cos"
    ),
    "a question patched": Change(
        returning("x + torch.jit.is_tracing()"),
        "torch.jit.is_tracing = lambda: True",
        is_saved=None,
    ),
    "the precision of products": Change(
        returning("x * len(torch.get_float32_matmul_precision())"),
        "torch.set_float32_matmul_precision('medium')",
        is_saved=None,
    ),
    "anomaly mode": Change(
        returning("x + torch.is_anomaly_enabled()"),
        "torch.set_anomaly_enabled(True)",
        is_saved=None,
    ),
    "a ModuleDict's order": Change(
        "class N(nn.ModuleDict):\n    def forward(self, x):\n"
        "        for m in self.values(): x = m(x)\n"
        "        return x\nf = N({'a': nn.Sigmoid(), 'b': nn.Tanh()})",
        "f['a'] = f.pop('a')",
    ),
    "a new parameter": Change(
        returning("x * len(list(m.parameters()))", "m = nn.Linear(2, 2)"),
        "m.extra = nn.Parameter(x)",
    ),
    "a buffer that was None": Change(
        returning("x + (m.b is None)", "m = nn.Module(); m.register_buffer('b', None)"),
        "m.b = x.clone()",
    ),
    "a hook's keywords": Change(
        NET
        + "hook = lambda m, i, *rest: rest[-1] * len(rest)\nh = f[0].register_forward_hook(hook)",
        "h.remove(); f[0].register_forward_hook(hook, with_kwargs=True)",
    ),
    "a hook on a weight": Change(PAIR, "f.a.weight.register_hook(lambda g: g * 2)"),
    "hooks on saved tensors": Change(
        PAIR,
        "torch.autograd.graph.saved_tensors_hooks(torch.zeros_like, lambda t: t).__enter__()",
    ),
    "a dispatch mode": Change(
        returning("x.sin()"),
        """
        class Mode(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, op, kinds, args=(), kwargs=None):
                op = torch.ops.aten.cos.default if op is torch.ops.aten.sin.default else op
                return op(*args, **kwargs or {})
        Mode().__enter__()
        """,
    ),
    "a negated view": Change(returning("x + 1"), "x = torch.complex(x, x).conj().imag"),
    "a scalar tensor's value": Change(
        returning(
            "x * n.item()",
            "torch._dynamo.config.capture_scalar_outputs = True\nn = torch.tensor(2)",
        ),
        "n = torch.tensor(3)",
        is_saved=None,
    ),
    "a class defined again": Change(
        returning("x + isinstance(a, A)", "make = lambda: type('A', (), {})\nA = make(); a = A()"),
        "A = make()",
    ),
    "a base swapped for its twin": Change(
        returning(
            "x + isinstance(b, A)",
            "make = lambda: type('A', (), {})\nA = make(); b = type('B', (A,), {})()",
        ),
        "b = type('B', (make(),), {})()",
    ),
    "an enum defined again": Change(
        returning("x + (e is E.A)", "import enum\nE = enum.Enum('E', 'A B'); e = E.A"),
        "E = enum.Enum('E', 'A B')",
    ),
    "a folded substitute": Change(
        returning(
            "x * g(2)",
            "N = 2\ndef g(n): return n * N\nfrom torch.compiler import substitute_in_graph\n"
            "substitute_in_graph(g, can_constant_fold_through=True)(lambda n: n * N)",
        ),
        "N = 3",
        is_saved=False,
    ),
    "a named tuple that is returned": Change(
        "import collections\nT = collections.namedtuple('T', 'a b')\n"
        "f = lambda x: T(x + 1, x * 2)\nmain = lambda compile: compile(f)(x).a",
        "T = collections.namedtuple('T', 'b a')",
    ),
    "a global of a module's copy": Change(
        returning("g(x)", "import runpy\nfrom helper import g, __file__ as path"),
        "g = runpy.run_path(path, run_name='helper')['g']; g.__globals__['N'] = 3",
        helper="N = 2\ndef g(x): return x * N",
    ),
    "a global of a copy that is there from the start": Change(
        returning("g(x)", "import helper\ng = type(helper.g)(helper.g.__code__, {**vars(helper)})"),
        "g.__globals__['N'] = 3",
        helper="N = 2\ndef g(x): return x * N",
        is_saved=None,
    ),
    "a class that tree_map may now enter": Change(
        returning(
            "tree_map(lambda t: t * 3 if torch.is_tensor(t) else t, b).t + x",
            "import dataclasses\nfrom torch.utils._pytree import tree_map\n"
            "@dataclasses.dataclass\nclass B: t: torch.Tensor\nb = B(x + 1)",
        ),
        "torch.export.register_dataclass(B)",
    ),
    "a key of a flattened tree": Change(
        returning(
            "tree_leaves(d)[0] + x",
            "from torch.utils._pytree import tree_leaves\nd = {'a': x + 1, 'b': x * 3}",
        ),
        "d['a'] = d.pop('a')",
    ),
    "a patch beneath a function's closure": Change(
        "f = nn.Sequential(nn.MaxPool1d(2))",
        "real = torch.max_pool1d; torch.max_pool1d = lambda *args: real(*args) * 3",
    ),
    "a global of a function that outlives a break": Change(
        "N = 2\ndef f(x):\n    h = lambda y: y * N\n    y = h(x)\n"
        "    torch._dynamo.graph_break()\n    return h(y)",
        "N = 3",
    ),
    "an enum that is returned": Change(
        "import enum\nE = enum.Enum('E', 'A B')\nf = lambda x: (x + 1, E.A)\n"
        "main = lambda compile: x * compile(f)(x)[1].value",
        "E = enum.Enum('E', 'B A')",
    ),
    "a global of a score_mod": Change(FLEX, "CAP = 3"),
    "the blocks of a mask": Change(FLEX, "mask = create_block_mask(near(2), 1, 1, 8, 8, DEVICE)"),
}
