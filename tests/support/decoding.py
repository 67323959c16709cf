"""The parts of a decoder, written as its users write them."""

import torch
import torch.nn.functional as F

from support.checks import rand


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotate_halves(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def rotate_neighbours(x, cos, sin):
    even, odd, half = x[..., ::2], x[..., 1::2], x.shape[-1] // 2
    cos, sin = cos[..., :half], sin[..., :half]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def repeat_heads(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def layer_inputs(batch, tokens, length, width=128, heads=4, shared=2, dtype=torch.bfloat16):
    size = width // heads
    shapes = {"q": width, "k": shared * size, "v": shared * size, "o": width}
    weights = {name: rand(rows, width, dtype=dtype) / 8 for name, rows in shapes.items()}
    weights |= {name: rand(2 * width, width, dtype=dtype) / 8 for name in ("gate", "up")}
    weights |= {"down": rand(width, 2 * width, dtype=dtype) / 8, "norm": rand(width, dtype=dtype)}
    caches = [rand(batch, shared, length, size, dtype=dtype) for _ in range(2)]
    angles = [rand(tokens, size, dtype=dtype) for _ in range(2)]
    filled = torch.tensor(length // 3, device=caches[0].device)
    return rand(batch, tokens, width, dtype=dtype), weights, *caches, filled, *angles


def layer(x, w, keys, values, filled, cos, sin, rotate=rotate_halves):
    def heads(name):
        return F.linear(normed, w[name]).unflatten(-1, (-1, keys.shape[-1])).transpose(1, 2)

    normed = rms_norm(x, w["norm"])
    q, k, v = rotate(heads("q"), cos, sin), rotate(heads("k"), cos, sin), heads("v")
    places = filled + torch.arange(x.shape[1], device=x.device)
    keys.index_copy_(2, places, k)
    values.index_copy_(2, places, v)
    seen = torch.arange(keys.shape[2], device=x.device) <= places[:, None]
    k, v = (repeat_heads(cache, q.shape[1] // keys.shape[1]) for cache in (keys, values))
    mixed = F.scaled_dot_product_attention(q, k, v, seen[None, None])
    x = x + F.linear(mixed.transpose(1, 2).flatten(2), w["o"])
    normed = rms_norm(x, w["norm"])
    return x + F.linear(F.silu(F.linear(normed, w["gate"])) * F.linear(normed, w["up"]), w["down"])
