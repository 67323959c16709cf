"""gcd.h from outside, on the emulator: PyTorch only supplies the right answers."""

import ctypes
import shutil
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import pytest
import torch
import torch.nn.functional as F
from support import programs

DTYPES = {torch.int64: 6, torch.float32: 9}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int),
        ("rank", c_int),
        ("sizes", c_int64 * 12),
        ("strides", c_int64 * 12),
        ("owned", c_void_p),
    )


def describe(tensors):
    return (Tensor * len(tensors))(
        *(
            Tensor()
            if x is None
            else Tensor(x.data_ptr(), DTYPES[x.dtype], x.dim(), tuple(x.shape), x.stride())
            for x in tensors
        )
    )


LIBGCD = programs.installed_dir() / "lib/libgcd.so"


class Library:
    def __init__(self, path=LIBGCD):
        self.gcd = ctypes.CDLL(path)
        self.gcd.gcd_last_error.restype = c_char_p
        self.device = c_void_p()
        self.check(self.gcd.gcd_device_open(-1, byref(self.device)))

    def check(self, status):
        if status:
            raise RuntimeError(self.gcd.gcd_last_error().decode())

    def compile(self, text):
        graph, program = c_void_p(), c_void_p()
        self.check(self.gcd.gcd_graph_parse(text.encode(), c_size_t(len(text)), byref(graph)))
        status = self.gcd.gcd_compile(self.device, graph, byref(program))
        self.gcd.gcd_graph_free(graph)
        self.check(status)
        return program

    def take(self, output):
        if not output.dtype:
            return None
        result = torch.empty_strided(output.sizes[: output.rank], output.strides[: output.rank])
        ctypes.memmove(result.data_ptr(), output.data, result.nbytes)
        self.gcd.gcd_device_free(self.device, c_void_p(output.owned))
        return result

    def gradients(self, program, inputs, incoming):
        outputs, gradients, tape = (
            describe([None] * len(incoming)),
            describe([None] * len(inputs)),
            c_void_p(),
        )
        ins, outs = c_size_t(len(inputs)), c_size_t(len(incoming))
        self.check(
            self.gcd.gcd_forward(program, describe(inputs), ins, outputs, outs, byref(tape), None)
        )
        self.check(self.gcd.gcd_backward(tape, describe(incoming), outs, gradients, ins, None))
        return [self.take(y) for y in outputs], [self.take(g) for g in gradients]

    def run(self, program, *inputs):
        given, output = describe(inputs), Tensor()
        self.check(
            self.gcd.gcd_run(
                program, given, c_size_t(len(inputs)), byref(output), c_size_t(1), None
            )
        )
        return self.take(output)


@pytest.fixture(scope="module")
def library():
    return Library()


WITHOUT_PYTORCH = {
    "convolution(%0, %1, %2, [2, 1], [1, 2], [1, 2], false, [0, 0], 2)": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
        [(2, 4, 7, 8), (6, 2, 3, 2), (6,)],
    ),
    "convolution(%0, %1, none, [3])": (
        lambda x, w: F.conv1d(x, w, stride=3),
        [(2, 3, 20), (5, 3, 4)],
    ),
    "scaled_dot_product_attention(%0, %1, %2, none, 0.0, true, none, true)": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        [(2, 4, 12, 8), (2, 2, 12, 8), (2, 2, 12, 6)],
    ),
    "scaled_dot_product_attention(%0, %1, %1, %2, 0.0, false, 0.2)": (
        lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask, scale=0.2),
        [(3, 5, 8), (3, 11, 8), (5, 11)],
    ),
    "reshape(%0, [-1, 4])": (lambda x: x.reshape(-1, 4), [(6, 2)]),
}


@pytest.mark.parametrize("call", WITHOUT_PYTORCH)
def test_call_without_stated_types(library, call):
    function, shapes = WITHOUT_PYTORCH[call]
    text = "".join(f"%{i} = input f32{list(shape)}\n" for i, shape in enumerate(shapes))
    inputs = [torch.randn(shape) for shape in shapes]
    program = library.compile(f"{text}%y = aten.{call}\noutput %y\n")
    torch.testing.assert_close(library.run(program, *inputs), function(*inputs))


@pytest.mark.parametrize("call", WITHOUT_PYTORCH)
def test_gradients_without_pytorch(library, call):
    function, shapes = WITHOUT_PYTORCH[call]
    text = "".join(
        f"%{i} = input f32{list(shape)} requires_grad\n" for i, shape in enumerate(shapes)
    )
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = function(*inputs)
    incoming = torch.randn(expected.shape)
    _, gradients = library.gradients(
        library.compile(f"{text}%y = aten.{call}\noutput %y\n"), inputs, [incoming]
    )
    torch.testing.assert_close(
        gradients, torch.autograd.grad(expected, inputs, incoming), atol=1e-4, rtol=1e-4
    )


def short_attention(shapes, arguments):
    lines = [f"%{i} = input f32{list(shape)} requires_grad" for i, shape in enumerate(shapes)]
    lines += ["%seed = input i64[] seed"]
    lines += [f"%x{i} = aten._to_copy(%{i}, bf16)" for i in range(3)]
    lines += [f"%y = aten.scaled_dot_product_attention(%x0, %x1, %x2, {arguments})"]
    return "\n".join([*lines, "%z = aten._to_copy(%y, f32)", "output %z"])


def test_attention_drops_the_same_weights_in_backward(library):
    """With these values, the result is the matrix of weights."""
    q, k, incoming = torch.randn(3, 1, 2, 128, 128).bfloat16().float()
    inputs = [x.requires_grad_() for x in (q, k, torch.eye(128).repeat(1, 2, 1, 1))]
    program = library.compile(short_attention([q.shape] * 3, "none, 0.25, true"))
    (got,), gradients = library.gradients(program, [*inputs, torch.tensor(1)], [incoming])
    (other,), _ = library.gradients(program, [*inputs, torch.tensor(2)], [incoming])

    seen, kept = torch.ones(128, 128).tril().bool(), got != 0
    weights = (q @ k.mT / 128**0.5).where(seen, -torch.inf).softmax(3)
    expected = weights * kept / 0.75 @ inputs[2]
    for a, b in zip(
        [got, *gradients[:3]],
        [expected, *torch.autograd.grad(expected, inputs, incoming)],
        strict=True,
    ):
        torch.testing.assert_close(a, b, atol=0.02, rtol=0.02)
    block = kept[0, :, 64:, :64]
    assert kept[..., seen].float().mean() == pytest.approx(0.75, abs=0.015)
    neighbours = block.roll(1, 0), block.roll(1, 1), block.roll(1, 2), other[0, :, 64:, :64] != 0
    for neighbour in neighbours:
        assert (block & neighbour).float().mean() == pytest.approx(0.75**2, abs=0.03)


def test_gradients_that_are_absent(library):
    program = library.compile(
        """symbol n
        %x = input f32[n] requires_grad
        %c = input f32[n]
        %w = input f32[n] requires_grad
        %a = aten.mul.Tensor(%x, %c)
        %b = aten.exp(%w)
        %k = no_grad aten.neg(%w)
        output %a, %b, %k"""
    )
    _, c, w, g = inputs = torch.randn(4, 5)
    for incoming, expected in [
        ([g, None, g], [g * c, None, None]),
        ([None, g, None], [None, None, g * w.exp()]),
        ([None, None, None], [None, None, None]),
    ]:
        torch.testing.assert_close(library.gradients(program, inputs[:3], incoming)[1], expected)
    with pytest.raises(RuntimeError, match=r"a gradient .* is f32\[4\].* the graph takes f32\[5\]"):
        library.gradients(program, inputs[:3], [g[:4], None, None])


def test_one_program_serves_every_size_and_alignment(library):
    program = library.compile(
        "symbol n from 0\n%x = input f32[n, 24]\n%y = aten.softmax.int(%x, 1)\n"
        "%z = aten.sum.dim_IntList(%y, [0])\noutput %z"
    )
    for rows in (3, 0, 1, 70, 2000):
        for start in (0, 1):
            x = torch.randn(rows * 24 + 1)[start:][: rows * 24].view(rows, 24)
            torch.testing.assert_close(library.run(program, x), x.softmax(1).sum(0))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.zeros(3, 5)], r"input 0 is f32\[3, 5\]\{5, 1\}, and the graph takes f32\[3, 4\]"),
        ([torch.zeros(4, 3).t()], r"input 0 is f32\[3, 4\]\{1, 3\}"),
        ([torch.zeros(9, 4)], "input 0 makes symbol 0 9, outside its range of 1 to 8"),
        ([], "the graph has 1 inputs and 1 outputs, not 0 and 1"),
    ],
)
def test_wrong_inputs(library, inputs, message):
    program = library.compile("symbol n to 8\n%x = input f32[n, 4]\n%y = aten.neg(%x)\noutput %y")
    with pytest.raises(RuntimeError, match=message):
        library.run(program, *inputs)


def test_two_copies_of_libgcd_keep_their_kernels_apart(tmp_path):
    """A process has two if it uses both torch_gcd and the C API."""
    x = torch.randn(8)
    for op in ("neg", "abs"):
        copy = Library(shutil.copy(LIBGCD, tmp_path / f"{op}.so"))
        program = copy.compile(f"%x = input f32[8]\n%y = aten.{op}(%x)\noutput %y")
        assert torch.equal(copy.run(program, x), getattr(x, op)())
