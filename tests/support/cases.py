"""Functions that between them reach every lowering rule."""

import torch
import torch.nn.functional as F

from support.checks import DEVICE

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
NUMBERS = FLOATS + INTEGERS
ALL = [*NUMBERS, torch.bool]


def each(names):
    functions = [getattr(torch, name, None) or getattr(F, name) for name in names.split()]
    return lambda *args: [function(*args) for function in functions]


def nonzero(x):
    return torch.where(x == 0, 3, x)


def indices(size, *shape):
    return torch.arange(torch.Size(shape).numel(), device=DEVICE).mul(7).remainder(size).view(shape)


M, CUBE, IMAGE = (6, 24), (3, 5, 16), (2, 4, 11, 12)

# The cases that use indices() on their arguments.
INDEXED = [
    "lookups",
    "advanced_indexing",
    "losses",
    "padded_embedding",
    "scatters",
    "scattered_sums",
]

# A name: the dtypes, the function, and its arguments' shapes.
CASES = {
    "exponentials": (ALL, each("exp exp2 expm1 sinh cosh tanh sigmoid erf erfc asinh"), M),
    "trigonometry": (ALL, each("sin cos tan atan"), M),
    "partial": (
        NUMBERS,
        each("log log2 log10 log1p sqrt rsqrt reciprocal asin acos acosh atanh"),
        M,
    ),
    "signs": (NUMBERS, each("neg abs sign sgn floor ceil trunc round relu square"), M),
    "tests": (ALL, each("isnan isinf logical_not"), M),
    "activations": (FLOATS, each("gelu silu mish elu leaky_relu softplus hardtanh relu6"), M),
    "hard_activations": (FLOATS, each("hardswish hardsigmoid"), M),
    "hardshrink": (FLOATS, lambda x: (F.hardshrink(x), F.hardshrink(x, 2.0)), M),
    "activation_arguments": (
        FLOATS,
        lambda x: (
            F.gelu(x, approximate="tanh"),
            F.elu(x, 0.3),
            F.softplus(x, 2, 1),
            F.leaky_relu(x, 2),
        ),
        M,
    ),
    "binary": (ALL, each("add mul maximum minimum eq ne lt le gt ge"), M, (24,)),
    "logic": (ALL, each("logical_and logical_or logical_xor"), M, (6, 1)),
    "bits": ([*INTEGERS, torch.bool], lambda a, b: (a & b, a | b, a ^ b, ~a), M, M),
    "shifts": (INTEGERS, lambda a, b: (a << b.abs(), a >> b.abs(), a << 2, a >> 1), M, M),
    "float_binary": (NUMBERS, each("atan2 copysign"), M, M),
    "scaled": (
        NUMBERS,
        lambda a, b: (a - b, torch.add(a, b, alpha=3), torch.sub(a, b, alpha=2), 1 - a),
        M,
        M,
    ),
    "scalars": (ALL, lambda x: (x + 2, x * 1.5, x / 3, 2 / (x + 20), x > 0.5, x == 1), M),
    "division": (
        [torch.float32, torch.float64, *INTEGERS],
        lambda a, b: (
            *each("div floor_divide remainder fmod")(a, nonzero(b)),
            torch.div(a, nonzero(b), rounding_mode="trunc"),
            a // 3,
            a % 4,
        ),
        M,
        M,
    ),
    "powers": (
        FLOATS,
        lambda x: [x.abs() ** p for p in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)] + [2**x],
        M,
    ),
    "integer_powers": (INTEGERS, lambda a, b: (a**2, a**5, a ** b.abs()), M, M),
    "ternary": (
        FLOATS,
        lambda a, b, c: (a.addcmul(b, c, value=2), a.addcdiv(b, c), a.lerp(b, c), a.lerp(b, 0.7)),
        M,
        M,
        (24,),
    ),
    "clamps": (
        NUMBERS,
        lambda a, b: (a.clamp(1, 4), a.clamp(max=2), a.clamp_min(b), a.clamp_max(3)),
        M,
        M,
    ),
    "choices": (ALL, lambda a, b: (torch.where(a > b, a, b), a.masked_fill(a > b, 1)), M, (24,)),
    "casts": (ALL, lambda x: [(x * x).clamp(max=99).to(dtype) for dtype in ALL], M),
    "promotion": (
        ALL,
        lambda x: [x * x.sum().gt(0).to(dtype) + x.ne(0).to(dtype) for dtype in ALL],
        M,
    ),
    "fills": (
        ALL,
        lambda x: (
            torch.zeros_like(x),
            torch.ones_like(x),
            torch.full_like(x, 1),
            x.new_ones(3),
            x.new_zeros(2, 2),
        ),
        M,
    ),
    "factories": (
        [torch.float32],
        lambda x: (
            x + torch.arange(24, device=x.device),
            torch.arange(2, 30, 3, device=x.device),
            torch.arange(1, 0, -0.125, device=x.device),
            torch.full((2, 3), 7, device=x.device),
            torch.ones(4, dtype=torch.int8, device=x.device) + torch.zeros((), device=x.device),
        ),
        M,
    ),
    "sums": (ALL, lambda x: (x.sum(), x.sum(-1), x.sum(0), x.sum((0, 2), keepdim=True)), CUBE),
    "products": (NUMBERS, lambda x: (x.prod(1), x[0, :2].prod()), CUBE),
    "means": (FLOATS, lambda x: (x.mean(), x.mean(1), x.mean(-1, dtype=torch.float64)), CUBE),
    "extremes": (ALL, lambda x: (x.max(), x.min(), x.amax((0, 2)), x.amin(-1, keepdim=True)), CUBE),
    "positions": (
        NUMBERS,
        lambda x: (x.argmax(), x.argmin(-1), *x.max(1), *x.min(2, keepdim=True)),
        CUBE,
    ),
    "truth": (
        ALL,
        lambda x: (x.any(), x.all(), x.any(1), x.all(-1, keepdim=True), x.any((0, 2))),
        CUBE,
    ),
    "variances": (
        FLOATS,
        lambda x: (x.var(), x.std(-1), *torch.var_mean(x, 1, correction=0)),
        CUBE,
    ),
    "norms": (
        FLOATS,
        lambda x: (
            [x.norm(p, -1) for p in (1, 2, 3, 0.5, torch.inf)]
            + [x.detach().norm(0), F.normalize(x)]
        ),
        CUBE,
    ),
    "scans": (NUMBERS, lambda x: (x.cumsum(-1), x.cumsum(0), x[:, :5].cumprod(1)), (3, 70)),
    "sorts": (NUMBERS, lambda x: (*x.sort(stable=True), x.topk(2, 0).values), (3, 70)),
    "softmax": (
        FLOATS,
        lambda x: (x.softmax(-1), x.softmax(1), x.log_softmax(-1), x.logsumexp(-1)),
        CUBE,
    ),
    "layer_norm": (
        FLOATS,
        lambda x, w, b: (
            F.layer_norm(x, (16,), w, b),
            F.layer_norm(x, (5, 16)),
            F.rms_norm(x, (16,), w, 1e-6),
        ),
        CUBE,
        (16,),
        (16,),
    ),
    "group_norm": (
        FLOATS,
        lambda x, w, b: (F.group_norm(x, 2, w, b), F.group_norm(x, 4)),
        IMAGE,
        (4,),
        (4,),
    ),
    "batch_norm": (
        FLOATS,
        lambda x, m, v, w: F.batch_norm(x, m, v.abs(), w, m),
        IMAGE,
        (4,),
        (4,),
        (4,),
    ),
    "batch_norm_training": (
        FLOATS,
        lambda x, m, v: F.batch_norm(x, m, v, training=True),
        IMAGE,
        (4,),
        (4,),
    ),
    "views": (
        ALL,
        lambda x: [
            v.clone()
            for v in (
                x.permute(2, 0, 1).reshape(8, -1),
                x[1, ::2, 3:-1],
                x.flatten(1).t(),
                x[:, None, -1].expand(3, 4, 16),
            )
        ],
        CUBE,
    ),
    "pieces": (
        NUMBERS,
        lambda x: [p + 1 for p in (*x.split(2, 1), *x.chunk(2, -1), *x.unbind(), *x.split([1, 2]))],
        CUBE,
    ),
    "strided_views": (
        NUMBERS,
        lambda x: ((x + 1).diagonal() * 2, (x + 1).unfold(1, 5, 3).sum(-1)),
        M,
    ),
    "joins": (
        ALL,
        lambda a, b: (torch.cat([a, b]), torch.cat([a, b[:, :5], a], 1), torch.stack([a, b], -1)),
        M,
        M,
    ),
    "many_joins": ([torch.float32], lambda x: torch.cat([x[i % 6] * i for i in range(40)]), M),
    "rearrangements": (
        ALL,
        lambda x: (x.flip(0, 2), x.repeat(2, 1, 2, 1), x.tril(), x.triu(2)),
        CUBE,
    ),
    "pads": (NUMBERS, lambda x: (F.pad(x, (1, 2)), F.pad(x, (-3, 8, 2, -1), value=5)), CUBE),
    "lookups": (
        ALL,
        lambda x: (
            F.embedding(indices(6, 2, 5), x),
            x.index_select(1, indices(24, 9)),
            x.gather(1, indices(24, 4, 3)),
        ),
        M,
    ),
    "advanced_indexing": (
        NUMBERS,
        lambda x: (
            x[:, indices(5, 2, 2) - 3],
            x[indices(3, 4), :, indices(16, 2, 1)],
            x[:, [0, 4], [1, -1]],
        ),
        CUBE,
    ),
    "matmul": (
        FLOATS,
        lambda a, b: (a @ b, a[0] @ b, a @ b[:, 0], b[:, 1] @ b, a @ a.mT, b[:, 0] @ b[:, 1]),
        CUBE,
        (16, 7),
    ),
    "linear": (
        FLOATS,
        lambda x, w, b: (F.linear(x, w, b), F.linear(x[0, 0], w), F.linear(x[:, ::2], w, b)),
        CUBE,
        (7, 16),
        (7,),
    ),
    "addmm": (
        [torch.float32, torch.bfloat16],
        lambda a, b, c: (c.addmm(a, b), c[0].addmm(a, b), c.addmm(a, b, beta=0.5, alpha=2)),
        M,
        (24, 8),
        (6, 8),
    ),
    "outer_product": (
        FLOATS,
        lambda a, b: (a @ b, torch.einsum("bik,kj->bji", a, b)),
        (2, 5, 1),
        (1, 8),
    ),
    "convolutions": (
        [torch.float32, torch.bfloat16],
        lambda x, w, b: (
            F.conv2d(x, w, b, 2, 1),
            F.conv2d(x, w[:, :2], None, dilation=2, groups=2),
            F.conv1d(x[:, :, 0], w[:, :, 0], b),
            F.conv_transpose2d(x, w, b, stride=2),
        ),
        IMAGE,
        (4, 4, 3, 3),
        (4,),
    ),
    "max_pools": (
        FLOATS,
        lambda x: (
            F.max_pool2d(x, 3, 2, 1),
            *F.max_pool2d(x, (2, 3), dilation=2, ceil_mode=True, return_indices=True),
            F.max_pool1d(x[0], 4),
            F.max_pool2d(x, 4),
        ),
        IMAGE,
    ),
    "average_pools": (
        [torch.float32, torch.float64],
        lambda x: (
            F.avg_pool2d(x, 3, 2, 1),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool3d(x[None], 2, divisor_override=3),
            F.adaptive_avg_pool2d(x, (1, 4)),
            F.adaptive_avg_pool2d(x, 1),
        ),
        IMAGE,
    ),
    "attention": (
        [torch.float32, torch.bfloat16],
        lambda q, k, m: (
            F.scaled_dot_product_attention(q, k, k),
            F.scaled_dot_product_attention(q, k, q, is_causal=True, scale=0.3),
            F.scaled_dot_product_attention(q, k, k, attn_mask=m > -1),
            F.scaled_dot_product_attention(q, k[:, :2], k[:, 2:], enable_gqa=True),
        ),
        (2, 4, 10, 16),
        (2, 4, 10, 16),
        (10, 10),
    ),
    "losses": (
        FLOATS,
        lambda x, y, w: (
            F.cross_entropy(x, indices(24, 6)),
            F.cross_entropy(x, indices(24, 6), w.detach().abs(), ignore_index=7, reduction="sum"),
            F.cross_entropy(x, indices(24, 6), reduction="none", ignore_index=14),
            F.cross_entropy(x, indices(24, 6), label_smoothing=0.1),
            F.cross_entropy(x, y.softmax(1)),
            F.cross_entropy(x.view(2, 3, 24), indices(3, 2, 24)),
            F.nll_loss(x[0], indices(24, 2)[1]),
            F.mse_loss(x, y),
            F.mse_loss(x, y, reduction="none"),
        ),
        M,
        M,
        (24,),
    ),
    "clamps_between_tensors": (
        FLOATS,
        lambda a, b, c: (a.clamp(b, c), a.clamp_max(c)),
        M,
        M,
        (24,),
    ),
    "tensor_powers": (FLOATS, lambda a, b: (a.abs() ** b, a ** b.detach().round()), M, M),
    "padded_embedding": (
        FLOATS,
        lambda x: F.embedding(indices(6, 1, 9).expand(3, 9), x, padding_idx=2),
        M,
    ),
    "affine_batch_norm_training": (
        FLOATS,
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        IMAGE,
        (4,),
        (4,),
    ),
    "wide_pools": (
        [torch.float32, torch.float64],
        lambda x: (F.max_pool2d(x, 7, 1, 3), F.avg_pool2d(x, 6, 1), F.max_pool2d(x, 2, 3)),
        IMAGE,
    ),
    "attention_with_a_bias": (
        [torch.float32, torch.bfloat16],
        lambda q, bias: F.scaled_dot_product_attention(q, q, q, attn_mask=bias * 2),
        (2, 4, 16, 16),
        (4, 16, 16),
    ),
    "scatters": (
        ALL,
        lambda x, y: (
            x.scatter(1, indices(24, 4, 3), y[:4, :3]),
            x.scatter(1, indices(24, 4, 3), 1),
            x.index_copy(1, indices(24, 5), y[:, :5]),
            x.index_fill(0, indices(6, 3) - 2, 1),
            x.index_put((indices(6, 4), indices(24, 4) - 9), y[0, :4]),
            x.index_put((x > y,), y[0, 0].detach()),
        ),
        M,
        M,
    ),
    "scattered_sums": (
        NUMBERS,
        lambda x, y: (
            x.scatter_add(0, indices(2, 6, 24), y),
            x.index_add(0, indices(2, 6), y, alpha=2),
            x.index_put((indices(3, 5),), y[0], accumulate=True),
        ),
        M,
        M,
    ),
    "replaced_views": (
        NUMBERS,
        lambda x, y: (
            x.slice_scatter(y[:, :4], 1, 3, 11, 2),
            x.select_scatter(y[1], 0, -2),
            torch.t_copy(x),
        ),
        M,
        M,
    ),
    "rolls_and_edges": (
        FLOATS,
        lambda x: (
            x.roll(5),
            x.roll((1, -7), (0, 2)),
            F.pad(x, (3, 1, 2, 4), "reflect"),
            F.pad(x, (2, 20), "replicate"),
            F.pad(F.pad(x, (1, 2), "reflect"), (41, 44)),
        ),
        CUBE,
    ),
    "gates": (
        FLOATS,
        lambda x, w: (
            F.glu(x),
            F.prelu(x, w),
            F.threshold(x, 0.5, 2.0),
            F.logsigmoid(x),
            x.frac(),
            x.deg2rad(),
            (1 / x).nan_to_num(1, 2, 3),
        ),
        M,
        (24,),
    ),
    "robust_losses": (
        FLOATS,
        lambda x, y: (
            F.smooth_l1_loss(x, y, beta=0.5),
            F.huber_loss(x, y, "none", 2.0),
            F.binary_cross_entropy_with_logits(
                x, y.sigmoid(), y[0].detach().abs(), pos_weight=y[1].detach().abs()
            ),
        ),
        M,
        M,
    ),
    "uneven_pools": (
        [torch.float32, torch.float64],
        lambda x: (
            F.adaptive_avg_pool2d(x, (3, 4)),
            F.adaptive_avg_pool2d(x, (14, 7)),
            F.adaptive_avg_pool1d(x[0], 5),
            F.adaptive_avg_pool3d(x, (3, 1, 8)),
        ),
        IMAGE,
    ),
    "pixel_shuffles": (
        ALL,
        lambda x: (
            F.pixel_shuffle(x, 2),
            F.pixel_shuffle(x.contiguous(memory_format=torch.channels_last), 2),
            F.pixel_unshuffle(x.view(16, 9, 6), 3),  # eager gets an empty one's shape wrong
        ),
        (2, 8, 9, 6),
    ),
    "patches": (
        FLOATS,
        lambda x: (
            F.unfold(x, 3, padding=1),
            F.unfold(x[0], (2, 3), dilation=(3, 2), padding=(0, 2), stride=(2, 3)),
            F.unfold(x, 4, stride=5),
            F.fold(x.flatten(2), (12, 13), 2),
            F.fold(x[0].flatten(1), (22, 36), 2, dilation=(3, 2), padding=(1, 0), stride=(2, 3)),
        ),
        IMAGE,
    ),
    "grid_samples": (
        FLOATS,
        lambda x, grid: (
            F.grid_sample(x, grid[..., :2], align_corners=False),
            F.grid_sample(x, grid[..., 1:], padding_mode="border", align_corners=True),
            F.grid_sample(x.unflatten(1, (2, 2)), grid[:, None], align_corners=True),
            F.grid_sample(x[:, None], grid[:, None], padding_mode="border", align_corners=False),
        ),
        IMAGE,
        (2, 5, 7, 3),
    ),
    "masked_scatters": (
        ALL,
        lambda x, y: (
            x.masked_scatter(x > 0, y),
            x.masked_scatter((x[..., :1] > 0).expand_as(x), y.mT),
            x[0].masked_scatter(y[:, :1] > 0, y),
            x.clone().masked_scatter_(y[0, :, :1] > 0, y),
        ),
        CUBE,
        CUBE,
    ),
    "running_maxima": (ALL, lambda x: (*x.cummax(-1), *x.cummax(0)), (3, 70)),
    "searches": (
        NUMBERS,
        lambda x, y: (
            torch.searchsorted(x.cummax(1).values, y[:, :7].contiguous()),
            torch.searchsorted(x, y, side="right", out_int32=True),
            torch.bucketize(y, torch.arange(-3, 5, device=x.device), right=True),
            torch.isin(x, y[0]),
            torch.isin(x, x[0, :3], invert=True),
        ),
        M,
        M,
    ),
    "linspace": (
        FLOATS,
        lambda x: [
            x[0, 0] * torch.linspace(*numbers, dtype=x.dtype, device=x.device)
            for numbers in ((-1, 1, 24), (0.25, -7.5, 9), (2, 5, 1), (0, 1, x.shape[1]))
        ],
        M,
    ),
    "weight_norm": (
        FLOATS,
        # The view fails on an empty tensor, on which eager's kernel would crash.
        lambda v, g, h: (torch._weight_norm(v.view(CUBE), g, 0), torch._weight_norm(v, h, 2)),
        CUBE,
        (3, 1, 1),
        (1, 1, 16),
    ),
    "xlogy": (
        FLOATS,
        lambda x, y: (
            x.xlogy(y),
            x.xlogy(2.0),
            torch.xlogy(3, y),
            F.kl_div(y, x.abs(), reduction="sum"),
        ),
        M,
        (24,),
    ),
    "lists": (
        FLOATS,
        lambda a, b, c: (
            *torch._foreach_add([a, b], [a, b * 2], alpha=2),
            *torch._foreach_mul([a.detach(), b.detach()], c.detach()),
            *torch._foreach_div([a, b], [c, c]),
            *torch._foreach_pow(2.0, [a, b]),
            *torch._foreach_addcmul([a, b], [a, b], [a, b], [0.5, 3.0]),
            *torch._foreach_norm([a, b]),
        ),
        M,
        (5,),
        (),
    ),
}

# Where that is not the arguments' dtype. Eager's hard activations take 1/6 as a float32.
NARROWEST = {"casts": torch.bfloat16, "promotion": torch.bfloat16}
NARROWEST_IN_FLOAT64 = NARROWEST | {"hard_activations": torch.float32}
if torch.cuda.is_available():  # there eager takes a float32's root
    NARROWEST_IN_FLOAT64["weight_norm"] = torch.float32


def narrowest_of(name, dtype):
    return (NARROWEST_IN_FLOAT64 if dtype == torch.float64 else NARROWEST).get(name)
