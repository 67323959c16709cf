"""What a change is, and the programs that several are made to.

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
SET_N = "os.environ['FACTOR'] = '3'"


def returning(expression, setup=""):
    return f"{setup}\ndef f(x):\n    return {expression}\n"


def attempting(statement, error, setup=""):
    """The program goes on if the statement fails."""
    body = f"    try:\n        {statement}\n    except {error}:\n        pass\n    return x + 1"
    return f"{setup}\ndef f(x):\n{body}\n"


def holding(attribute, methods=""):
    """The source of a class A, and of its instance `a`."""
    return f"class A:\n    def __init__(self): {attribute}\n    {methods}\na = A()\n"
