"""Changes to source, patches, values, the environment, modules, modes and tensors."""

from support.changes.programs import (
    BROKEN,
    NET,
    PAIR,
    SET_N,
    STEP,
    TWO,
    Change,
    attempting,
    returning,
)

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
