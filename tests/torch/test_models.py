"""Whole models: on the direct route, with no opaque step."""

import copy
import os

import pytest
import torch
import transformers
from support import oracle, suite
from support.checks import DEVICE, Counting, check, compare, sweep
from support.gradients import check_gradients

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is asleep on the sofa.",
    "A kitten naps on the couch all afternoon.",
    "Interest rates rose again this quarter.",
]


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.full)],
    ids=["bf16", "f32"],
)
@pytest.mark.parametrize("name", suite.INFERENCE)
def test_small_workload(name, dtype):
    model, x = suite.build(name, DEVICE, dtype, small=True)
    reference, _ = check(oracle.perturb(model), x)
    oracle.assert_informative(reference)


@pytest.mark.parametrize("name", list(sweep([(name,) for name in suite.INFERENCE], 3)))
def test_small_workload_through_aot(name):
    model, x = suite.build(name, DEVICE, torch.float32, small=True)
    check(oracle.perturb(model), x, route="aot", opaque=None)


class Autocast(torch.nn.Module):
    """Autocast leaves float64 alone, so a widened copy of this is the exact reference."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return self.model(*inputs)


def train(name, mixed=False, **how):
    model, inputs = suite.build_trainer(name, DEVICE, small=True, dropout=False)
    model = Autocast(model) if mixed else model
    narrowest = torch.bfloat16 if mixed else torch.float32
    results = check_gradients(
        oracle.perturb(model), *inputs, narrowest=narrowest, **{"used": [0]} | how
    )
    oracle.assert_informative(results[0])


@pytest.mark.parametrize("name", list(sweep([(name,) for name in suite.TRAINING], 2)))
@pytest.mark.sanitized(False)
def test_small_trainer_under_autocast(name):
    train(name, mixed=True)


@pytest.mark.full
@pytest.mark.parametrize("name", suite.TRAINING)
@pytest.mark.parametrize(
    "how", [{}, {"used": None}, {"route": "aot"}, {"dynamic": True, "route": "auto"}], ids=str
)
def test_small_trainer_in_float32(name, how):
    train(name, **how)


def test_changing_batch_and_length():
    model, _ = suite.build("llama-infer", DEVICE, torch.float32, small=True)
    compiled, counts = torch.compile(oracle.perturb(model), backend="gcd"), Counting()
    with torch.no_grad():
        for shape in [(2, 8), (3, 11), (4, 17), (2, 40)]:
            compare(compiled, model, torch.randint(100, shape, device=DEVICE))
    assert (counts["direct"], counts["via_aot"]) == (2, 0)


def test_autocast():
    model, x = suite.build("vit-infer", DEVICE, torch.float32, small=True)
    oracle.perturb(model)
    counts = Counting()
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        with torch.autocast(DEVICE.type, torch.bfloat16):
            oracle.assert_values_agree(torch.compile(model, backend="gcd")(x), model(x), exact)
    assert (counts["direct"], counts["opaque_steps"]) == (1, 0)


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="the model hub is out of reach")
def test_pretrained_sentence_embeddings():
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    encoder = transformers.AutoModel.from_pretrained(PRETRAINED)

    class Embed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = encoder

        def forward(self, tokens, mask):
            states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
            return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(DEVICE)
    model, args = Embed().to(DEVICE).eval(), (batch["input_ids"], batch["attention_mask"])
    check(model, *args)
    with torch.no_grad():
        cat, kitten, rates = torch.compile(model, backend="gcd")(*args)
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
