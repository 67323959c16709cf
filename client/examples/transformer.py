"""Compiles a small transformer with gcd, and compares it with eager. Run it twice to see a hit."""

import os
import sys
import time

import torch
import torch.nn.functional as F
import torch_gcd

WIDTH, HEADS, WORDS = 128, 4, 1000


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = torch.nn.Linear(WIDTH, WIDTH)
        self.mlp = torch.nn.Sequential(
            torch.nn.LayerNorm(WIDTH),
            torch.nn.Linear(WIDTH, 4 * WIDTH),
            torch.nn.GELU(),
            torch.nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["GCD_TARGET"] = "emu"
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(WORDS, WIDTH), *(Block() for _ in range(4))]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(WIDTH, WORDS)).to(device)
    tokens = torch.randint(WORDS, (2, 32), device=device)

    with torch.no_grad():
        expected = model(tokens)
        started = time.perf_counter()
        result = torch.compile(model, backend="gcd")(tokens)
        seconds = time.perf_counter() - started

    stats = torch_gcd.stats()
    outcome = "uncompiled" if stats["fallbacks"] else "miss" if stats["misses"] else "hit"
    inside = sum(value for name, value in stats.items() if name.endswith("_seconds"))
    agrees = torch.allclose(result, expected, atol=1e-4)
    print(f"{outcome}: the first call took {seconds:.2f} s, {inside:.2f} s of it in gcd")
    print(f"{'agrees' if agrees else 'DISAGREES'} with eager: ", end="")
    print(f"the largest difference is {(result - expected).abs().max():.1e}")
    sys.exit(not agrees)


main()
