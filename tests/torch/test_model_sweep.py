"""Small configurations of many architectures: in inference and training, static and dynamic."""

import pytest
import timm
import torch
import transformers
from support import oracle
from support.checks import DEVICE, Counting, compare, sweep
from support.gradients import assert_all_agree, three_runs

# Each configuration takes those of these that it knows.
SMALL = dict(
    vocab_size=99,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    intermediate_size=48,
    embedding_size=16,
    hidden_dim=48,
    ffn_dim=48,
    ffn_hidden_size=48,
    word_embed_proj_dim=32,
    rotary_dim=4,
    d_ff=48,
    d_kv=8,
    num_decoder_layers=2,
    decoder_layers=2,
    decoder_attention_heads=4,
    encoder_ffn_dim=48,
    decoder_ffn_dim=48,
    max_position_embeddings=64,
    sliding_window=6,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    use_cache=False,
)
TRANSFORMERS = [
    "albert",
    "bart",
    "bert",
    "bloom",
    "distilbert",
    "electra",
    "falcon",
    "gemma2",
    "gpt2",
]
TRANSFORMERS += ["gpt_neox", "gptj", "llama", "mistral", "opt", "phi", "qwen3", "roberta", "t5"]
TINY_VIT = dict(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2)
TIMM = {
    "convnext_atto": dict(depths=(1, 1, 1, 1), dims=(8, 16, 16, 32)),
    "densenet121": dict(block_config=(1, 2, 1, 1), growth_rate=8),
    "mobilenetv3_small_050": {},
    "regnety_002": {},
    "beit_base_patch16_224": TINY_VIT,
    "swin_tiny_patch4_window7_224": dict(
        img_size=32, window_size=4, embed_dim=8, depths=(2, 1), num_heads=(2, 2), drop_path_rate=0
    ),
    "test_byobnet": {},
    "test_efficientnet": {},
    "test_nfnet": {},
    "test_resnet": {},
    "vit_tiny_patch16_224": TINY_VIT,
}


# It has so many ReLUs that in float32 one is often within rounding of zero. That one then passes a
# gradient in one run and none in another, in eager too. So it trains with SiLU in float32, and as
# it is in float64.
HAS_MANY_RELUS = "regnety_002"


class Hidden(torch.nn.Module):
    """One token is padding. Otherwise only the traced model would make a mask, and so it would get
    another attention kernel than eager."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        more = {"decoder_input_ids": tokens} if self.model.config.is_encoder_decoder else {}
        mask = torch.ones_like(tokens)
        mask[0, -1] = 0
        return self.model(input_ids=tokens, attention_mask=mask, **more).last_hidden_state


def build(name, **changes):
    """The model, and a maker of its input for a batch size."""
    if name in TIMM:
        model = timm.create_model(name, num_classes=10, **TIMM[name], **changes)
        side = TIMM[name].get("img_size", 64)
        return model, lambda batch: torch.randn(batch, 3, side, side, device=DEVICE)
    defaults = transformers.AutoConfig.for_model(name)
    settings = {
        k: v for k, v in SMALL.items() if k in defaults.to_dict() or k in defaults.attribute_map
    }
    settings |= {
        k: 0.0
        for k in defaults.to_dict()
        if "drop" in k and isinstance(getattr(defaults, k), float)
    }
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))
    return Hidden(model), lambda batch: torch.randint(3, 99, (batch, 7 + 2 * batch), device=DEVICE)


@torch.no_grad()
def check_inference(compiled, model, inputs):
    for x in inputs[:2]:
        oracle.assert_informative(compare(compiled, model, x)[0])


def check_training(compiled, model, inputs):
    """Each gradient is pooled over the inputs: a key's bias has few elements, and all are noise."""
    pooled = [
        [
            None if parts[0] is None else torch.cat([x.flatten() for x in parts])
            for parts in zip(*run, strict=True)
        ]
        for run in zip(*(three_runs(compiled, model, (x,)) for x in inputs), strict=True)
    ]
    oracle.assert_informative(pooled[1][0])
    assert_all_agree(*pooled)


CASES = [
    (name, mode, shapes)
    for name in (*TRANSFORMERS, *TIMM)
    for mode in ("infer", "train")
    for shapes in ("static", "dynamic")
]


@pytest.mark.parametrize(("name", "mode", "shapes"), list(sweep(CASES, 60)))
def test_model(name, mode, shapes, graphs):
    is_smoothed = (name, mode) == (HAS_MANY_RELUS, "train")
    model, make_input = build(name, **({"act_layer": "silu"} if is_smoothed else {}))
    model = oracle.perturb(model.to(DEVICE)).train(mode == "train")
    check, counts = check_inference if mode == "infer" else check_training, Counting()
    batches = [4, 5, 6, 7] if shapes == "dynamic" else [4] * 4
    for _ in range(2):
        torch.compiler.reset()
        latest = Counting()
        compiled = torch.compile(model, backend="gcd", dynamic=shapes == "dynamic")
        check(compiled, model, [make_input(batch) for batch in batches])
    assert latest["misses"] == 0 < latest["hits"]
    calls = sum(source.count("aten.") for source, _ in graphs)
    assert counts["opaque_steps"] < 0.02 * calls
    assert not counts["via_aot"]


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
def test_many_relus_train_in_float64(dynamic):
    model, make_input = build(HAS_MANY_RELUS)
    model = oracle.perturb(model.to(DEVICE, torch.float64)).train()
    compiled = torch.compile(model, backend="gcd", dynamic=dynamic)
    check_training(compiled, model, [make_input(4).double()])
