"""Changes to what a program reaches by indirect ways."""

from support.changes.programs import GRADIENT, Change, attempting, returning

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
