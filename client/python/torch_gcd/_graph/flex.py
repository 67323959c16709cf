"""The two ops in which a graph holds flex_attention. The daemon has rules for them, so these
definitions run only where an op is left to PyTorch."""

import math
from collections.abc import Sequence

import torch

_library = torch.library.Library("gcd", "FRAGMENT")
_library.define("scores(Tensor query, Tensor key) -> Tensor")
_library.define(
    "attend(Tensor scores, Tensor value, Tensor? mask, int[] block, Tensor[] lists)"
    " -> (Tensor, Tensor, Tensor)"
)
SCORES, ATTEND = torch.ops.gcd.scores.default, torch.ops.gcd.attend.default


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _for_each_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x.repeat_interleave(heads // x.shape[1], 1)


def _scores(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    with torch.autocast(query.device.type, enabled=False):
        return _widened(query) @ _for_each_head(_widened(key), query.shape[1]).mT


def _listed(
    counts: torch.Tensor, columns: torch.Tensor, block: Sequence[int], scores: torch.Tensor
) -> torch.Tensor:
    """Whether each score lies in one of the first `counts` blocks of its row of `columns`."""
    batch, head, query, key = (torch.arange(n, device=scores.device) for n in scores.shape)
    is_counted = torch.arange(columns.shape[3], device=scores.device) < counts[..., None]
    by_key = (torch.where(is_counted, columns, -1)[..., None] == key // block[1]).any(3)
    return by_key[batch % counts.shape[0]][:, head % counts.shape[1]][:, :, query // block[0]]


def _attend(
    scores: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    block: Sequence[int],
    lists: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    scores = scores.to(torch.promote_types(value.dtype, torch.float32))
    if mask is not None:
        seen = mask & _listed(lists[0], lists[1], block, scores)
        if lists[2:]:
            seen = seen | _listed(lists[2], lists[3], block, scores)
        scores = scores.masked_fill(~seen, -math.inf)
    top = scores.detach().amax(3)
    is_blind = top == -math.inf
    scores = scores.masked_fill(is_blind[..., None], 0)
    weights = scores.softmax(3).masked_fill(is_blind[..., None], 0).to(value.dtype)
    with torch.autocast(value.device.type, enabled=False):
        output = weights @ _for_each_head(value, scores.shape[1])
    return output, scores.logsumexp(3).masked_fill(is_blind, -math.inf), top


_library.impl("scores", _scores, "CompositeImplicitAutograd")
_library.impl("attend", _attend, "CompositeImplicitAutograd")
