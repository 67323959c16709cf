"""Trains a small GPT with gcd and in eager, and compares the losses. Run it twice to see a hit.
With GCD_RESTORE=1, the second run also skips Dynamo's trace.

The text is Python's own reference manual, which comes with the interpreter.
"""

import argparse
import copy
import os
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import torch_gcd

ON_GPU = torch.cuda.is_available()
WIDTH, LAYERS, BATCH, LENGTH = (128, 4, 32, 64) if ON_GPU else (32, 2, 4, 16)
HEADS, LETTERS = 4, 128
TOLERANCE = 0.01  # of the loss, at any step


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


class Gpt(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters = torch.nn.Embedding(LETTERS, WIDTH)
        self.places = torch.nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = torch.nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = torch.nn.Sequential(torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, LETTERS))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.letters(text[:, :-1]) + self.places))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def train(model: Gpt, loss_of: Callable[..., torch.Tensor], batches: torch.Tensor) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(batch)
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    if not ON_GPU:
        os.environ["GCD_TARGET"] = "emu"
    torch.manual_seed(0)
    device = "cuda" if ON_GPU else "cpu"
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    starts = torch.randint(len(text) - LENGTH, (steps, BATCH, 1))
    batches = text[starts + torch.arange(LENGTH + 1)].to(device)
    model = Gpt().to(device)
    twin = copy.deepcopy(model)
    expected = train(twin, twin, batches)

    started = time.perf_counter()
    losses = train(model, torch.compile(model, backend="gcd"), batches)
    seconds = time.perf_counter() - started

    print("step   gcd's loss   eager's")
    for step in sorted({*range(0, steps, 40), steps - 1}):
        print(f"{step + 1:4}   {losses[step]:10.4f}   {expected[step]:7.4f}")
    stats = torch_gcd.stats()
    outcome = "uncompiled" if stats["fallbacks"] else "miss" if stats["misses"] else "hit"
    compiling = sum(value for name, value in stats.items() if name.endswith("_seconds"))
    gap = (torch.tensor(losses) / torch.tensor(expected) - 1).abs().max().item()
    verdict = "agrees" if gap < TOLERANCE else "DISAGREES"
    print(f"{outcome}: {steps} steps took {seconds:.2f} s, {compiling:.2f} s of it to compile")
    print(f"frames: {stats['frames_traced']} traced by Dynamo, {stats['frames_restored']} restored")
    print(f"{verdict} with eager: the losses differ by at most {gap:.1e} of theirs")
    sys.exit(not gap < TOLERANCE)


main()
