"""flex_attention beside a spelled-out twin, which runs in any dtype and has gradients on a CPU."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch_gcd import _daemon

from support.checks import DEVICE, Counting, compare, leaf
from support.gradients import compare_gradients, whole


@pytest.fixture(autouse=True)
def gradients_on_the_cpu(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


@pytest.fixture(params=["hopper", "warps"])
def each_kind_of_gpu(request, monkeypatch):
    """Without its pass, sm_90 gets the kernels of every other card."""
    if request.param == "warps":
        ask = _daemon._ask
        skips = (("hopper", 0),)
        monkeypatch.setattr(_daemon, "_ask", lambda text, on, _, waits: ask(text, on, skips, waits))


def operands(queries, keys, size=64, dtype=torch.bfloat16, batch=1, heads=(2, 2), value_size=None):
    shapes = (heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, value_size or size)
    return [leaf(batch, *shape, dtype=dtype) for shape in shapes]


@dataclass
class Attention:
    """The two functions must also work on indices that broadcast."""

    score_mod: object = None
    mask_mod: object = None
    block: object = 128
    scale: float | None = None
    with_log_sum: bool = False

    def block_mask(self, q, k):
        if not self.mask_mod:
            return None
        sizes = *q.shape[:3], k.shape[2]
        return flex.create_block_mask(self.mask_mod, *sizes, DEVICE, BLOCK_SIZE=self.block)

    def fused(self, block_mask):
        def function(q, k, v):
            wanted = flex.AuxRequest(lse=self.with_log_sum)
            out, more = flex.flex_attention(
                q, k, v, self.score_mod, block_mask, self.scale, True, return_aux=wanted
            )
            return (out, more.lse) if self.with_log_sum else out

        return function

    def spelled_out(self, q, k, v):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        wide = torch.promote_types(q.dtype, torch.float32)
        scale = q.shape[3] ** -0.5 if self.scale is None else self.scale
        scores = q.to(wide) @ k.to(wide).mT * scale
        index = torch.meshgrid(
            *(torch.arange(n, device=DEVICE) for n in scores.shape), indexing="ij"
        )
        seen = self.mask_mod(*index) if self.mask_mod else index[0] >= 0
        scores = scores.where(seen, scores.detach())  # a hidden score's slope may be no number
        scores = self.score_mod(scores, *index).to(wide) if self.score_mod else scores
        scores = scores.where(seen, -math.inf)
        is_blind = (scores == -math.inf).all(3, keepdim=True)
        scores = scores.masked_fill(is_blind, 0)
        out = scores.softmax(3).masked_fill(is_blind, 0).to(q.dtype) @ v
        log_sum = scores.logsumexp(3).masked_fill(is_blind[..., 0], -math.inf)
        return (out, log_sum) if self.with_log_sum else out

    def check(self, q, k, v, dynamic=False, trains=True):
        counts = Counting()
        compiled = whole(self.fused(self.block_mask(q, k)), dynamic=dynamic)
        if trains:
            compare_gradients(compiled, self.spelled_out, q, k, v, narrowest=q.dtype)
        else:
            with torch.no_grad():
                compare(compiled, self.spelled_out, q, k, v, narrowest=q.dtype, strides=False)
        assert counts["direct"] == 1 and counts["opaque_steps"] == 0
