"""flex_attention in terms of ops. Its bodies take one score each, and are mapped over them all."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_gcd._graph.flex import ATTEND, SCORES
from torch_gcd._private.dynamo import FLEX_ATTENTION

_NO_BLOCKS = 1 << 30  # the size of the one block of a call that has no BlockMask


class _IndexingByTensors(TorchFunctionMode):
    """In a body `x[i]` is a gather. PyTorch would ask a lone index for its value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__getitem__:
            return func(*args, **kwargs or {})
        given = args[1] if isinstance(args[1], tuple | list) else [args[1]]
        if not all(isinstance(i, torch.Tensor) or type(i) is int for i in given):
            return func(*args)
        device = args[0].device
        indices = [i if torch.is_tensor(i) else torch.full((), i, device=device) for i in given]
        return torch.ops.aten.index.Tensor(args[0], indices)


def _over_scores(body: Callable[..., Any], scores: int, captured: int) -> Callable[..., Any]:
    """The body takes that many scores, four indices, and what it has captured."""
    for dim in reversed(range(4)):
        indices = [0 if d == dim else None for d in range(4)]
        body = torch.vmap(body, (*[0] * scores, *indices, *[None] * captured))
    return body


def _cast_for_autocast(x: torch.Tensor) -> torch.Tensor:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


def _laid_out_like(output: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    order = [*sorted(range(3), key=query.stride, reverse=True), 3]
    if order == sorted(order):
        return output
    return output.permute(order).contiguous().permute([order.index(d) for d in range(4)])


def attend_flexibly(*args: Any) -> Any:
    """It takes the arguments of PyTorch's higher-order op."""
    *operands, score_mod, block_mask, scale, _, for_scores, for_mask = args
    query, key, value = map(_cast_for_autocast, operands)
    lists = [x for x in block_mask[2:6] if x is not None]
    block = [int(size) for size in block_mask[-3:-1]]
    scores = SCORES(query, key) * scale
    indices = [torch.arange(size, device=query.device) for size in scores.shape]
    with _IndexingByTensors():
        scores = _over_scores(score_mod, 1, len(for_scores))(scores, *indices, *for_scores)
        mask = _over_scores(block_mask[-1], 0, len(for_mask))(*indices, *for_mask)
    if block == [_NO_BLOCKS, _NO_BLOCKS] and block_mask[:2] == (1, 1):
        mask, block, lists = None, [], []
    scores = scores.to(torch.promote_types(query.dtype, torch.float32))
    output, log_sum, top = ATTEND(scores, value, mask, block, lists)
    log_sum, top = (x / math.log(2) for x in (log_sum, top.detach()))
    return _laid_out_like(output, query), log_sum, top


def spell_out_flex(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """For where PyTorch runs the graph. Its own op would ignore a BlockMask's lists of blocks."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            nodes = [node for node in part.graph.nodes if node.target is FLEX_ATTENTION]
            for node in nodes:
                with part.graph.inserting_before(node):
                    spelled = part.graph.call_function(attend_flexibly, node.args)
                spelled.meta = node.meta
                node.replace_all_uses_with(spelled)
                part.graph.erase_node(node)
            if nodes:
                part.recompile()
    return module
