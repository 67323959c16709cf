"""flex_attention with the usual masks, beside Inductor's and beside cuDNN."""

from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from children import Child, call_together
from patterns import kernel_us, leaf, results_of
from support import oracle
from support.checks import copies
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

TOKENS, HEADS, LENGTHS, SIZES = 16384, 16, (1024, 4096, 16384), (64, 128)
COMPILERS = {
    "gcd": {"backend": "gcd", "options": {"cudagraphs": False}},
    "default": {},
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},
}


def causal(b, h, q, k):
    return q >= k


def documents(length):
    """Eight of them, of uneven lengths."""
    starts = torch.randperm(length, generator=torch.Generator().manual_seed(0))[:7]
    numbers = (torch.arange(length)[:, None] >= starts).sum(1).cuda()
    return lambda b, h, q, k: (q >= k) & (numbers[q] == numbers[k]), None


def alibi(length):
    slopes = torch.exp2(-8 * torch.arange(1, HEADS + 1, device="cuda") / HEADS)
    return causal, lambda score, b, h, q, k: score + slopes[h] * (k - q)


# Each takes the length, and gives mask_mod and score_mod.
VARIANTS = {
    "causal": lambda length: (causal, None),
    "window": lambda length: (lambda b, h, q, k: (q >= k) & (q - k < 512), None),
    "documents": documents,
    "prefix": lambda length: (lambda b, h, q, k: (q >= k) | (k < length // 4), None),
    "ALiBi": alibi,
    "tanh cap": lambda length: (causal, lambda score, *_: 30 * torch.tanh(score / 30)),
}


class Case:
    def __init__(self, variant, size, length):
        self.variant, (self.mask_mod, self.score_mod) = variant, VARIANTS[variant](length)
        self.inputs = [leaf(TOKENS // length, HEADS, length, size) for _ in range(3)]
        self.incoming, self.places = torch.randn_like(self.inputs[0]), torch.arange(length).cuda()

    def modified(self, scores, heads):
        index = 0, torch.arange(heads).cuda()[:, None, None], self.places[:, None], self.places
        scores = self.score_mod(scores, *index) if self.score_mod else scores
        return scores.where(self.mask_mod(*index), -torch.inf)

    def by_cudnn(self):
        """It takes anything but a causal mask as a dense bias."""
        zero = torch.zeros((), dtype=torch.bfloat16, device="cuda")
        bias = None if self.variant == "causal" else self.modified(zero, HEADS).bfloat16()
        attend = partial(F.scaled_dot_product_attention, is_causal=bias is None)
        bias = bias if bias is None else bias.expand(1, HEADS, -1, -1)
        return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(partial(attend, attn_mask=bias))

    def compiled(self, side):
        mask = create_block_mask(self.mask_mod, None, None, *[len(self.places)] * 2)
        flex = torch.compile(flex_attention, dynamic=False, **COMPILERS[side])
        return partial(flex, score_mod=self.score_mod, block_mask=mask)

    def times(self, attend):
        y = attend(*self.inputs)
        forward = kernel_us(lambda: attend(*self.inputs))
        backward = partial(torch.autograd.grad, y, self.inputs, self.incoming, retain_graph=True)
        return {"forward": forward, "backward": kernel_us(backward)}

    def spelled_out(self, q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = q.to(wide) @ k.to(wide).mT / q.shape[3] ** 0.5
        return self.modified(scores, 1).softmax(3).to(v.dtype) @ v

    def agrees(self, attend):
        """In the first head."""
        got = [x[:1, :1] for x in results_of(attend, self.inputs, self.incoming)]
        first = [x.detach()[:1, :1].clone().requires_grad_() for x in self.inputs]
        eager, exact = (
            results_of(self.spelled_out, copies(first, widen), self.incoming[:1, :1])
            for widen in (False, True)
        )
        return all(oracle.share_of_limit(*row) <= 1 for row in zip(got, eager, exact, strict=True))


class Side:
    """One side of one variant and size of head, at every length."""

    def __init__(self, variant, size, side):
        torch._inductor.config.compile_threads = 1
        torch._functorch.config.donated_buffer = False  # backward is run many times
        self.side, self.cases = side, [Case(variant, size, length) for length in LENGTHS]

    def start(self):
        self.functions = [] if self.side == "cudnn" else [c.compiled(self.side) for c in self.cases]
        for case, attend in zip(self.cases, self.functions, strict=False):
            results_of(attend, case.inputs, case.incoming)
        torch.cuda.empty_cache()
        return {}

    def steps(self):
        results = {}
        for i, (length, case) in enumerate(zip(LENGTHS, self.cases, strict=True)):
            attend = self.functions[i] if self.functions else case.by_cudnn()
            results[length] = case.times(attend)
            if self.side == "gcd":
                results[length]["agrees"] = case.agrees(attend)
        return results


def measure_attention(results, settings, options):
    """Fills in microseconds of kernel time, by case and side."""
    sides = [side for side in options.sides if side in COMPILERS]
    jobs = [*product(VARIANTS, SIZES, sides)]
    jobs += product(VARIANTS.keys() - {"tanh cap"}, SIZES, ["cudnn"])
    for first in range(0, len(jobs), options.jobs):
        group = {job: Child(settings, partial(Side, *job)) for job in jobs[first:][: options.jobs]}
        call_together(group.values(), "start", options.limit)
        for (variant, size, side), child in group.items():
            child.call("steps", options.limit)
            child.close()
            for length in LENGTHS:
                found = child.result.get(length, child.result)
                results.setdefault(f"{variant}, {size}, {length}", {})[side] = found
        yield
