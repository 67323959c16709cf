"""Programs for fresh.py, each with a change that alters its result.

A program defines `f`, which is called on the tensor `x`, or else a `main` of its own.
"""

from dataclasses import dataclass


@dataclass
class Change:
    program: str
    then: str = ""  # statements that run after the program has been imported
    first: str = ""  # and before
    edit: tuple[str, str] | None = None  # to the text of the program and of its helper
    helper: str = ""  # the module of that name
    is_saved: bool | None = True  # None if that depends on the release of PyTorch


NET = """
class Block(nn.Module):
    gain = 2.0
    def __init__(self):
        super().__init__()
        self.linear, self.act, self.shift = nn.Linear(4, 4), nn.ReLU(), 1
        self.register_buffer("offset", torch.ones(4))
    def scale(self, y, by=3):
        return y * by * self.gain
    def forward(self, x):
        y = self.scale(self.act(self.linear(x))) + self.shift + self.offset
        return y if self.training else -y
f = nn.Sequential(Block(), Block())
"""
BROKEN = """
SCALE = 2
def tail(y):
    return y * SCALE
def f(x):
    y = x + 1
    torch._dynamo.graph_break()
    return tail(y) - 1
"""
STEP = """
weight = nn.Parameter(x.clone())
optimizer = torch.optim.Adam([weight], lr=0.1)
def main(compile):
    step = compile(optimizer.step)
    for i in range(2):
        weight.grad = x * (i + 1) + i
        step()
    return weight
"""
GRADIENT = """
def main(compile):
    y = x.clone().requires_grad_()
    return torch.autograd.grad(compile(f)(y).sum(), y)
"""
TWO = """
y = x + 2
def f(a, b):
    a.add_(1)
    return a * b
def main(compile):
    return compile(f)(x, y)
"""
PAIR = """
class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        return self.b(self.a(x))
f = Pair().to(DEVICE)
def main(compile):
    compile(f)(x).sum().backward()
    return [p.grad for p in f.parameters()]
"""


def returning(expression, setup=""):
    return f"{setup}\ndef f(x):\n    return {expression}\n"


def attempting(statement, error, setup=""):
    """The program goes on if the statement fails."""
    body = f"    try:\n        {statement}\n    except {error}:\n        pass\n    return x + 1"
    return f"{setup}\ndef f(x):\n{body}\n"


EDITS = {
    "the frame": Change(returning("x * 2"), edit=("* 2", "* 3")),
    "a method": Change(NET, edit=("y * by", "y / by")),
    "a default": Change(NET, edit=("by=3", "by=4")),
    "a class's constant": Change(NET, edit=("2.0", "2.5")),
    "a constructor": Change(NET, edit=("ReLU", "Tanh")),
    "another module": Change(
        returning("helper.g(x)", "import helper"), helper="g = lambda x: x + 1", edit=("+ 1", "+ 2")
    ),
    "another module's constant": Change(
        returning("g(x)", "from helper import g"),
        helper="N = 11\ndef g(x): return x + N",
        edit=("11", "12"),
    ),
    "a nested function": Change(returning("(lambda y: y * 2)(x)"), edit=("* 2", "* 3")),
    "after a break": Change(BROKEN, edit=("- 1", "- 2")),
    "a callee after a break": Change(BROKEN, edit=("y * SCALE", "y + SCALE")),
    "a decorator": Change(
        """
        def twice(g):
            @functools.wraps(g)
            def wrapper(x): return g(x) * 2
            return wrapper
        g = twice(lambda x: x + 1)
        def f(x): return g(x)
        """,
        edit=("* 2", "* 3"),
    ),
    "an import in the frame": Change(
        "def f(x):\n    import helper\n    return x + helper.N", helper="N = 11", edit=("11", "12")
    ),
    "zero's sign": Change(returning("(x.abs() + 1) / 0.0"), edit=("0.0", "-0.0")),
    "a tensor's literal": Change(
        returning("x + torch.tensor([1.0, 2, 3, 4], device=DEVICE)"), edit=("3, 4", "3, 5")
    ),
    "a dataclass's default": Change(
        returning("x * C().n", "@dataclasses.dataclass\nclass C:\n    n: int = 11"),
        edit=("11", "12"),
    ),
    "an enum's value": Change(
        returning("x * E.A.value", "class E(enum.Enum):\n    A = 11"), edit=("11", "12")
    ),
}

PATCHES = {
    "a method": Change(NET, "Block.scale = lambda self, y: y"),
    "an instance's method": Change(NET, "f[1].scale = lambda y: y"),
    "an instance's forward": Change(NET, "f[1].forward = lambda y: y"),
    "a method's code": Change(NET, "Block.scale.__code__ = (lambda self, y, by: y).__code__"),
    "a method's defaults": Change(NET, "Block.scale.__defaults__ = (5,)"),
    "a class's constant": Change(NET, "Block.gain = 5.0"),
    "an instance's class": Change(NET, "f[0].act.__class__ = nn.Tanh"),
    "__call__": Change(NET, "Block.__call__ = lambda self, x: x"),
    "nn.Linear": Change(NET, "nn.Linear.forward = lambda self, x: x"),
    "F.relu": Change(NET, "F.relu = lambda x, inplace: x"),
    "F.linear": Change(NET, "F.linear = lambda x, w, b: x @ w"),
    "torch.relu beneath F.relu": Change(NET, "torch.relu = lambda x: x * 2"),
    "torch.relu for torch.tanh": Change(NET, "torch.relu = torch.tanh"),
    "torch.relu by an object": Change(
        NET, "torch.relu = functools.wraps(torch.relu)(functools.partial(torch.mul, other=2))"
    ),
    "a patch's global": Change(
        NET + "N = 2\ntorch.relu = lambda x: x * N", "N = 3", is_saved=False
    ),
    "a tensor's method": Change(returning("x.sin()"), "torch.Tensor.sin = torch.Tensor.cos"),
    "a tensor's operator": Change(returning("x * 2"), "torch.Tensor.__mul__ = lambda a, b: a + b"),
    "math": Change(returning("x * math.sqrt(4)"), "math.sqrt = math.exp"),
    "math.pi": Change(returning("x * math.pi"), "math.pi = 3.0"),
    "a builtin shadowed": Change(returning("x * max(2, 3)"), "max = min"),
    "a builtin shadowed elsewhere": Change(
        returning("helper.g(x)", "import helper"),
        "helper.max = min",
        helper="def g(x): return x * max(2, 3)",
    ),
    "a base class": Change(
        returning(
            "x * b.n()",
            "class A:\n    def n(self): return 2\n"
            "class B(A):\n    def n(self): return super().n() + 1\nb = B()",
        ),
        "A.n = lambda self: 5",
    ),
    "a new override": Change(
        returning("x * b.n()", "class A:\n    def n(self): return 2\nclass B(A): pass\nb = B()"),
        "B.n = lambda self: 5",
    ),
    "a property": Change(
        returning("x * a.n", "class A:\n    n = property(lambda self: 2)\na = A()"),
        "A.n = property(lambda self: 3)",
    ),
    "a new __bool__": Change(
        returning("x + 1 if a else x - 1", "class A: pass\na = A()"),
        "A.__bool__ = lambda self: False",
    ),
    "a virtual subclass": Change(
        returning("x + isinstance(a, I)", "class I(abc.ABC): pass\nclass A: pass\na = A()"),
        "I.register(A)",
    ),
    "a virtual Sequence": Change(
        returning("x + isinstance(a, collections.abc.Sequence)", "class A: pass\na = A()"),
        "collections.abc.MutableSequence.register(A)",
    ),
}

CONFIG = "config = types.SimpleNamespace(n=2, act='relu', sizes=[1, 2], more={'a': 1})"
VALUES = {
    "a global": Change(returning("x * N", "N = 2"), "N = 3"),
    "a global's type": Change(returning("x.long() * N", "N = 2"), "N = 2.0"),
    "a global after a break": Change(BROKEN, "SCALE = 3"),
    "a global function": Change(returning("g(x)", "g = torch.sin"), "g = torch.cos"),
    "a global dtype": Change(returning("x.to(D)", "D = torch.float64"), "D = torch.int32"),
    "a global module": Change(
        returning("x * m.pi", "m = math"), "m = types.ModuleType('math'); m.pi = 1"
    ),
    "a field": Change(returning("x * config.n", CONFIG), "config.n = 3"),
    "a field that names": Change(
        returning("getattr(F, config.act)(x)", CONFIG), "config.act = 'silu'"
    ),
    "a list's item": Change(returning("x * sum(config.sizes)", CONFIG), "config.sizes[1] = 5"),
    "a list's length": Change(returning("x * sum(config.sizes)", CONFIG), "config.sizes.append(5)"),
    "a new key": Change(returning("x * config.more.get('b', 2)", CONFIG), "config.more['b'] = 3"),
    "a new field": Change(returning("x * getattr(config, 'm', 2)", CONFIG), "config.m = 3"),
    "a key that was missed": Change(
        attempting("x = x * config.more['b']", "KeyError", CONFIG), "config.more['b'] = 3"
    ),
    "a field that was missed": Change(
        attempting("x = x * config.m", "AttributeError", CONFIG), "config.m = 3"
    ),
    "a module's new attribute": Change(
        returning("x + hasattr(helper, 'n')", "import helper"), "helper.n = 1"
    ),
    "the order of keys": Change(
        returning("[x * n for n in D.values()]", "D = {'a': 2, 'b': 3}"), "D = {'b': 3, 'a': 2}"
    ),
    "a set": Change(returning("x + ('a' in S)", "S = {'b'}"), "S.add('a')"),
    "a frozen dataclass": Change(
        returning("x * c.n", "@dataclasses.dataclass(frozen=True)\nclass C:\n    n: int\nc = C(2)"),
        "c = C(3)",
    ),
    "an enum's member": Change(
        returning("x + (e is E.A)", "E = enum.Enum('E', 'A B')\ne = E.A"), "e = E.B"
    ),
    "a sentinel": Change(returning("x + (a is b)", "a, b = object(), object()"), "a = b"),
    "a closure": Change("def make(n): return lambda x: x * n\nf = make(2)", "f = make(3)"),
    "a callee's closure": Change(
        returning("g(x)", "def make(n): return lambda x: x * n\ng = make(2)"), "g = make(3)"
    ),
    "a closure's function": Change(
        returning("g(x)", "def make(h): return lambda x: h(x)\ng = make(torch.sin)"),
        "g = make(torch.cos)",
    ),
    "a partial": Change(
        returning("g(x)", "g = functools.partial(torch.add, other=2)"), "g.keywords['other'] = 3"
    ),
    "a function's attribute": Change(returning("x * g.n", "def g(): pass\ng.n = 2"), "g.n = 3"),
    "a cached function's global": Change(
        returning("x * g()", "N = 2\n@functools.cache\ndef g(): return N"), "N = 3"
    ),
    "a number of NumPy": Change(
        returning("x * N", "N = np.float64(2)"), "N = np.float64(3)", is_saved=None
    ),
    "a constant by assumption": Change(
        returning("x * g()", "N = 2\n@torch.compiler.assume_constant_result\ndef g(): return N"),
        "N = 3",
        is_saved=False,
    ),
}

SET_N = "os.environ['FACTOR'] = '3'"
ENVIRONMENT = {
    "a new variable": Change(returning("x * int(os.environ.get('FACTOR', '2'))"), SET_N),
    "getenv": Change(returning("x * int(os.getenv('FACTOR', 2))"), SET_N),
    "a variable's presence": Change(returning("x + ('FACTOR' in os.environ)"), SET_N),
    "a variable's value": Change(
        returning("x * int(os.environ['FACTOR'])", "os.environ['FACTOR'] = '2'"), SET_N
    ),
    "a variable unset": Change(
        returning("x * int(os.getenv('FACTOR', 2))", SET_N), "del os.environ['FACTOR']"
    ),
    "a variable read at import": Change(
        returning("x * N", "N = int(os.getenv('FACTOR', 2))"), first=SET_N
    ),
    "the command line": Change(returning("x * len(sys.argv)"), "sys.argv.append('-v')"),
    "a new package": Change(
        returning("x + (importlib.util.find_spec('extra') is None)"),
        first="(folder / 'extra.py').touch()",
        is_saved=None,
    ),
    "an import that failed": Change(
        attempting("import extra; x = x * 2", "ImportError"),
        first="(folder / 'extra.py').touch()",
        is_saved=None,
    ),
    "a module that is now imported": Change(
        returning("x + ('helper' in sys.modules)"), "import helper"
    ),
    "a package's version": Change(
        returning("x + (helper.__version__ >= '2')", "import helper"),
        helper="__version__ = '1.11'",
        edit=("1.11", "2.0"),
    ),
    "a process group": Change(
        returning("x + torch.distributed.is_initialized()"),
        "torch.distributed.init_process_group("
        "'gloo', store=torch.distributed.HashStore(), rank=0, world_size=1)",
    ),
}

MODULES = {
    "an attribute": Change(NET, "f[1].shift = 2"),
    "eval": Change(NET, "f[1].eval()"),
    "a submodule": Change(NET, "f[0].act = nn.Sigmoid()"),
    "a new layer": Change(NET, "f.append(nn.Tanh())"),
    "no bias": Change(NET, "f[1].linear.bias = None"),
    "frozen weights": Change(NET, "f.requires_grad_(False)"),
    "a buffer's values": Change(NET, "f[1].offset += 1"),
    "a forward hook": Change(NET, "f[0].act.register_forward_hook(lambda m, i, y: y * 2)"),
    "a pre-hook": Change(NET, "f[1].register_forward_pre_hook(lambda m, i: i[0] * 2)"),
    "a hook replaced": Change(
        NET + "handle = f[0].register_forward_hook(lambda m, i, y: y * 2)",
        "handle.remove(); f[0].register_forward_hook(lambda m, i, y: y * 3)",
    ),
    "a hook removed": Change(
        NET + "handle = f[0].register_forward_hook(lambda m, i, y: y * 2)", "handle.remove()"
    ),
    "a global hook": Change(
        NET,
        "nn.modules.module.register_module_forward_hook("
        "lambda m, i, y: y * 2 if type(m) is nn.ReLU else y)",
    ),
    "a backward hook": Change(PAIR, "f.b.register_full_backward_hook(lambda m, i, o: (i[0] * 2,))"),
    "a parametrization": Change(
        NET, "nn.utils.parametrize.register_parametrization(f[1].linear, 'weight', nn.Tanh())"
    ),
    "weights tied": Change(PAIR, "f.b.weight = f.a.weight"),
    "weights untied": Change(
        PAIR + "f.b.weight = f.a.weight", "f.b.weight = nn.Parameter(f.a.weight * 2)"
    ),
    "a layer shared": Change(PAIR, "f.b = f.a"),
    "one weight frozen": Change(PAIR, "f.a.weight.requires_grad = False"),
    "an optimizer's rate": Change(STEP, "optimizer.param_groups[0]['lr'] = 0.2"),
    "an optimizer's flag": Change(STEP, "optimizer.param_groups[0]['maximize'] = True"),
    "another optimizer": Change(
        STEP, "optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=1)"
    ),
}

MODES = {
    "no_grad": Change(NET, "torch.set_grad_enabled(False)"),
    "inference": Change(NET, "mode = torch.inference_mode(); mode.__enter__()"),
    "autocast": Change(returning("x @ x"), "torch.autocast(DEVICE, torch.bfloat16).__enter__()"),
    "autocast's dtype": Change(
        returning("x @ x", "torch.autocast(DEVICE, torch.bfloat16).__enter__()"),
        "torch.set_autocast_dtype(DEVICE, torch.float16)",
    ),
    "the default dtype": Change(
        returning("x.long() / 2"), "torch.set_default_dtype(torch.float64)"
    ),
    "determinism": Change(
        returning("x + torch.are_deterministic_algorithms_enabled()"),
        "torch.use_deterministic_algorithms(True)",
    ),
    "a flag of cuDNN": Change(
        returning("x + torch.backends.cudnn.benchmark"),
        "torch.backends.cudnn.benchmark = True",
        is_saved=None,
    ),
    "a flag of attention": Change(
        returning("x + torch.backends.mha.get_fastpath_enabled()"),
        "torch.backends.mha.set_fastpath_enabled(False)",
    ),
    "a function mode": Change(
        returning("x.sin()"),
        """
        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, g, kinds, args=(), kwargs=None):
                return args[0].cos() if g is torch.Tensor.sin else g(*args, **kwargs or {})
        Mode().__enter__()
        """,
    ),
}

TENSORS = {
    "a size": Change(returning("x * x.size(0)"), "x = x[:3]"),
    "a rank": Change(returning("x * x.dim()"), "x = x[None]"),
    "a dtype": Change(returning("x * 2"), "x = x.double()"),
    "strides": Change(returning("x.reshape(-1) * 2"), "x = x.t()"),
    "an offset": Change(
        returning("x + x.storage_offset()"), "x = torch.cat([x, x])[4:]", is_saved=None
    ),
    "requires_grad": Change(returning("x * 2"), "x.requires_grad_()"),
    "is_leaf": Change(returning("x + x.is_leaf", "x.requires_grad_()"), "x = x * 1", is_saved=None),
    "a Parameter": Change(
        returning("x + isinstance(x, nn.Parameter)", "x.requires_grad_()"), "x = nn.Parameter(x)"
    ),
    "an attribute": Change(returning("x * getattr(x, 'n', 2)"), "x.n = 3"),
    "a gradient": Change(returning("x + (x.grad is None)"), "x.grad = x.clone()"),
    "one tensor twice": Change(TWO, "y = x"),
    "a branch on a symbol": Change(
        returning("x * 2 if x.size(0) > 3 else x * 3", "torch._dynamo.maybe_mark_dynamic(x, 0)"),
        "x = x[:3].clone(); torch._dynamo.maybe_mark_dynamic(x, 0)",
    ),
    "a subclass": Change(
        returning("x.sin()"),
        """
        class Sub(torch.Tensor):
            @classmethod
            def __torch_function__(cls, g, kinds, args=(), kwargs=None):
                g = torch.Tensor.cos if g is torch.Tensor.sin else g
                return super().__torch_function__(g, kinds, args, kwargs or {})
        x = x.as_subclass(Sub)
        """,
    ),
}

# Each of these reaches its value by a way that Dynamo treats apart.
BYWAYS = {
    "a pattern": Change(
        returning("x + bool(P.match('ab'))", "P = re.compile('a')"), "P = re.compile('b')"
    ),
    "a bound method of a string": Change(
        returning("x * g('a')", "g = 'aa'.count"), "g = 'aaa'.count"
    ),
    "a bound method of a dict": Change(
        returning("x * g('a')", "D = {'a': 2}\ng = D.get"), "D['a'] = 3", is_saved=None
    ),
    "a bound method's owner": Change(
        returning("x * g()", "class A:\n    n = 2\n    def m(self): return self.n\ng = A().m"),
        "g.__self__.n = 3",
    ),
    "a namedtuple's default": Change(
        returning("x * T().n", "T = collections.namedtuple('T', 'n', defaults=[11])"),
        edit=("11", "12"),
        is_saved=None,
    ),
    "a namedtuple's fields": Change(
        returning("x * t.a", "t = collections.namedtuple('T', 'a b')(2, 3)"), edit=("a b", "b a")
    ),
    "an itemgetter": Change(
        returning("g(x) + 1", "g = operator.itemgetter(0)"),
        "g = operator.itemgetter(1)",
        is_saved=None,
    ),
    "a defaultdict's factory": Change(
        returning("x * D['a']", "D = collections.defaultdict(lambda: 2)"),
        "D.default_factory = lambda: 3",
        is_saved=None,
    ),
    "a slot": Change(
        returning("x * getattr(a, 'n', 2)", "class A:\n    __slots__ = ('n',)\na = A()"), "a.n = 3"
    ),
    "a thread's local": Change(
        returning("x * getattr(t, 'n', 2)", "t = threading.local()"), "t.n = 3"
    ),
    "a module's __getattr__": Change(
        returning("x * helper.n", "import helper"),
        "helper.N = 3",
        helper="N = 2\ndef __getattr__(name): return N if name == 'n' else getattr(0, name)",
    ),
    "a metaclass's __instancecheck__": Change(
        returning(
            "x + isinstance(c, A)",
            "B = True\nclass M(type):\n    def __instancecheck__(c, o): return B\n"
            "class A(metaclass=M): pass\nclass C: pass\nc = C()",
        ),
        "B = False",
        is_saved=None,
    ),
    "a metaclass's property": Change(
        returning(
            "x * A.n",
            "N = 2\nclass M(type):\n    n = property(lambda c: N)\nclass A(metaclass=M): pass",
        ),
        "N = 3",
        is_saved=None,
    ),
    "an enum's _missing_": Change(
        returning(
            "x * E(9).value",
            "N = 2\nclass E(enum.Enum):\n    A, B = 2, 3\n"
            "    _missing_ = classmethod(lambda c, v: c(N))",
        ),
        "N = 3",
        is_saved=None,
    ),
    "an enum's property": Change(
        returning(
            "x * E.A.n", "N = 2\nclass E(enum.Enum):\n    A = 1\n    n = property(lambda e: N)"
        ),
        "N = 3",
        is_saved=None,
    ),
    "__repr__": Change(
        returning(
            "x * len(f'{a!r}')", "S = 'ab'\nclass A:\n    def __repr__(self): return S\na = A()"
        ),
        "S = 'abc'",
        is_saved=None,
    ),
    "a class's docstring": Change(
        returning("x * len(A.__doc__)", "class A: 'ab'"), "A.__doc__ = 'abc'"
    ),
    "a signature": Change(
        returning("x * len(inspect.signature(g).parameters)", "def g(a): pass"), "def g(a, b): pass"
    ),
    "a function's annotations": Change(
        returning("x + (g.__annotations__['a'] is int)", "def g(a: int): pass"),
        edit=("a: int", "a: str"),
        is_saved=None,
    ),
    "a dataclass's new field": Change(
        returning(
            "x * len(dataclasses.fields(c))",
            "@dataclasses.dataclass\nclass C:\n    a: int = 1\nc = C()",
        ),
        edit=("int = 1", "int = 1; b: int = 2"),
    ),
    "a subclass's birth": Change(
        returning("x + len(A.__subclasses__())", "class A: pass"), "class B(A): pass", is_saved=None
    ),
    "a registered pytree": Change(
        returning("x * len(torch.utils._pytree.tree_leaves(a))", "class A: pass\na = A()"),
        "torch.utils._pytree.register_pytree_node(A, lambda a: ([1, 2], None), lambda *_: A())",
        is_saved=None,
    ),
    "a singledispatch": Change(
        returning("x * g(1)", "g = functools.singledispatch(lambda n: 2)"),
        "g.register(int, lambda n: 3)",
        is_saved=None,
    ),
    "a logger's level": Change(
        returning("x + L.isEnabledFor(10)", "L = logging.getLogger('own')"),
        "L.setLevel(10)",
        is_saved=None,
    ),
    "a context variable": Change(
        returning("x * V.get()", "import contextvars\nV = contextvars.ContextVar('V', default=2)"),
        "V.set(3)",
        is_saved=None,
    ),
    "an array of NumPy": Change(
        returning("x + torch.from_numpy(A).to(DEVICE)", "A = np.ones(4, 'f')"),
        "A[1] = 3",
        is_saved=None,
    ),
    "a random number": Change(
        returning("x * random.random()", "random.seed(0)"), "random.seed(1)", is_saved=None
    ),
    "a weak reference": Change(
        returning("x + (r() is None)", "class A: pass\na = A()\nr = weakref.ref(a)"), "del a"
    ),
    "globals()": Change(returning("x * globals().get('N', 2)"), "N = 3", is_saved=None),
    "a new builtin": Change(attempting("x = x * N", "NameError"), "builtins.N = 3", is_saved=None),
    "a function made by exec": Change(
        returning("S['g'](x)", "S = {'N': 2}\nexec('def g(x): return x * N', S)"), "S['N'] = 3"
    ),
    "a function with another's globals": Change(
        returning("g(x)", "N = 2\ng = types.FunctionType((lambda x: x * N).__code__, globals())"),
        "N = 3",
    ),
    "an allowed function": Change(
        returning(
            "g(x)",
            "N = 2\n@torch.compiler.allow_in_graph\n"
            "@functools.wraps(F.relu)\ndef g(x): return x * N",
        ),
        "N = 3",
        is_saved=False,
    ),
    "a custom op's definition": Change(
        returning(
            "torch.ops.own.g(x)",
            "N = 2\nL = torch.library.Library('own', 'DEF')\nL.define('g(Tensor x) -> Tensor')\n"
            "L.impl('g', lambda x: x * N, 'CompositeImplicitAutograd')",
        ),
        "N = 3",
        is_saved=False,
    ),
    "an autograd.Function's forward": Change(
        returning(
            "G.apply(x)",
            "class G(torch.autograd.Function):\n    forward = staticmethod(lambda c, x: x * 2)",
        ),
        edit=("* 2", "* 3"),
    ),
    "an autograd.Function's backward": Change(
        returning(
            "G.apply(x)",
            "class G(torch.autograd.Function):\n    forward = staticmethod(lambda c, x: x + 1)\n"
            "    backward = staticmethod(lambda c, g: g * 2)",
        )
        + GRADIENT,
        edit=("* 2", "* 3"),
    ),
    "a traced GraphModule": Change(
        returning("g(x)", "g = torch.fx.symbolic_trace(lambda x: x * 2)"),
        edit=("* 2", "* 3"),
        is_saved=None,
    ),
    "a scripted function": Change(
        returning(
            "g(x)", "@getattr(torch.jit, 'script', lambda g: g)\ndef g(x):\n    return x * 2"
        ),
        edit=("* 2", "* 3"),
        is_saved=None,
    ),
    "a lazy module": Change(
        "class N(nn.Sequential):\n    def forward(self, x): return self[0](x)\n"
        "f = N(nn.LazyBatchNorm1d())",
        "f[0].eps = 1.0",
        is_saved=None,
    ),
    "the number of threads": Change(
        returning("x * torch.get_num_threads()"), "torch.set_num_threads(2)", is_saved=None
    ),
    "the seed": Change(
        returning("x + torch.initial_seed()"), "torch.manual_seed(1)", is_saved=None
    ),
}


def holding(attribute, methods=""):
    """The source of a class A, and of its instance `a`."""
    return f"class A:\n    def __init__(self): {attribute}\n    {methods}\na = A()\n"


CORNERS = {
    "a class attribute that an enum's property reads through an instance": Change(
        returning(
            "x * E.A.n",
            "class C:\n    k = 2\n    def get(self): return self.k\nc = C()\n"
            "class E(enum.Enum):\n    A = 1\n    n = property(lambda e: c.get())",
        ),
        "C.k = 3",
    ),
    "a flag": Change(
        returning("x * (3 if e & E.B else 2)", "E = enum.Flag('E', 'A B')\ne = E.A"), "e = E.B"
    ),
    "a decorator of the grad mode": Change(
        returning("g(x) + x", "@torch.enable_grad()\ndef g(x): return x * 2") + GRADIENT,
        edit=("enable_grad", "no_grad"),
    ),
    "a decorator's argument": Change(
        returning("g(x) + x", "@torch.inference_mode(False)\ndef g(x): return x * 2") + GRADIENT,
        edit=("False", "True"),
        is_saved=None,
    ),
    "an enum member's attribute": Change(
        returning("x * E.A.n", "E = enum.Enum('E', 'A')\nE.A.n = 2"), "E.A.n = 3", is_saved=None
    ),
    "a string's subclass": Change(
        returning("x * len(s)", "class S(str): pass\ns = S('ab')"), "s = S('abc')", is_saved=None
    ),
    "an integer's subclass": Change(
        returning("x * int(n)", "class N(int): pass\nn = N(2)"), "n = N(3)", is_saved=None
    ),
    "a dict's subclass": Change(
        returning("x * d.n", "class D(dict):\n    __getattr__ = dict.get\nd = D(n=2)"),
        "d['n'] = 3",
        is_saved=None,
    ),
    "an OrderedDict's order": Change(
        returning("[x * n for n in D.values()]", "D = collections.OrderedDict(a=2, b=3)"),
        "D.move_to_end('a')",
    ),
    "a deque": Change(returning("x * D[-1]", "D = collections.deque([1, 2])"), "D.rotate()"),
    "a class's table": Change(
        returning("x * A().T['a']['b'][0]", "class A:\n    T = {'a': {'b': [2]}}"),
        "A.T['a']['b'][0] = 3",
    ),
    "an object in a class": Change(
        returning("x * B().a.n", holding("self.n = 2") + "class B:\n    a = a"), "a.n = 3"
    ),
    "an object as a default": Change(
        returning("x * g()", holding("self.n = 2") + "def g(a=a): return a.n"), "a.n = 3"
    ),
    "a keyword's default": Change(
        returning("x * g()", "def g(*, n=2): return n"), "g.__kwdefaults__['n'] = 3"
    ),
    "an object in a method's closure": Change(
        returning(
            "x * B().m()",
            holding("self.n = 2")
            + "def make(a):\n    return lambda self: a.n\nclass B:\n    m = make(a)",
        ),
        "a.n = 3",
    ),
    "a descriptor's state": Change(
        returning(
            "x * B().a",
            holding("self.n = 2", "def __get__(self, *_): return self.n") + "class B:\n    a = a",
        ),
        "a.n = 3",
        is_saved=None,
    ),
    "a cached property": Change(
        returning("x * a.m", holding("self.n = 2", "m = functools.cached_property(lambda s: s.n)")),
        "a.n = 3",
        is_saved=None,
    ),
    "an object in a format": Change(
        returning(
            "x * len('%s' % a)", holding("self.s = 'ab'", "def __str__(self): return self.s")
        ),
        "a.s = 'abc'",
        is_saved=None,
    ),
    "an object in an f-string": Change(
        returning("x * len(f'{a}')", holding("self.s = 'ab'", "def __repr__(self): return self.s")),
        "a.s = 'abc'",
        is_saved=None,
    ),
    "str() by way of __repr__": Change(
        returning("x * len(str(a))", holding("self.s = 'ab'", "def __repr__(self): return self.s")),
        "a.s = 'abc'",
        is_saved=None,
    ),
    "the text of a module": Change(
        returning("x + ('tanh' in str(act))", "act = nn.GELU()"),
        "act.approximate = 'tanh'",
        is_saved=None,
    ),
    "a number added to a function": Change(
        returning("x * getattr(g, 'k', 2)", "def g(): pass"), "g.k = 3"
    ),
    "a patch two calls down": Change(
        returning("nn.functional.normalize(x, dim=0)"),
        "torch.linalg.vector_norm = lambda x, *_, **__: x.sum()",
    ),
    "a patch to a loss's helper": Change(
        returning("nn.functional.mse_loss(x, x * 0)"), "nn._reduction.get_enum = lambda _: 2"
    ),
    "a key's __eq__": Change(
        returning(
            "x + (a in {1: 2})",
            holding("self.n = 1", "__hash__ = lambda s: 1; __eq__ = lambda s, o: s.n == o"),
        ),
        "a.n = 2",
        is_saved=None,
    ),
    "a path": Change(
        returning("x + (P.suffix == '.a')", "import pathlib\nP = pathlib.Path('f.a')"),
        "P = pathlib.Path('f.b')",
        is_saved=None,
    ),
    "a file": Change(
        returning("x + os.path.exists(sys.path[0] + '/flag')"),
        first="(folder / 'flag').touch()",
        is_saved=None,
    ),
    "a copy of the environment": Change(
        returning("x + any(name == 'FACTOR' for name in os.environ)"), SET_N, is_saved=None
    ),
    "the environment replaced": Change(
        returning("x * int(os.getenv('FACTOR', 2))"), "os.environ = {'FACTOR': '3'}"
    ),
    "a variable of a computed name": Change(
        returning("x * int(os.environ.get('factor'.upper(), 2))"), SET_N
    ),
    "a module replaced": Change(
        "def f(x):\n    from helper import N\n    return x * N",
        "sys.modules['helper'] = types.ModuleType('helper'); sys.modules['helper'].N = 3",
        helper="N = 2",
    ),
    "an attribute missed in a module": Change(
        attempting("x = x * helper.N", "AttributeError", "import helper"), "helper.N = 3"
    ),
    "an attribute missed in a class": Change(
        attempting("x = x * A.n", "AttributeError", "class A: pass"), "A.n = 3", is_saved=None
    ),
    "an index that was missed": Change(
        attempting("x = x * L[1]", "IndexError", "L = [2]"), "L.append(3)"
    ),
    "an attribute that torch lacked": Change(returning("x + hasattr(torch, 'n')"), "torch.n = 1"),
    "PyTorch's version": Change(
        returning("x + (torch.__version__ >= '9')"),
        "torch.__version__ = type(torch.__version__)('9.1')",
        is_saved=None,
    ),
    "a helper beneath F.softmax": Change(
        returning("F.softmax(x)"), "F._get_softmax_dim = lambda *_: 0"
    ),
    "a default beneath F.normalize": Change(
        returning("F.normalize(x)"), "F.normalize.__defaults__ = (1.0, 1, 1e-12, None)"
    ),
    "_VF beneath F.dropout": Change(
        returning("F.dropout(x, 0.5) * 0"), "torch._VF.dropout = lambda x, *_: x.double()"
    ),
    "_nn beneath F.silu": Change(returning("F.silu(x)"), "torch._C._nn.silu = torch._C._nn.gelu"),
    "an op redefined": Change(
        returning("x.square()"),
        "L = torch.library.Library('aten', 'IMPL')\n"
        "L.impl('square', lambda x: x * 2, 'CompositeImplicitAutograd')",
    ),
    "a tensor's property": Change(
        returning("x.own + 1", "torch.Tensor.own = property(lambda x: x.t())"),
        "torch.Tensor.own = property(lambda x: x)",
        is_saved=None,
    ),
    "a tensor's new method": Change(
        returning("x.g()", "N = 2\ntorch.Tensor.g = lambda x: x * N"), "N = 3", is_saved=None
    ),
    "a context manager": Change(
        """
        N = 2
        @contextlib.contextmanager
        def scope(): yield N
        def f(x):
            with scope() as n: return x * n
        """,
        "N = 3",
    ),
    "a loop that no longer breaks": Change(
        "def g(y): print(); return y\ndef f(x):\n    for _ in range(2): x = g(x) + 1\n    return x",
        "g = torch.sin",
    ),
    "a global that is written": Change(
        "N = 2\ndef f(x):\n    global N\n    N += 1\n    return x * N", "N = 5"
    ),
    "two lists that are one": Change(
        "A, B = [1], [1]\ndef f(x):\n    A.append(2)\n    return x * len(B)", "B = A"
    ),
    "two objects that are one": Change(
        holding("self.n = 2") + "b = A()\ndef f(x):\n    a.n = 5\n    return x * b.n", "b = a"
    ),
    "an optimizer's hook": Change(
        STEP, "optimizer.register_step_post_hook(lambda *_: weight.detach().mul_(2))"
    ),
    "an optimizer's loaded state": Change(STEP, "weight.grad = x * x; optimizer.step()"),
    "an optimizer's patched state": Change(
        STEP, "torch.zeros_like = lambda x, **_: torch.ones_like(x)", is_saved=None
    ),
}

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
}

CHANGES = {
    "machinery": MACHINERY,
    "corner": CORNERS,
    "byway": BYWAYS,
    "edit": EDITS,
    "patch": PATCHES,
    "value": VALUES,
    "environment": ENVIRONMENT,
    "module": MODULES,
    "mode": MODES,
    "tensor": TENSORS,
}
