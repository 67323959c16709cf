"""Small configurations of many architectures: in inference and training, static and dynamic."""

import pytest
import timm
import torch
import transformers
from support import oracle
from support.checks import DEVICE, Counting, compare, sweep
from support.gradients import compare_gradients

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
    "mixer_s16_224": dict(img_size=32, patch_size=8, num_blocks=2, embed_dim=32),
    "poolformer_s12": dict(depths=[1, 1, 1, 1], dims=[8, 16, 16, 32]),
    "beit_base_patch16_224": TINY_VIT,
    "swin_tiny_patch4_window7_224": dict(
        img_size=32, window_size=4, embed_dim=8, depths=(2, 1), num_heads=(2, 2)
    ),
    "test_byobnet": {},
    "test_efficientnet": {},
    "test_nfnet": {},
    "test_resnet": {},
    "vit_tiny_patch16_224": TINY_VIT,
}


class Hidden(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        more = {"decoder_input_ids": tokens} if self.model.config.is_encoder_decoder else {}
        return self.model(input_ids=tokens, **more).last_hidden_state


def build(name):
    """The model, and a maker of its input for a batch size."""
    if name in TIMM:
        model = timm.create_model(name, num_classes=10, **TIMM[name])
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


CASES = [
    (name, mode, shapes)
    for name in (*TRANSFORMERS, *TIMM)
    for mode in ("infer", "train")
    for shapes in ("static", "dynamic")
]


@pytest.mark.parametrize(("name", "mode", "shapes"), list(sweep(CASES, 40)))
def test_model(name, mode, shapes, graphs, record_property):
    model, make_input = build(name)
    model = oracle.perturb(model.to(DEVICE)).train(mode == "train")
    runs = []
    for batch in (3, 5 if shapes == "dynamic" else 3):
        torch.compiler.reset()
        runs.append(Counting())
        compiled = torch.compile(model, backend="gcd", dynamic=shapes == "dynamic")
        with torch.set_grad_enabled(mode == "train"):
            results = (compare_gradients if mode == "train" else compare)(
                compiled, model, make_input(batch)
            )
        oracle.assert_informative(results[0])
    assert runs[1]["misses"] == 0 < runs[1]["hits"]
    calls = sum(source.count("aten.") for source, _ in graphs)
    is_direct = not runs[0]["via_aot"] and runs[0]["opaque_steps"] < 0.02 * calls
    record_property("model", is_direct)
    print(
        name,
        mode,
        shapes,
        "DIRECT" if is_direct else "INDIRECT",
        runs[0]["via_aot"],
        runs[0]["opaque_steps"],
        calls,
    )
