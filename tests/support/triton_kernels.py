"""Triton kernels for the tests, and a way to run them without a GPU."""

import functools

import torch
import torch.utils._triton
import triton
import triton.language as tl
from triton.runtime import interpreter


def interpret(patch=setattr):
    """Without a GPU, hands every kernel to Triton's interpreter. TRITON_INTERPRET=1 would do that
    by making it an object of another class, which Dynamo does not know."""
    if torch.cuda.is_available():
        return
    twin, convert = functools.cache(interpreter.InterpretedFunction), interpreter._implicit_cvt

    def as_on_a_gpu(x):
        return tl.full((), x, tl.float32) if isinstance(x, float) else convert(x)

    def allow_loops(tensor, scope, original=interpreter._patch_lang_tensor):
        """Its own way to a loop's bounds fails from NumPy 2.4 on."""
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    patch(interpreter, "_implicit_cvt", as_on_a_gpu)
    patch(interpreter, "_patch_lang_tensor", allow_loops)
    patch(torch.utils._triton, "has_triton", lambda **_: True)
    patch(torch.utils._triton, "has_triton_tensor_descriptor_host_tma", lambda: True)
    patch(triton.JITFunction, "run", lambda self, *args, **kw: twin(self.fn).run(*args, **kw))
    patch(triton.JITFunction, "__call__", lambda self, *args, **kw: twin(self.fn)(*args, **kw))


@triton.jit
def rsqrt(x):
    return tl.rsqrt(x)


@triton.jit
def axpy_kernel(x, y, out, a, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, a * tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def axpy(a, x, y, out=None):
    """a * x + y, of contiguous tensors."""
    out, n = torch.empty_like(x) if out is None else out, x.numel()
    axpy_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, a, n, BLOCK=16)
    return out


@triton.jit
def add_rows_kernel(x, x_rows, x_columns, y, y_rows, y_columns, n):
    row, at = tl.program_id(0), tl.arange(0, 32)
    x += row * x_rows + at * x_columns
    y += row * y_rows + at * y_columns
    tl.store(x, tl.load(x, at < n) + 2 * tl.load(y, at < n), at < n)


def add_rows_(x, y):
    """x += 2 * y, of matrices with any strides and up to 32 columns."""
    add_rows_kernel[(x.shape[0],)](x, *x.stride(), y, *y.stride(), x.shape[1], num_warps=2)
    return x


@triton.jit
def gate_kernel(a, b, out, n):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    left = tl.load(a + at, at < n)
    tl.store(out + at, left * left * tl.load(b + at, at < n), at < n)


@triton.jit
def gate_backward_kernel(g, a, b, n):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    incoming, left, right = (
        tl.load(g + at, at < n),
        tl.load(a + at, at < n),
        tl.load(b + at, at < n),
    )
    tl.store(a + at, 2 * incoming * left * right, at < n)
    tl.store(b + at, incoming * left * left, at < n)


class Gate(torch.autograd.Function):
    """a * a * b. Backward stores the gradients over what forward has saved."""

    @staticmethod
    def forward(ctx, a, b):
        out, n = torch.empty_like(a), a.numel()
        gate_kernel[(triton.cdiv(n, 16),)](a, b, out, n)
        ctx.save_for_backward(a.view(-1), b)
        return out

    @staticmethod
    def backward(ctx, g):
        (a, b), n = ctx.saved_tensors, g.numel()
        gate_backward_kernel[(triton.cdiv(n, 16),)](g.contiguous(), a, b, n)
        return a.view(b.shape), b.detach()


class Triple(torch.autograd.Function):
    """Forward works in its operand's memory, and backward in the incoming gradient's."""

    @staticmethod
    def forward(ctx, x):
        return add_rows_(x.t(), x.t()).t()

    @staticmethod
    def backward(ctx, g):
        g = g.contiguous()
        return axpy(2, g, g, out=g)


@torch.library.triton_op("gcd_tests::axpy", mutates_args=())
def axpy_op(a: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    x, out, n = x.contiguous(), torch.empty_like(y), y.numel()
    torch.library.wrap_triton(axpy_kernel)[(triton.cdiv(n, 16),)](x, y, out, a, n, BLOCK=16)
    return out.sin()


def _save(ctx, inputs, output):
    ctx.a, *operands = inputs
    ctx.save_for_backward(*operands)


def _axpy_backward(ctx, g):
    x, y = ctx.saved_tensors
    inner = g * axpy_op(ctx.a, x, y + torch.pi / 2)
    return None, ctx.a * inner, inner


axpy_op.register_autograd(_axpy_backward, setup_context=_save)


@torch.library.triton_op("gcd_tests::double_", mutates_args=("x",))
def double_op_(x: torch.Tensor) -> None:
    n = x.numel()
    torch.library.wrap_triton(axpy_kernel)[(triton.cdiv(n, 16),)](x, x, x, 1, n, BLOCK=16)
