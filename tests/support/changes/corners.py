"""Changes in the corners of Python's classes and functions."""

from support.changes.programs import GRADIENT, SET_N, STEP, Change, attempting, holding, returning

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
