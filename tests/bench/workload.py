"""What a workload is: a model, the way that it is called, and the results that are checked."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers

CHECKED_TOKENS = 3


def _unchanged(x):
    return x


def _wide(x):
    return x.double() if x.is_floating_point() else x


@dataclass
class Inference:
    model: torch.nn.Module
    batches: list[dict]  # keyword arguments; the steps take them in turn
    pick: Callable = _unchanged  # finds the result in what the model returns
    dynamic: bool = False
    narrowest: torch.dtype | None = None  # of the dtypes inside, if the results do not show it
    slack: float = 1  # over 1 where rounding can flip a ReLU or a choice of experts
    widen: Callable = _unchanged  # replaces what PyTorch cannot run in float64

    def call(self, callee, batch):
        with torch.no_grad():
            return self.pick(callee(**batch))

    def stepper(self, callee):
        turns = itertools.cycle(self.batches)
        return lambda: self.call(callee, next(turns))

    def rewind(self):
        """Undoes whatever steps do that changes the cost of later steps."""

    def results(self, callee):
        return {"output": self.call(callee, self.batches[0])}

    def in_float64(self):
        model = self.widen(copy.deepcopy(self.model)).double()
        return replace(
            self, model=model, batches=[{k: _wide(x) for k, x in self.batches[0].items()}]
        )

    def exact_results(self):
        wide = self.in_float64()
        return wide.results(wide.model)


@dataclass
class Training(Inference):
    """`pick` gives the loss. There is no optimizer."""

    autocast: bool = True
    parts: int = 1  # in which the batch goes through float64, to fit in memory
    without_dropout: Callable | None = None  # builds what is checked in this one's place

    def call(self, callee, batch):
        self.model.zero_grad()
        device = next(self.model.parameters()).device
        with torch.autocast(device.type, torch.bfloat16, self.autocast):
            loss = self.pick(callee(**batch))
        loss.backward()
        return loss.detach()

    def results(self, callee):
        loss = self.call(callee, self.batches[0])
        weights = self.model.named_parameters()
        return {"loss": loss} | {name: w.grad for name, w in weights if w.grad is not None}

    def exact_results(self):
        wide, means = self.in_float64(), {}
        (batch,) = wide.batches
        pieces = list(zip(*(x.chunk(self.parts) for x in batch.values()), strict=True)) or [()]
        for piece in pieces:
            wide.batches = [dict(zip(batch, piece, strict=True))]
            for name, x in wide.results(wide.model).items():
                means[name] = means.get(name, 0) + x / len(pieces)
        return means


class Decoding(Inference):
    """One token a step, after a prompt that is already in a static cache."""

    def __init__(self, model, prompt, capacity):
        self.prompt, self.capacity = prompt, capacity
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=capacity)
        state = {"past_key_values": self.cache, "use_cache": True}
        batch = state | {"input_ids": prompt[:, -1:].clone()}
        super().__init__(model, [batch], lambda out: out.logits)
        self.call(model, state | {"input_ids": prompt, "logits_to_keep": 1})

    def rewind(self):
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.prompt.shape[1])

    def results(self, callee):
        """What earlier steps wrote is wiped, as it would hide a write that is lost."""
        self.rewind()
        for layer in self.cache.layers:
            layer.keys[:, :, self.prompt.shape[1] :] = 0
            layer.values[:, :, self.prompt.shape[1] :] = 0
        tokens = [
            self.batches[0] | {"input_ids": self.prompt[:, i : i + 1].clone()}
            for i in range(CHECKED_TOKENS)
        ]
        results = {f"token {i}": self.call(callee, batch) for i, batch in enumerate(tokens)}
        written = slice(self.prompt.shape[1], self.prompt.shape[1] + CHECKED_TOKENS)
        return results | {"last keys": self.cache.layers[-1].keys[:, :, written].clone()}

    def in_float64(self):
        return Decoding(copy.deepcopy(self.model).double(), self.prompt, self.capacity)
